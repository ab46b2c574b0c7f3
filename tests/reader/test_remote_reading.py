import fcntl
import itertools
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.reader import Dataset, Loader, arrays, fetcher, order
from tokenmill.reader.cache import DiskCache
from tokenmill.schemas import DatasetError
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
def test_without_a_cache_a_worker_of_a_rank_reads_only_its_own_rows(plain, remote, requests, packing):
    options = {"sequence_length": 24, "batch_size": 4, "rank": 1, "world_size": 3, "packing": packing}
    near, far = (list(Loader(dataset, cache_bytes=0, **options).share(1, 2)) for dataset in (plain, remote))
    np.testing.assert_equal(far, near)
    rows = sum(int((batch.rows >= 0).sum()) for batch in far)
    assert 0 < sum(requests) <= rows * 25 * (2 + 1 + 1)


@pytest.mark.parametrize("options", [{}, {"packing": "documents"}, {"weights": {"web": 1, "code": 2}}])
def test_all_ranks_and_epochs_fetch_each_file_once(plain, remote, requests, tmp_path, options):
    options = options | {"sequence_length": 24, "batch_size": 4, "world_size": 3, "epochs": 2, "cache_dir": tmp_path}
    with ThreadPoolExecutor(3) as threads:
        far = list(threads.map(lambda rank: list(Loader(remote, rank=rank, **options)), range(3)))
    np.testing.assert_equal(far, [list(Loader(plain, rank=rank, **options)) for rank in range(3)])
    assert sorted(requests) == sorted(file.bytes for file in arrays_of(plain))


def arrays_of(dataset):
    return [file for shard in dataset["train"].entries() for file in (shard.files.tokens, shard.files.byte_lengths)]


def cached_bytes(folder):
    with open(folder / "cache.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return sum(path.stat().st_size for path in folder.iterdir() if ".tokenmill" in path.name)


@pytest.mark.parametrize("most", [100, 2000, 6000])
def test_the_cache_stays_within_its_bound_and_deletes_only_its_own_files(plain, remote, tmp_path, monkeypatch, most):
    monkeypatch.setattr(order, "POOL_SHARDS", 2)
    (tmp_path / ("f" * 64)).write_text("mine")
    options, far, sizes = {"sequence_length": 24, "batch_size": 2, "cache_dir": tmp_path, "cache_bytes": most}, [], []
    for batch in Loader(remote, **options):
        far.append(batch)
        sizes.append(cached_bytes(tmp_path))
    np.testing.assert_equal(far, list(Loader(plain, **options)))
    assert most - 1200 <= max(sizes) <= most < sum(file.bytes for file in arrays_of(plain))
    assert (tmp_path / ("f" * 64)).read_text() == "mine"


def test_a_file_is_evicted_only_when_no_running_process_needs_it(remote, tmp_path):
    old, new = (shard.files.tokens for shard in list(remote["train"].entries())[:2])
    first, second = (DiskCache("0", str(tmp_path), old.bytes + new.bytes - 1) for _ in range(2))
    first.pin([old])
    second.pin([new])
    path = first.fetch(remote.root, old)
    assert second.fetch(remote.root, new) is None and os.path.exists(path)
    del first
    assert second.fetch(remote.root, new) and not os.path.exists(path)


def test_a_download_that_was_cut_off_is_done_again(plain, remote, tmp_path):
    file = arrays_of(plain)[0]
    (tmp_path / f"{file.sha256}.0.tokenmill.part").write_bytes(b"junk")
    assert Path(DiskCache("0", str(tmp_path), None).fetch(remote.root, file)).read_bytes() == files.read(
        f"{plain.root}/{file.path}"
    )


def test_a_cached_file_that_has_changed_is_fetched_again_and_a_lower_bound_holds_at_once(plain, remote, tmp_path):
    file = arrays_of(plain)[0]
    Path(DiskCache("0", str(tmp_path), None).fetch(remote.root, file)).write_bytes(bytes(file.bytes))
    path = Path(DiskCache("0", str(tmp_path), None).fetch(remote.root, file))
    assert path.read_bytes() == files.read(f"{plain.root}/{file.path}")
    DiskCache("0", str(tmp_path), file.bytes - 1)
    assert not path.exists()


def test_a_damaged_file_is_named_and_not_kept(plain, tmp_path):
    memory, file = fsspec.filesystem("memory"), arrays_of(plain)[0]
    memory.put(plain.root, folder := f"/{uuid.uuid4().hex}", recursive=True)
    memory.pipe(f"{folder}/{file.path}", memory.cat(f"{folder}/{file.path}")[:-2] + b"\xff\0")
    with pytest.raises(DatasetError, match=f"{file.path} is damaged: its checksum"):
        list(Loader(Dataset.open(f"memory:/{folder}"), sequence_length=24, batch_size=4, cache_dir=tmp_path))
    assert not list(tmp_path.glob(f"{file.sha256}*"))


def test_batches_do_not_wait_for_a_slow_download(plain, remote, tmp_path, monkeypatch):
    monkeypatch.setattr(fetcher, "_PATIENCE_SECONDS", 0)
    released = threading.Event()
    monkeypatch.setattr(DiskCache, "fetch", lambda *_: released.wait() and None)
    options = {"sequence_length": 24, "batch_size": 16, "cache_dir": tmp_path}
    loader, wanted = Loader(remote, **options), list(Loader(plain, **options))
    batches = list(itertools.islice(loader, len(wanted) - 1))
    released.set()
    np.testing.assert_equal([*batches, *loader], wanted)


@pytest.mark.slow
def test_a_bucket_gives_the_batches_of_a_disk(spanned_bytes, gcs, tmp_path):  # noqa: F811
    for path in digests(spanned_bytes.root):
        files.write(f"{gcs.url}/data/{path}", Path(spanned_bytes.root, path).read_bytes())
    options = {"sequence_length": 200, "batch_size": 4, "weights": {"web": 2, "code": 1}, "world_size": 2}
    options["cache_dir"] = tmp_path
    far = Dataset.open(f"{gcs.url}/data")
    np.testing.assert_equal(list(Loader(far, **options)), list(Loader(spanned_bytes, **options)))
    assert texts_of(far, "validation") == texts_of(spanned_bytes, "validation")
