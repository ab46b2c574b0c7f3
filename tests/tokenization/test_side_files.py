"""The files beside a model. test_against_transformers.py compares their meaning with transformers'."""

import json
import logging
from pathlib import Path

import pytest
from tokenization_support import codec_of, counted, library_of, path_of
from tokenizer_folders import (
    BYTE_LEVEL,
    DIGITS,
    END,
    NEXT,
    VOCAB,
    folder_of,
    like_bert,
    like_gpt2,
    like_llama,
    steps,
    token,
)

from tokenmill.pipelines import pin_tokenizer
from tokenmill.reader import Dataset
from tokenmill.schemas.errors import InputError
from tokenmill.tokenization.finding import find_tokenizer

from support import assert_sound, hub, write

A, THE = VOCAB["a"], VOCAB["the"]


def beside_sentencepiece(folder, **config):
    side = {"tokenizer.model": Path(path_of("sp-bytes")).read_bytes()} | config.pop("side", {})
    return folder_of(folder, side=side, **config)


def test_every_command_tells_of_a_setting_and_the_stored_copy_needs_none(tmp_path, cli, caplog):
    folder = folder_of(tmp_path / "t", like_gpt2(), added_tokens_decoder={NEXT: token("<call>")})
    words = "build", write(tmp_path / "a.jsonl", ["a<call>a"]), "--tokenizer", folder, "--out", tmp_path / "out"
    note = f"add or change the tokens <call> ({NEXT})"
    for command in ((*words, "--dry-run"), ("check-tokenizer", folder), words):
        status, _, said = cli(*command)
        assert (status, said.count(note)) == (0, 1)
    with caplog.at_level(logging.WARNING, "tokenmill"):
        pin_tokenizer(folder, tmp_path / "pinned")
    assert note in caplog.text
    (document,) = Dataset.open(tmp_path / "out")["train"]
    assert (document.tokens.tolist()[1:], document.byte_lengths.tolist()[1:]) == ([A, NEXT, A], [1, 6, 1])
    assert_sound(tmp_path / "out", sources=True, strict=True)
    stored = find_tokenizer(str(tmp_path / "out/tokenizer"))
    assert (stored.files, stored.notes) == (find_tokenizer(str(folder)).files, ())
    assert library_of(tmp_path / "out/tokenizer")("a<call>a") == [A, NEXT, A]


@pytest.mark.parametrize("name", ["gpt2", "pythia", "smollm2", "t5", "minilm"])
def test_published_tokenizers_are_stored_byte_for_byte(name):
    found = find_tokenizer(hub(name))
    assert found.files == {file: Path(hub(name), file).read_bytes() for file in found.files}


def test_a_declared_bos_that_only_the_vocabulary_has_is_special(tmp_path):
    codec = codec_of(folder_of(tmp_path, like_llama(added_tokens=[]), bos_token="<s>"))
    assert (codec.vocabulary.bos_id, 1 in counted(codec, "a<s>")[0]) == (1, False)


def test_a_piece_of_ordinary_text_keeps_its_use_whatever_its_role(tmp_path):
    folder = folder_of(tmp_path, like_gpt2(), eos_token="the", pad_token="he")
    assert (counted(codec_of(folder), "the")[0], codec_of(folder).vocabulary.eos_id) == ([THE], None)
    assert "'the', is a piece of ordinary text" in find_tokenizer(str(folder)).notes[0]


@pytest.mark.parametrize(
    ("model", "text", "spelt", "exact"),
    [
        (like_gpt2(normalizer={"type": "Lowercase"}), "a<call>", b"<call>", True),
        (like_gpt2(normalizer={"type": "Lowercase"}), "a<Call>", b"<call>", False),
        (like_llama(), "a <Call>", b" <Call>", True),
    ],
)
def test_a_normalized_added_token_stands_for_what_it_matches(tmp_path, model, text, spelt, exact):
    index = len(model["model"]["vocab"])
    codec = codec_of(folder_of(tmp_path, model | {"added_tokens": [token("<Call>", index, normalized=True)]}))
    ids, lengths, found = counted(codec, text)
    assert (ids[-1], codec.vocabulary.pieces[index], lengths[-1], found) == (index, spelt, len(spelt), exact)


@pytest.mark.parametrize(
    ("model", "config", "cause"),
    [
        (like_gpt2(), {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}, "code of its own"),
        (like_gpt2(), {"add_prefix_space": True}, "transformers 4 obeys it"),
        (like_bert(), {"tokenizer_class": "GPT2Tokenizer"}, "does not know what transformers' GPT2Tokenizer makes"),
    ],
)
def test_a_doubt_is_noted_and_the_file_stands(tmp_path, model, config, cause):
    found = find_tokenizer(str(folder_of(tmp_path, model, **config)))
    assert (json.loads(found.files["tokenizer.json"]), cause in found.notes[0]) == (model, True)


def test_a_mistral_tokenizer_json_without_tekkens_pattern_is_noted(tmp_path):
    model = like_gpt2()["model"] | {"vocab": VOCAB | {f"t{index}": index for index in range(NEXT, 1 << 17)}}
    folder = folder_of(tmp_path, like_gpt2(model=model), side={"config.json": {"model_type": "mistral3"}})
    assert "give tekken.json" in find_tokenizer(str(folder)).notes[0]


def test_side_files_may_hold_what_pythons_json_writes_and_a_byte_order_mark(tmp_path):
    config = b'\xef\xbb\xbf{"limit": [-Infinity, NaN],\r\n"eos_token_id": %d}' % VOCAB[END]
    folder = folder_of(tmp_path, like_gpt2(), side={"config.json": config}, model_max_length=float("inf"))
    assert codec_of(folder).vocabulary.eos_id == VOCAB[END]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b'{"a": ', "config.json beside the tokenizer is not JSON"),
        ("added_tokens.json", b"[1]", "added_tokens.json beside the tokenizer is not a JSON object"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"7": {}}}', "KeyError: 'content'. It or a file beside"),
    ],
)
def test_a_damaged_side_file_gets_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        codec_of(folder_of(tmp_path, like_gpt2(), side={name: content}))


@pytest.mark.parametrize(
    ("pre_tokenizer", "part"),
    [
        (steps(DIGITS, BYTE_LEVEL | {"add_prefix_space": True}), "`ByteLevel` with `add_prefix_space: true`"),
        (steps(BYTE_LEVEL, {"type": "Whitespace"}), "`Whitespace` after a `ByteLevel`"),
        (steps(DIGITS, {"type": "Metaspace", "replacement": "▁"}), "`Metaspace` after another pre-tokenizer"),
    ],
)
def test_a_part_that_only_old_tokenizers_run_is_named_with_the_cure(tmp_path, pre_tokenizer, part):
    with pytest.raises(InputError, match=f'{part}[^.]*. If transformers .* pip install "tokenizers<1"$'):
        codec_of(folder_of(tmp_path, like_gpt2(pre_tokenizer=pre_tokenizer)))


def test_digits_after_byte_level_cut_within_a_character(tmp_path):
    codec = codec_of(folder_of(tmp_path, like_gpt2(pre_tokenizer=steps(BYTE_LEVEL, DIGITS))))
    pieces = ["the", "Ġ", "1", "2", "Â", "²", "Ã©"]
    assert counted(codec, "the 12²é") == ([VOCAB[piece] for piece in pieces], [3, 1, 1, 1, 2, 0, 2], True)


def test_a_sentencepiece_model_takes_its_boundaries_and_tokens_from_beside_it(tmp_path):
    alone = codec_of("sp-bytes")
    size, fim = len(alone.vocabulary.pieces), alone.special["<fim>"]
    tokens = {fim: token("<turn>", special=True), size: token("<call>"), size + 1: token("<pad>", special=True)}
    folder = beside_sentencepiece(tmp_path, added_tokens_decoder=tokens, bos_token="<new>", eos_token="<turn>")
    codec = codec_of(folder)
    assert (codec.vocabulary.bos_id, codec.vocabulary.eos_id) == (size + 2, fim)
    assert codec.special == {"<unk>": 0, "<s>": 1, "</s>": 2, "<turn>": fim, "<pad>": size + 1, "<new>": size + 2}
    text = "the mill<pad><turn>"
    assert counted(codec, text + "<call>")[0] == [*library_of("sp-bytes")(text), size]
    assert counted(codec_of(folder, "<pad>"), "a<pad>")[0][-1] == size + 1
    assert list(find_tokenizer(str(folder)).files) == ["tokenizer.model"]


def test_add_prefix_space_switches_a_sentencepiece_models_dummy_prefix(tmp_path):
    codec = codec_of(beside_sentencepiece(tmp_path, add_prefix_space=False))
    assert (codec.dummy_prefix, counted(codec, " the mill")[0]) == (False, library_of("sp-bytes")("the mill"))


def test_a_sentencepiece_model_keeps_its_bytes_if_the_side_files_agree(tmp_path):
    folder = beside_sentencepiece(tmp_path, bos_token="<s>", added_tokens_decoder={2: token("</s>", special=True)})
    found = find_tokenizer(str(folder))
    assert (found.files, len(found.notes)) == (find_tokenizer(path_of("sp-bytes")).files, 1)


@pytest.mark.parametrize("added", [{"<unk>": 3}, {"<far>": 9000}, {"<over-a-byte>": 100}])
def test_ids_that_a_sentencepiece_model_cannot_give_are_refused(tmp_path, added):
    with pytest.raises(InputError, match=r"cannot have in the SentencePiece model.*save_pretrained"):
        codec_of(beside_sentencepiece(tmp_path, side={"added_tokens.json": added}))
