"""Texts and tokenizers that broke other tools, through whole builds."""

import json
import random

import msgspec
import numpy as np
import pytest
from tokenization_support import codec_of, counted, library_of, path_of

from tokenmill.pipelines import verify
from tokenmill.schemas.errors import JobError
from tokenmill.tokenization.pinning import PinnedTokenizer

from support import build_texts, hub, write


def arrays(document):
    return document.tokens.tolist(), document.byte_lengths.tolist(), document.text_mask.tolist()


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return build_texts(tmp_path_factory.mktemp("gpt2"), ["a🐕b", "x<|endoftext|>y"], tokenizer=hub("gpt2"))


def test_a_split_character_counts_in_its_first_token(gpt2):
    assert arrays(gpt2["train"][0]) == ([50256, 64, 8582, 238, 243, 65], [0, 1, 4, 0, 0, 1], [False] + [True] * 5)


def test_a_special_tokens_spelling_is_plain_text(gpt2):
    document = gpt2["train"][1]
    assert np.flatnonzero(document.tokens == 50256).tolist() == [0]
    assert (document.byte_lengths.sum(), document.exact) == (15, True)


def test_the_vocabulary_has_partial_characters_and_special_spellings(gpt2):
    rows = gpt2.vocabulary.take([8582, 238, 50256]).to_pylist()
    expected = [(b"\xf0\x9f", False), (b"\x90", False), (b"<|endoftext|>", True)]
    assert [(row["bytes"], row["special"]) for row in rows] == expected


def test_a_worker_that_encodes_the_probes_differently_stops(gpt2):
    entry = msgspec.structs.replace(gpt2.manifest.tokenizer, probe_digest="0" * 64)
    assert PinnedTokenizer(gpt2.root, gpt2.manifest.tokenizer).load()
    with pytest.raises(JobError, match="encodes the probe texts differently"):
        PinnedTokenizer(gpt2.root, entry).load()


@pytest.mark.parametrize("alphabet", ["abcdefgh  \n", "abcdefgh"], ids=["with whitespace", "without"])
@pytest.mark.slow
def test_a_5_mb_document_is_encoded_in_one_piece(tmp_path, alphabet):
    text = "".join(random.Random(0).choices(alphabet, k=1000)) * 5000
    (document,) = build_texts(tmp_path, [text], tokenizer=hub("gpt2"))["train"]
    assert np.array_equal(document.tokens[1:], library_of("gpt2")(text))
    assert (document.byte_lengths.sum(), document.exact) == (5_000_000, True)


@pytest.mark.parametrize(
    ("name", "text", "lengths"), [("pythia", "cafe\u0301", [0, 1, 2, 3]), ("smollm2", "a\x04b", [0, 1, 2])]
)
def test_a_changed_text_is_lossy_and_keeps_its_bytes(tmp_path, name, text, lengths):
    dataset = build_texts(tmp_path, [text], tokenizer=hub(name))
    (document,) = dataset["train"]
    assert (document.byte_lengths.tolist(), document.exact, dataset.manifest.counts.lossy) == (lengths, False, 1)


@pytest.mark.parametrize("name", ["sp-bytes", "metaspace"])
def test_a_literal_space_marker_is_lossy_and_the_dummy_space_is_free(tmp_path, name):
    dataset = build_texts(tmp_path, ["a b▁c", "a b"], tokenizer=path_of(name))
    marked, plain = dataset["train"]
    assert (marked.byte_lengths.sum(), marked.exact) == (7, False)
    assert (plain.byte_lengths.tolist(), plain.exact) == ([0, 1, 2], True)
    assert verify(dataset.root, sources=True).problems == []


def test_three_words_with_sentencepiece():
    assert counted(codec_of("sp-bytes"), "a b c")[1:] == ([1, 2, 2], True)


def test_every_code_point_is_exact_as_bytes():
    text = "İstanbul" + "".join(map(chr, [*range(1, 0xD800), *range(0xE000, 0x110000)]))
    ids, lengths, exact = counted(codec_of("bytes"), text)
    assert (bytes(ids), sum(lengths), exact) == (text.encode(), len(text.encode()), True)


def test_a_post_processor_adds_no_bos_and_trims_no_space(tmp_path):
    (document,) = build_texts(tmp_path, ["one two  three"], tokenizer=hub("roberta"))["train"]
    assert document.tokens.tolist() == [0, *library_of("roberta")("one two  three")]
    assert document.byte_lengths.tolist() == [0, 3, 4, 1, 6]


def test_saved_padding_and_truncation_do_not_apply(tmp_path):
    with open(f"{hub('minilm')}/tokenizer.json") as file:
        assert json.load(file)["truncation"]["max_length"] == 128
    dataset = build_texts(tmp_path, ["one two", " ".join(["word"] * 1000)], tokenizer=hub("minilm"))
    assert [int(document.text_mask.sum()) for document in dataset["train"]] == [2, 1000]


def test_a_misspelt_bos_fails_before_any_work(tmp_path, cli):
    corpus, out = write(tmp_path / "a.jsonl", ["a"]), tmp_path / "out"
    status, _, error = cli("build", corpus, "--tokenizer", hub("gpt2"), "--out", out, "--bos-token", "<|endoftxt|>")
    assert status == 2
    assert 'Did you mean "<|endoftext|>"? Its special tokens are <|endoftext|>.' in error
    assert not out.exists()
