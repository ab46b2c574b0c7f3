import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.reader import Dataset, Loader, arrays
from tokenmill.storage import files

from servers import gcs  # noqa: F401
from support import digests, texts_of


class Recording(MemoryFileSystem):
    """Notes the size of each range that is asked for."""

    sizes = []  # noqa: RUF012

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("recording://"))

    def cat_ranges(self, paths, starts, ends):
        self.sizes.extend(end - start for start, end in zip(starts, ends, strict=True))
        return super().cat_ranges(paths, starts, ends)


@pytest.fixture(scope="module")
def remote(plain):
    fsspec.register_implementation("recording", Recording)
    memory, folder = fsspec.filesystem("memory"), f"{uuid.uuid4().hex}/data"
    memory.put(plain.root, folder, recursive=True)
    yield Dataset.open(f"recording://{folder}")
    memory.rm(folder, recursive=True)


@pytest.fixture
def requests():
    Recording.sizes.clear()
    arrays.cached_block.cache_clear()
    return Recording.sizes


@given(span=st.slices(400))
def test_a_remote_slice_is_the_local_one(plain, remote, span):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "BLOCK_BYTES", 128)
        assert remote["train"].shard(0).tokens[span].tolist() == plain["train"].shard(0).tokens[span].tolist()


def test_reading_documents_in_order_asks_for_each_block_once(plain, remote, requests):
    assert texts_of(remote) == texts_of(plain)
    assert len(requests) == 3 * remote["train"].entry.shard_count


def test_the_cache_is_bounded_and_a_caller_cannot_spoil_it(plain, remote, requests, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 8)
    assert texts_of(remote) == texts_of(plain)
    for shard in remote["train"].shards():
        for start in range(0, len(shard.tokens), 2):
            shard.tokens[start : start + 2][:] = 0
    assert arrays.cached_block.cache_info().currsize == arrays.CACHED_BLOCKS < len(requests)
    assert shard.tokens[-2:].tolist() == plain["train"][-1].tokens[-2:].tolist()


@pytest.mark.parametrize("packing", ["concatenate", "documents"])
def test_a_worker_of_a_rank_reads_only_its_own_rows(plain, remote, requests, packing):
    options = {"sequence_length": 24, "batch_size": 4, "rank": 1, "world_size": 3, "packing": packing}
    near, far = (list(Loader(dataset, **options).share(1, 2)) for dataset in (plain, remote))
    np.testing.assert_equal(far, near)
    rows = sum(int((batch.rows >= 0).sum()) for batch in far)
    assert 0 < sum(requests) <= rows * 25 * (2 + 1 + 1)


@pytest.mark.slow
def test_a_bucket_gives_the_batches_of_a_disk(spanned_bytes, gcs):  # noqa: F811
    for path in digests(spanned_bytes.root):
        files.write(f"{gcs.url}/data/{path}", Path(spanned_bytes.root, path).read_bytes())
    options = {"sequence_length": 200, "batch_size": 4, "weights": {"web": 2, "code": 1}, "world_size": 2}
    far = Dataset.open(f"{gcs.url}/data")
    np.testing.assert_equal(list(Loader(far, **options)), list(Loader(spanned_bytes, **options)))
    assert texts_of(far, "validation") == texts_of(spanned_bytes, "validation")
