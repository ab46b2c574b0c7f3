"""Formats that are stored as another family's files: vocab.json with merges.txt, and tekken.json."""

import base64
import json
from pathlib import Path

import pytest
from tokenization_support import PATTERN, RANKS, codec_of, counted, library_of
from tokenizer_folders import END, MERGES, NEXT, VOCAB, folder_of, like_gpt2, pair

from tokenmill.schemas.errors import InputError
from tokenmill.tokenization.codec import PROBES
from tokenmill.tokenization.finding import find_tokenizer

from support import hub, write


def test_gpt2_under_megatrons_names_is_gpt2(tmp_path):
    model = json.loads(Path(hub("gpt2"), "tokenizer.json").read_text())["model"]
    vocab, merges = pair(model["vocab"], model["merges"]).values()
    codec = codec_of(folder_of(tmp_path, side={"gpt2-vocab.json": vocab, "gpt2-merges.txt": merges}))
    assert (codec.vocabulary, codec.probe_digest) == (codec_of("gpt2").vocabulary, codec_of("gpt2").probe_digest)


@pytest.mark.parametrize("names", [("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe")])
def test_either_file_or_the_folder_names_the_pair_however_it_was_saved(tmp_path, names):
    clean = find_tokenizer(str(folder_of(tmp_path / "clean", side=pair())))
    vocab, merges = json.dumps(VOCAB, ensure_ascii=False), " \r\n".join([*MERGES, "", ""])
    paths = [
        write(tmp_path / name, text.encode("utf-8-sig")) for name, text in zip(names, (vocab, merges), strict=True)
    ]
    assert [find_tokenizer(str(path)) for path in (*paths, tmp_path)] == [clean] * 3
    assert (clean.kind, clean.notes) == ("huggingface", ())


def test_a_tokenizer_json_comes_before_the_pair_and_may_have_any_name(tmp_path):
    data = json.dumps(like_gpt2()).encode()
    assert find_tokenizer(str(folder_of(tmp_path, data, side=pair()))).files == {"tokenizer.json": data}
    for name in ("my-vocab.json", "tekken-converted.json"):
        assert find_tokenizer(str(write(tmp_path / name, data))).files == {"tokenizer.json": data}


def test_markers_that_no_merge_makes_are_special(tmp_path):
    vocab = {token.replace(END, "<s>"): index for token, index in VOCAB.items()} | {"<pad>": NEXT}
    assert codec_of(folder_of(tmp_path, side=pair(vocab))).special == {"<s>": NEXT - 1, "<pad>": NEXT}


@pytest.mark.parametrize(
    ("side", "message"),
    [
        (pair(merges=[*MERGES, "x y"]), r"line 17 of .*merges.txt, 'x y', is not a merge"),
        (pair(merges=MERGES[:-1]), "has no merge for 1 of the vocabulary's tokens, such as 'ĠĠ'"),
        (pair({"a": 0, "b</w>": 1, "ab</w>": 2}, ["a b</w>"]), "is not of a byte-level BPE.*save_pretrained"),
        (pair() | {"config.json": {"tokenizer_class": "XLMTokenizer"}}, "how transformers' XLMTokenizer does it"),
        (pair(b'{"cut": 1, "sh'), "is not a JSON object of tokens and ids"),
    ],
)
def test_a_pair_that_could_give_wrong_ids_is_refused(tmp_path, side, message):
    with pytest.raises(InputError, match=message):
        codec_of(folder_of(tmp_path, side=side) / "merges.txt")


def tekken_file(path, special=None, **config):
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for piece, rank in RANKS.items()]
    sizes = {"default_vocab_size": 30 + len(RANKS) - 1, "default_num_special_tokens": 30}
    content = {"config": {"pattern": PATTERN, "version": "v3", **sizes, **config}, "vocab": vocab}
    if special:
        content["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in enumerate(special)]
    return write(path, json.dumps(content).encode())


def test_tekken_puts_its_special_tokens_first_and_leaves_its_last_ranks_out(tmp_path):
    codec = codec_of(tekken_file(tmp_path / "tekken.json").parent)
    assert counted(codec, PROBES[0] + "<s>")[0] == [30 + rank for rank in library_of("tiktoken")(PROBES[0] + "<s>")]
    assert counted(codec, "🐕")[0] == [30 + byte for byte in "🐕".encode()]
    assert (codec.vocabulary.bos_id, codec.vocabulary.eos_id, codec.special["<SPECIAL_29>"]) == (1, 2, 29)


def test_a_later_tekken_lists_its_special_tokens(tmp_path):
    path = tekken_file(tmp_path / "renamed.json", ["<unk>", "<s>", "</s>", "[THINK]"], version="v13")
    assert counted(codec_of(path, "[THINK]"), "a[THINK]") == ([30 + ord("a"), 3], [1, 7], True)


@pytest.mark.parametrize(
    ("config", "message"),
    [({"version": "v11"}, "lists no special_tokens"), ({"default_vocab_size": 999}, "do not fit")],
)
def test_a_tekken_that_contradicts_itself_is_refused(tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        codec_of(tekken_file(tmp_path / "tekken.json", **config))
