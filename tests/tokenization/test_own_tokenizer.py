"""A user's own tokenizer: the documented example works, and a faulty one is stopped."""

import itertools
import re

import pytest
from tokenization_support import Bytes, codec_of, counted, register

from tokenmill.pipelines import verify
from tokenmill.schemas.errors import InputError, JobError
from tokenmill.tokenization import Vocabulary, pinning

from support import ROOT, build_texts, write


def test_the_example_in_the_docs_builds_and_verifies(tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/tokenizer.md").read_text(), re.DOTALL)
    monkeypatch.syspath_prepend(write(tmp_path / "shifted.py", code.encode()).parent)
    dataset = build_texts(tmp_path, ["aé"], tokenizer="python:shifted:ShiftedBytes")
    (document,) = dataset["train"]
    assert (document.tokens.tolist(), document.byte_lengths.tolist()) == ([0, 98, 196, 170], [0, 1, 2, 0])
    assert verify(dataset.root, sources=True, strict=True, allow_code=["shifted"]).problems == []


FAULTS = {
    "AddsBos": (lambda texts: [[256, *text.encode()] for text in texts], "id 256, the special token b'<s>'"),
    "UsesGap": (lambda texts: [[257] for _ in texts], "id 257, an unused id"),
    "Wraps": (lambda texts: [[65_536 + 97] for _ in texts], "outside its vocabulary"),
    "Negative": (lambda texts: [[-1] for _ in texts], "outside its vocabulary"),
    "Floats": (lambda texts: [[97.5] for _ in texts], "whole numbers"),
    "Nested": (lambda texts: [[[97]] for _ in texts], "flat sequence"),
    "Skips": (lambda texts: [], "0 results for 1 texts"),
    "Raises": (lambda texts: 1 / 0, "the tokenizer failed: ZeroDivisionError"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_ids_are_refused(monkeypatch, fault):
    encode, message = FAULTS[fault]
    codec = codec_of(register(monkeypatch, type(fault, (Bytes,), {"encode": staticmethod(encode)})))
    with pytest.raises(InputError, match=message):
        counted(codec, "a")


def test_a_tokenizer_that_samples_is_refused_before_any_work(tmp_path, monkeypatch, cli):
    calls = itertools.count()

    class Samples(Bytes):
        def encode(self, texts):
            return [[97 + next(calls) % 23] for _ in texts]

    with pytest.raises(InputError, match="two different encodings"):
        build_texts(tmp_path, ["a"], tokenizer=register(monkeypatch, Samples))
    assert not (tmp_path / "out").exists()
    assert "two different encodings" in cli("check-tokenizer", register(monkeypatch, Samples))[2]


def test_a_tokenizer_that_truncates_is_lossy(monkeypatch):
    class Truncates(Bytes):
        def encode(self, texts):
            return [list(text.encode()[:4]) for text in texts]

    assert counted(codec_of(register(monkeypatch, Truncates)), "abcdefg") == ([*b"abcd"], [1, 1, 1, 4], False)


def test_a_worker_with_another_vocabulary_stops_the_job(tmp_path, monkeypatch):
    class Drifts(Bytes):
        loads = itertools.count()

        def __init__(self, allowed):
            self.vocabulary = Vocabulary(pieces=[*Bytes(allowed).vocabulary.pieces, b"%d" % next(self.loads)])

    class Forgetful(dict):
        """Makes each stage load the tokenizer anew, as a worker elsewhere does."""

        def get(self, key):
            self.clear()

    monkeypatch.setattr(pinning, "_codecs", Forgetful())
    with pytest.raises(JobError, match="encodes the probe texts differently"):
        build_texts(tmp_path, ["a"], tokenizer=register(monkeypatch, Drifts))
    assert not (tmp_path / "out" / "versions").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pieces": ["a"]}, "must be bytes"),
        ({"pieces": []}, "at least one"),
        ({"special": frozenset({1})}, "no piece for its special or unknown id 1"),
        ({"unknown_id": -1}, "no piece for its special or unknown id -1"),
        ({"bos_id": 0}, "bos_id, 0, is not one of its special ids"),
    ],
)
def test_an_inconsistent_vocabulary_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Vocabulary(**{"pieces": [b"a"]} | settings)


@pytest.mark.parametrize(("name", "message"), [("no_such_module:A", "PYTHONPATH"), ("builtins:print", "not a class")])
def test_nothing_but_a_tokenizer_class_is_called(name, message, capsys):
    with pytest.raises(InputError, match=message):
        codec_of(f"python:{name}")
    assert capsys.readouterr().out == ""
