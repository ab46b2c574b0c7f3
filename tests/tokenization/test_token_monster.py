"""TokenMonster, through its real library and a stand-in for its helper program.

Set TOKENMILL_TEST_TOKENMONSTER to the folder of a real tokenmonsterserver to run these against it.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenmonster
from tokenization_support import codec_of, counted

from tokenmill.pipelines import verify
from tokenmill.pipelines.runners import Runner
from tokenmill.schemas.errors import InputError
from tokenmill.tokenization.families.capcode import Capcode

from support import build_texts, make_texts, needs, write

# Only this process knows where the stand-in is.
HERE = Runner(workers=1)


@pytest.fixture(scope="session", autouse=True)
def helper(tmp_path_factory):
    if not (folder := os.environ.get("TOKENMILL_TEST_TOKENMONSTER")):
        folder = tmp_path_factory.mktemp("tokenmonster")
        script = f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("helper_stand_in.py")}"\n'
        write(folder / "tokenmonsterserver", script.encode()).chmod(0o755)
    tokenmonster.set_local_directory(str(folder))


def yaml_file(folder, words=(), special=None, **settings):
    def entries(ids):
        return [{"token": token, "id": index, "encoded": True} for token, index in ids.items()]

    ids = {f"TokenMonsterHexEncode{{{value:02x}}}": value for value in range(256)} | dict(words)
    file = {"charset": "utf-8", "tokens": entries(ids), "special": entries(special or {}), **settings}
    return write(folder / "t.yaml", json.dumps(file).encode())


@pytest.fixture
def scylla():
    return needs("TOKENMILL_TEST_TOKENIZERS") / "scylla.yaml"


def test_scylla_has_the_published_lengths_and_three_equal_totals(tmp_path, scylla):
    texts = make_texts(20)
    dataset = build_texts(tmp_path, texts, tokenizer=str(scylla), runner=HERE)
    published = np.load(scylla.with_name("scylla.meta.npz"))
    rows = dataset.vocabulary.to_pylist()
    lengths = [0 if row["special"] or row["gap"] else len(row["bytes"]) for row in rows]
    assert (lengths, len(lengths), lengths.count(0)) == (published["base_bytes"].tolist(), 1254, 76)
    assert [row["special"] for row in rows] == published["is_boundary_token"].tolist()
    assert (dataset["train"][0].tokens[0], dataset["train"][0].byte_lengths[0]) == (1253, 0)
    verdict = verify(dataset.root, HERE, sources=True, strict=True)
    audit, size = verdict.audit["train"], len("".join(texts).encode())
    assert (audit.source_bytes, audit.meta_bytes, audit.decoded_bytes, audit.bad_docs) == (size, size, size, 0)


@pytest.mark.slow
def test_every_code_point_is_exact_with_scylla(scylla):
    text = "İstanbul" + "".join(map(chr, [*range(1, 0xD800), *range(0xE000, 0x110000)]))
    ids, lengths, exact = counted(codec_of(scylla), text)
    assert (codec_of(scylla).decode(np.array(ids)), sum(lengths), exact) == (text.encode(), len(text.encode()), True)


def test_a_special_token_is_text_unless_it_is_allowed(tmp_path):
    path = yaml_file(tmp_path, special={"<s>": 300, "<fim>": 301})
    assert counted(codec_of(path, "<fim>"), "<s><fim>") == ([*b"<s>", 301], [1, 1, 1, 5], True)
    assert codec_of(path).special == {"<s>": 300, "<fim>": 301}


def test_a_normalizer_is_caught_by_the_comparison(tmp_path):
    codec = codec_of(yaml_file(tmp_path, normalization="nfd"))
    assert counted(codec, "aéb")[1:] == ([1, 2, 0, 0, 1], False)
    assert counted(codec, "ab")[1:] == ([1, 1], True)


def test_capcode_is_counted_in_context(tmp_path):
    path = yaml_file(tmp_path, {" the": 256, " mill": 257, ".D": 258}, capcode=2)
    dataset = build_texts(tmp_path, ["The Mill.the mill"], tokenizer=str(path), runner=HERE)
    (document,) = dataset["train"]
    pieces = dataset.vocabulary["bytes"].take(document.tokens[1:]).to_pylist()
    assert pieces == [b"D", b"C", b" the", b"C", b" mill", b".D", b" the", b" mill"]
    assert (document.byte_lengths.tolist(), document.exact) == ([0, 0, 0, 3, 0, 5, 1, 3, 5], True)
    assert not dataset.manifest.tokenizer.context_free
    assert verify(dataset.root, HERE, sources=True, strict=True).problems == []


def test_capcode_with_a_normalizer_is_judged_by_the_decoder(tmp_path):
    codec = codec_of(yaml_file(tmp_path, capcode=2, normalization="nfd"))
    _, lengths, exact = counted(codec, "Café")
    assert (sum(lengths), exact, counted(codec, "Cafe")[2]) == (5, False, True)


def test_capitals_that_capcode_keeps_are_not_lost_bytes(tmp_path):
    path = yaml_file(tmp_path, capcode=2, normalization="nfd")
    settings = {"tokenizer": str(path), "unscored_span": ("[", "]"), "runner": HERE}
    dataset = build_texts(tmp_path, ["The Café Is [Fermé] Today", "The Mill"], **settings)
    assert dataset["train"].shard(0).documents["lost_bytes"].to_pylist() == [2, 0]
    assert verify(dataset.root, HERE).problems == []


@pytest.mark.parametrize(("level", "marker"), [(1, b"\x7f"), (2, b"DW")])
def test_a_marker_reaches_into_the_next_token_and_not_the_next_document(level, marker):
    capcode = Capcode([marker, b" a"], level)
    indices = capcode.in_context(np.array([0, 1, 1, 0, 1]), np.array([0, 4, 4, 5, 5]))
    assert [capcode.pieces[index] for index in indices] == [b"", b"a", b" a", b"", b" a"]


def test_a_binary_vocabulary_loads_and_a_cut_one_is_refused(tmp_path):
    def three(*values):
        return b"".join(value.to_bytes(3, "little") for value in values)

    none = 0xFFFFFF
    tokens = (b"\1" + bytes([value]) + bytes(2) + three(none, none, value) + bytes(4) for value in range(256))
    data = b"\0\1" + bytes(6) + three(none, 256, 256, 256, none) + b"\1" + b"".join(tokens) + bytes(256) + three(0)
    assert counted(codec_of(write(tmp_path / "t.vocab", data)), "aé") == ([97, 195, 169], [1, 2, 0], True)
    for size in (10, 1000, len(data) - 1):
        with pytest.raises(InputError, match="cut off"):
            codec_of(write(tmp_path / f"{size}.vocab", data[:size]))


def test_ids_that_the_library_would_wrap_are_refused(tmp_path):
    with pytest.raises(InputError, match="would cut to 16 bits"):
        codec_of(yaml_file(tmp_path, {"ab": 70_000}))


def test_broken_yaml_is_refused(tmp_path):
    with pytest.raises(InputError, match="YAML is invalid"):
        codec_of(write(tmp_path / "t.yaml", b"tokens: [\n  x: }"))
