"""tokenizer.json in the shapes that people save it, and the ways to name one."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from tokenization_support import codec_of, counted, hugging_face_file, library_of, metaspace_file, path_of

from tokenmill.schemas.errors import InputError
from tokenmill.tokenization.codec import PROBES
from tokenmill.tokenization.finding import find_tokenizer

from support import HUB, build_texts, hub, write

WHITESPACE = {"pre_tokenizer": {"type": "WhitespaceSplit"}}


@pytest.mark.parametrize(
    ("name", "bos", "eos"),
    [("gpt2", 50256, 50256), ("smollm2", 1, 2), ("roberta", 0, 2), ("t5", None, 1), ("bert", 101, 102)],
)
def test_the_declared_boundaries_are_found(name, bos, eos):
    vocabulary = codec_of(name).vocabulary
    assert (vocabulary.bos_id, vocabulary.eos_id) == (bos, eos)


@pytest.mark.parametrize("name", ["roberta", "t5", "bert"])
def test_a_file_saved_again_by_tokenizers_1_is_the_same_tokenizer(tmp_path, name):
    tokenizers.Tokenizer.from_file(f"{hub(name)}/tokenizer.json").save(tmp_path / "saved.json")
    saved, original = codec_of(tmp_path / "saved.json"), codec_of(name)
    assert saved.vocabulary == original.vocabulary
    assert saved.probe_digest == original.probe_digest


def test_roles_in_the_file_itself_declare_the_boundaries(tmp_path):
    model = {"type": "WordLevel", "vocab": {"?": 0, "a": 1}, "unk_token": "?"}
    roles = {"bos_token": "<b>", "eos_token": "<e>"}
    codec = codec_of(hugging_face_file(tmp_path, model, [(2, "<e>")], [(3, "<b>")], role_to_token=roles, **WHITESPACE))
    assert (codec.vocabulary.bos_id, codec.vocabulary.eos_id) == (3, 2)
    assert counted(codec, "a <b> <e>")[0] == [1, 0, 0]


def test_dropout_never_applies(tmp_path):
    text = "a b " * 200
    assert counted(codec_of(metaspace_file(tmp_path, dropout=0.5)), text)[0] == library_of("metaspace")(text)


def test_a_character_that_doubles_as_a_special_token_stays_text():
    assert counted(codec_of("metaspace"), "a!") == (library_of("metaspace")("a!"), [1, 1], True)


def test_an_added_token_is_spelt_as_it_is_written():
    codec = codec_of("pythia")
    ids, lengths, exact = counted(codec, "a" + " " * 24 + "b")
    assert (codec.vocabulary.pieces[ids[1]], lengths, exact) == (b" " * 24, [1, 24, 1], True)


def test_the_unknown_token_decodes_to_its_own_spelling():
    codec = codec_of("bert")
    assert codec.decode(codec.encode(["a 🐕"])[0]) == b"a [UNK]"


def test_a_word_end_suffix_keeps_the_bytes(tmp_path):
    model = {"type": "BPE", "vocab": {"a": 0, "a</w>": 1, "b</w>": 2}, "merges": [], "end_of_word_suffix": "</w>"}
    ids, lengths, _ = counted(codec_of(hugging_face_file(tmp_path, model, **WHITESPACE)), "ab a")
    assert (ids, sum(lengths)) == ([0, 2, 1], 4)


def test_a_small_alphabet_builds_and_a_text_outside_it_is_named(tmp_path):
    path = hugging_face_file(tmp_path, {"type": "Unigram", "unk_id": None, "vocab": [[c, -1.0] for c in "ACGT"]})
    (document,) = build_texts(tmp_path / "good", ["GATTACA"], tokenizer=str(path))["train"]
    assert (document.tokens.tolist(), document.exact) == ([4, 2, 0, 3, 3, 0, 1, 0], True)
    with pytest.raises(InputError, match=r"in a\.jsonl that starts 'GANT', the tokenizer failed"):
        build_texts(tmp_path / "bad", ["GATTACA", "GANT"], tokenizer=str(path))


def test_a_byte_order_mark_changes_nothing(tmp_path):
    path = write(tmp_path / "t.json", b"\xef\xbb\xbf" + Path(path_of("metaspace")).read_bytes())
    assert counted(codec_of(path), PROBES[0]) == counted(codec_of("metaspace"), PROBES[0])


def test_a_hub_name_is_pinned_to_its_commit(tmp_path, monkeypatch):
    from huggingface_hub import constants

    commit, repository = "c0ffee" + "0" * 34, tmp_path / "models--maker--model"
    shutil.copytree(Path(path_of("metaspace")).parent, repository / "snapshots" / commit)
    write(repository / "refs" / "v1", commit.encode())
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    found = find_tokenizer("maker/model@v1")
    assert (found.revision, found.files) == (commit, find_tokenizer(path_of("metaspace")).files)
    with pytest.raises(InputError, match="Hugging Face Hub did not give it"):
        find_tokenizer(HUB["gpt2"] + "-misspelt")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("words.json", json.dumps({"a": 0, "model": 1}).encode(), "not a Hugging Face tokenizer.json"),
        ("vocab.json", json.dumps({"a": 0, "model": 1}).encode(), "Put its merges.txt beside it"),
        ("tekken.json", json.dumps({"vocab": []}).encode(), "not a whole tekken.json: .*`config`"),
        ("cut.json", b'{"model": {"vo', "does not load: .*truncated"),
        ("empty.model", b"", "is empty"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("noise.model", b"\xff\xfe noise", "sentencepiece tokenizer does not load"),
        ("sp.vocab", b"<unk>\t0\n", "is not a tokenizer that tokenmill knows"),
        ("ranks.model", b"YQ== 0\n", "Put a tiktoken.json beside it"),
    ],
)
def test_a_file_that_is_no_tokenizer_gets_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        codec_of(write(tmp_path / name, content))
