"""Side files, vocab.json and the files that tokenizers 1.x refuses, against transformers and tokenizers 0.23."""

import json
import random
import subprocess
import sys
from pathlib import Path

import overlays
import pytest
from tokenization_support import codec_of, path_of
from tokenizer_folders import (
    BYTE_LEVEL,
    DIGITS,
    END,
    MERGES,
    NEXT,
    VOCAB,
    folder_of,
    like_bert,
    like_gpt2,
    like_llama,
    pair,
    steps,
    token,
)

from tokenmill.tokenization.finding import find_tokenizer
from tokenmill.tokenization.side_files.classes import CLASSES, MODEL_TYPES, NO_CLASS_TYPES
from tokenmill.tokenization.side_files.classes import GENERIC as BACKEND

from support import hub

pytestmark = pytest.mark.slow

_WORDS = ["the", " the", "The", " ", "  ", "\n", "a", " 123", "12", "²", "½", "é", "e\u0301", "日本", "...", "'s", "🐕"]
_WORDS += ["<call>", " <call> ", "<Call>", "<more>"]
TEXTS = ["".join(random.Random(seed).choices(_WORDS, k=1 + seed % 7)) for seed in range(300)]

GPT2, LLAMA, BERT = ({"tokenizer_class": f"{name}Tokenizer"} for name in ("GPT2", "Llama", "Bert"))
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
ENDS = {str(VOCAB[END]): token(END, special=True)}
WITH_CALL = like_gpt2(added_tokens=[*like_gpt2()["added_tokens"], token("<call>", NEXT)])
SPLIT_DIGITS = like_gpt2(pre_tokenizer=steps(DIGITS, BYTE_LEVEL))
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
NEW_LLAMA = like_llama(normalizer=None, pre_tokenizer=METASPACE)
SPACES = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
GEMMA = like_llama(normalizer=like_llama()["normalizer"]["normalizers"][1], pre_tokenizer=SPACES)
PUNCTUATION, RUNS = {"type": "Punctuation", "behavior": "Contiguous"}, DIGITS | {"individual_digits": False}
THREES = {"type": "Split", "pattern": {"Regex": "[0-9][0-9][0-9]"}, "behavior": "Isolated", "invert": False}


def numbered(*tokens, first=NEXT):
    return {"added_tokens_decoder": ENDS | {str(index): each for index, each in enumerate(tokens, first)}}


def model_type(name):
    return {"side": {"config.json": {"model_type": name}}}


# Folders on which transformers and the bare file agree, or that have no such file.
AGREED = {
    "gpt2": (like_gpt2(), GPT2 | numbered()),
    "generic": (SPLIT_DIGITS, GENERIC),
    "generic-by-model-type": (SPLIT_DIGITS, GPT2 | model_type("granite")),
    "byte-level-llama": (SPLIT_DIGITS, LLAMA),
    "llama": (NEW_LLAMA, LLAMA | {"legacy": False, "add_prefix_space": None}),
    "bert": (like_bert(), BERT | {"do_lower_case": True, "strip_accents": True}),
    "lower-case-token": (
        like_gpt2(normalizer={"type": "Lowercase"}, added_tokens=[token("<Call>", NEXT, normalized=True)]),
        GENERIC,
    ),
    "prefixed-token": (
        like_llama(
            added_tokens=[token("<s>", 1, special=True, normalized=True), token("<call>", 270, normalized=True)]
        ),
        GENERIC,
    ),
    "then-digits": (like_gpt2(pre_tokenizer=steps(BYTE_LEVEL, DIGITS)), GENERIC),
    "then-runs": (like_gpt2(pre_tokenizer=steps(BYTE_LEVEL | {"add_prefix_space": True}, RUNS)), GENERIC),
    "then-punctuation": (like_gpt2(pre_tokenizer=steps(BYTE_LEVEL, PUNCTUATION, DIGITS)), GENERIC),
    "then-each-mark": (like_gpt2(pre_tokenizer=steps(BYTE_LEVEL, {"type": "Punctuation"})), GENERIC),
    "falcon": (like_gpt2(pre_tokenizer=steps(PUNCTUATION, BYTE_LEVEL, RUNS, THREES)), GENERIC),
    "threes-first": (like_gpt2(pre_tokenizer=steps(BYTE_LEVEL, THREES, PUNCTUATION, RUNS)), GENERIC),
    "no-processors": (like_gpt2(post_processor={"type": "Sequence", "processors": []}), GENERIC),
    "unlisted-unknown": (like_gpt2(model=like_gpt2()["model"] | {"unk_token": END}, added_tokens=[]), GENERIC),
    "header-in-merges": (like_gpt2(model=like_gpt2()["model"] | {"merges": ["#version: 0.2", *MERGES]}), GENERIC),
    "absent-unknown": (like_llama(model=like_llama()["model"] | {"unk_token": "<?>"}), GENERIC),
    "pair": (None, {"side": pair() | model_type("gpt2")["side"]}),
    "pair-with-prefix": (None, GPT2 | {"add_prefix_space": True, "side": pair()}),
    "pair-with-tokens": (None, GPT2 | {"side": pair() | {"added_tokens.json": {"<more>": NEXT + 1, "<call>": NEXT}}}),
    **{
        f"pair-{name}": (None, {"tokenizer_class": name, "side": pair()})
        for name in ("Qwen2Tokenizer", "GPTNeoXTokenizer", "RobertaTokenizer", "BartTokenizer", "CodeGenTokenizer")
    },
}
# Folders whose side files state something that tokenizer.json lacks or contradicts.
STATED = {
    "token": (like_gpt2(), GENERIC | numbered(token("<call>"), token("<more>", lstrip=True))),
    "token-after-a-gap": (like_gpt2(), GPT2 | numbered(token("<call>"), first=NEXT + 7)),
    "token-flags": (WITH_CALL, GENERIC | numbered(token("<call>", lstrip=True, rstrip=True))),
    "token-file": (like_gpt2(), GPT2 | {"side": {"added_tokens.json": {"<call>": NEXT}}}),
    "named-tokens": (
        like_gpt2(),
        GENERIC
        | {"image_token": "<img>", "additional_special_tokens": ["<x>"], "pad_token": "<p>", "eos_token": "<e>"},
    ),
    "role-file": (like_gpt2(), GPT2 | {"bos_token": END, "side": {"special_tokens_map.json": {"bos_token": "<b>"}}}),
    "bos-in-vocabulary": (like_gpt2(added_tokens=[]), GENERIC | {"bos_token": END}),
    "default-roles": (like_gpt2(added_tokens=[]), {"tokenizer_class": "RobertaTokenizer"}),
    "gemma": (GEMMA, {"tokenizer_class": "GemmaTokenizer"}),
    "prefix": (SPLIT_DIGITS, GPT2 | {"add_prefix_space": True}),
    "prefix-by-model-type": (like_gpt2(), {"add_prefix_space": True} | model_type("gpt_neox")),
    "no-prefix": (like_gpt2(pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True}), GPT2 | {"add_prefix_space": False}),
    "llama-no-prefix": (like_llama(), LLAMA | {"add_prefix_space": False}),
    "llama-legacy": (NEW_LLAMA, LLAMA | {"legacy": True, "side": {"added_tokens.json": {"<call>": 270}}}),
    "cased": (like_bert(), BERT | {"do_lower_case": False}),
    "accents": (like_bert(), {"strip_accents": False} | model_type("distilbert")),
    "chinese": (like_bert(), BERT | {"tokenize_chinese_chars": False}),
}
# Folders whose class replaces parts of tokenizer.json, though no setting asks for that.
REPLACED = {
    "digits": (SPLIT_DIGITS, GPT2),
    "nfc": (like_gpt2(), model_type("gpt_neox")),
    "qwen": (like_gpt2(), LLAMA | model_type("qwen2")),
    "old-llama": (like_llama(), LLAMA | {"legacy": False}),
    "uncased-by-default": (like_bert(lowercase=False), BERT),
    "unlisted-token": (WITH_CALL, GPT2 | numbered()),
    "unknown-class": (like_gpt2(), {"tokenizer_class": "CLIPTokenizer"}),
    "unknown-model-type": (like_gpt2(), model_type("clip")),
}
PUBLISHED = ("gpt2", "pythia", "smollm2", "roberta", "t5", "xlm-r", "minilm")


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    """Each folder with transformers' answers, and its class for each type of model."""
    root, cases = tmp_path_factory.mktemp("folders"), AGREED | STATED | REPLACED
    folders = {name: str(folder_of(root / name, model, **config)) for name, (model, config) in cases.items()}
    folders |= {f"hub-{name}": hub(name) for name in PUBLISHED}
    settings = numbered(token("<call>"), token("<|end|>", special=True), first=size_of("sp-bytes"))
    del settings["added_tokens_decoder"][str(VOCAB[END])]
    model = {"tokenizer.model": Path(path_of("sp-bytes")).read_bytes()}
    folders["sp"] = str(folder_of(root / "sp", side=model, eos_token="<|end|>", **LLAMA, **settings))
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("ask_transformers.py"), root / "saved"],
        input=json.dumps([folders, TEXTS]),
        env=overlays.with_transformers() | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    answers, classes = json.loads(done.stdout)
    return {name: (folders[name], answer) for name, answer in answers.items()}, classes


@pytest.fixture
def asked(answers):
    return answers[0]


def size_of(name):
    return len(codec_of(name).vocabulary.pieces)


def ids_of(folder, texts=TEXTS):
    ids, offsets = codec_of(folder).encode(texts)
    return [ids[offsets[row] : offsets[row + 1]].tolist() for row in range(len(texts))]


def notes_of(folder):
    return " ".join(find_tokenizer(folder).notes)


def test_each_class_that_tokenmill_knows_is_compared(asked):
    saved = (Path(answer["saved"], "tokenizer_config.json") for _, answer in asked.values())
    assert {json.loads(path.read_text())["tokenizer_class"] for path in saved} >= CLASSES.keys()


def test_each_type_of_model_has_the_class_that_transformers_gives_it(answers):
    theirs = {kind: name.replace("MistralCommonBackend", BACKEND) for kind, name in answers[1].items() if name}
    ours = {kind: name for name, kinds in MODEL_TYPES.items() for kind in kinds.split()}
    ours |= dict.fromkeys(NO_CLASS_TYPES.split())
    assert {kind: theirs.get(kind) for kind in ours} == ours


def test_where_all_agree_the_ids_are_theirs_with_no_note(asked):
    for name in [*AGREED, *(f"hub-{name}" for name in PUBLISHED if name != "smollm2")]:
        folder, answer = asked[name]
        assert ids_of(folder) == answer["auto"] == answer.get("bare", answer["auto"]), name
        assert (notes_of(folder), size_of(folder)) == ("", answer["size"]), name


def test_what_a_side_file_states_is_applied_as_in_transformers_and_noted(asked):
    for name in STATED:
        folder, answer = asked[name]
        vocabulary = codec_of(folder).vocabulary
        assert (ids_of(folder), len(vocabulary.pieces)) == (answer["auto"], answer["size"]), name
        assert "copy it to a folder of its own" in notes_of(folder), name
        assert "may give other ids" not in notes_of(folder), name
        assert vocabulary.bos_id == answer["bos"], name
        only_special = name in ("named-tokens", "role-file", "bos-in-vocabulary", "default-roles", "gemma")
        assert (answer["auto"] == answer["bare"]) == only_special, name
    assert codec_of(asked["named-tokens"][0]).vocabulary.eos_id == asked["named-tokens"][1]["eos"]


def test_where_a_class_replaces_parts_the_file_stands_and_both_cures_work(asked):
    for name in [*REPLACED, "hub-smollm2"]:
        folder, answer = asked[name]
        assert ids_of(folder) == answer["bare"] == answer.get("generic", answer["bare"]) != answer["auto"], name
        assert "so AutoTokenizer may give other ids" in notes_of(folder), name
        if not name.startswith("unknown"):
            assert (ids_of(answer["saved"]), notes_of(answer["saved"])) == (answer["auto"], ""), name


def test_tokens_beside_a_sentencepiece_model_have_the_ids_that_transformers_gives_them(asked):
    folder, answer = asked["sp"]
    assert (size_of(folder), codec_of(folder).vocabulary.eos_id) == (answer["size"], answer["eos"])
    # The two differ on a text that starts with a space or an added token, of which the note warns.
    rows = [row for row, text in enumerate(TEXTS) if not text.startswith((" ", "<call>"))]
    assert sum("<call>" in TEXTS[row] for row in rows) > 20
    assert ids_of(folder, [TEXTS[row] for row in rows]) == [answer["auto"][row] for row in rows]
    assert "transformers converts the model, and may give other ids" in notes_of(folder)
    assert ids_of(answer["saved"]) == answer["auto"]
