import numpy as np
import pytest

from tokenmill.schemas import Quota
from tokenmill.schemas.part import DocumentRefs, Extent, Segment
from tokenmill.transforms.grouping import PrefixSums
from tokenmill.transforms.write import parts
from tokenmill.transforms.write.shards import assign

import model
from support import assert_sound, build_from, build_texts, digests, hub, joined, make_texts, shard_texts, write

EXTENT = Extent("-", 0, 0, "<u2")
SEGMENT = Segment(documents=EXTENT, tokens=EXTENT, byte_lengths=EXTENT, text_mask=None)


def test_offsets_past_32_bits_are_exact():
    sizes = [2**31 - 1, 2**31 - 1, 2, 1, 2**31, 5]
    totals = PrefixSums.of([(9, sum(sizes)), (3, 2**53 + 1)])
    assert (totals.before(9), totals.total) == (2**53 + 1, 2**53 + 1 + sum(sizes))
    refs = DocumentRefs.of(9, SEGMENT, np.arange(len(sizes)), np.array(sizes))
    placed = [(number, row) for (_, number), cut in assign(refs, "train", totals.before(9), 2**32) for row in cut.row]
    assert placed == [((2**53 + 1 + sum(sizes[:row])) // 2**32, row) for row in range(len(sizes))]
    assert refs.size == sum(sizes)


def test_a_document_larger_than_a_shard_and_a_tail_of_three_tokens_are_written_whole(tmp_path):
    texts = ["first", "x" * 1000, "ab"]
    dataset = build_texts(tmp_path, texts, shard_tokens=100)
    assert shard_texts(dataset) == [texts[:2], ["ab"]]
    last = dataset["train"].entry.shards[-1].files
    arrays = [np.load(tmp_path / "out" / file.path, mmap_mode="r") for file in list(last)[:3]]
    assert [array.tolist() for array in arrays] == [[256, 97, 98], [0, 1, 1], [False, True, True]]
    assert [array.dtype.str for array in arrays] == ["<u2", "|u1", "|b1"]
    assert_sound(tmp_path / "out")


def test_arrays_do_not_depend_on_how_the_input_is_cut_into_files(tmp_path, monkeypatch):
    texts = make_texts(120) + make_texts(10)
    settings = {"shard_tokens": 900, "shuffle_seed": 3}
    whole = build_texts(tmp_path / "whole", texts, **settings)
    for start in range(0, len(texts), 7):
        write(tmp_path / "cut" / f"{start:03d}.jsonl", texts[start : start + 7])
    monkeypatch.setattr("tokenmill.formats.batching.BATCH_ROWS", 11)
    cut = build_from(tmp_path / "cut", tmp_path / "out", **settings)
    assert cut.manifest.fingerprint == whole.manifest.fingerprint
    assert np.array_equal(joined(cut, "tokens"), joined(whole, "tokens"))
    assert shard_texts(cut) == model.shards(model.shuffled(texts, 3), 900)


@pytest.mark.parametrize("shuffle_seed", [None, 1])
@pytest.mark.slow
def test_parts_that_store_lengths_by_id_give_the_same_shards(tmp_path, monkeypatch, shuffle_seed):
    monkeypatch.setattr("tokenmill.formats.batching.BATCH_ROWS", 20)
    long, short = [f"{text} " * 300 for text in make_texts(60)], make_texts(40, 1, 900)
    # With SmolLM2, U+0004 makes one part lossy, and that part must keep a length for each token.
    corpus = write(tmp_path / "in" / "a.jsonl", [*long, "", *short, "a\x04b"])
    settings = {"tokenizer": hub("smollm2"), "eos": True, "shuffle_seed": shuffle_seed, "validation": Quota(docs=9)}
    kinds, real = set(), parts.write_part
    monkeypatch.setattr(parts, "write_part", lambda *given: kinds.add(given[2].by_id) or real(*given))
    by_id = build_from(corpus, tmp_path / "by-id", **settings)
    assert kinds == {True, False}
    monkeypatch.setattr(parts, "with_lengths_by_id", lambda documents, _: documents)
    assert digests(by_id.root) == digests(build_from(corpus, tmp_path / "plain", **settings).root)
    assert_sound(by_id.root)
