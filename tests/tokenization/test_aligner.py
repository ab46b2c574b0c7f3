"""The aligner, with tokenizers that change text in known ways and in random ones."""

import random
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from tokenization_support import codec_of, counted

from tokenmill.tokenization.accounting import aligner
from tokenmill.tokenization.accounting.spelling import Spelling

# Id 255 spells the byte that stands for an unknown token.
BYTES = Spelling([bytes([value]) for value in range(256)], set())


def aligned(text, spelt, images=None, prefix=False):
    """The lengths of one token for each byte of `spelt`."""

    def spell_texts(texts):
        return [b"".join((images or {}).get(character, character.encode()) for character in text) for text in texts]

    ids, bounds = np.frombuffer(spelt, np.uint8).astype(np.uint16), np.array([0, len(spelt)])
    return aligner.Aligner(BYTES, spell_texts, prefix).lengths(ids, (bounds[:1], bounds[1:]), [text.encode()]).tolist()


@pytest.fixture
def interpreted(monkeypatch):
    """Run the kernels as Python, which checks every index and can be traced."""
    for name, value in vars(aligner).copy().items():
        if hasattr(value, "py_func"):
            monkeypatch.setattr(aligner, name, value.py_func)
    with np.errstate(over="ignore"):  # The hash function wraps on purpose.
        yield


@contextmanager
def counting_lines():
    lines, before = [0], sys.gettrace()

    def trace(frame, event, _):
        lines[0] += event == "line"
        return trace if frame.f_code.co_filename == aligner.__file__ else None

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


def letters(rng, count, alphabet="abcdefghijklmnopqrstuvwxyz"):
    return "".join(rng.choices(alphabet, k=count))


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("bert", "Héllo,  WORLD\n", ["Héllo", ",", "  WORLD\n"]),
        ("bert", "a 🐕🐕 各🐕 b", ["a", " 🐕🐕", " 各", "🐕", " b"]),
        ("t5", "  the\n\nﬁrst  word", ["  the", "\n\nﬁrst", "  word"]),
        ("t5", "the 日本語 word", ["the", " ", "日本語", " word"]),
        ("pythia", "Zu\u0308rich la\u0300 bas", ["Z", "u\u0308", "rich", " la\u0300", " bas"]),
        ("smollm2", "\x04one two\x04", ["\x04one", " two\x04"]),
    ],
)
def test_each_token_gets_the_text_that_it_came_from(name, text, parts):
    assert counted(codec_of(name), text)[1:] == ([len(part.encode()) for part in parts], False)


@pytest.mark.parametrize("seed", range(40))
def test_it_is_back_in_step_right_after_a_changed_stretch(seed):
    rng = random.Random(seed)
    before, after = letters(rng, 30), letters(rng, 30)
    old, new = (letters(rng, rng.choice([0, 1, 3, 20, 500, 5000]), alphabet) for alphabet in ("01234é", "56789"))
    lengths = aligned(before + old + after, (before + new + after).encode())
    assert lengths[:30] == [1] * 30
    assert lengths[-29:] == [1] * 29
    assert sum(lengths[30:-29]) == len(old.encode()) + 1
    assert lengths[-30] == 1 or not new, "only skipped text goes to the next token"


def test_a_length_is_never_too_large_for_its_type():
    assert counted(codec_of("smollm2"), "a" + "\x04" * 70_000 + "b")[1] == [1, 70_001]


def fuzzed(rng):
    """A text, something like what it spells, and what each character is said to become."""
    alphabet = rng.choice(["a ", "ab é", "abcdefg  \n日🐕"])
    text = letters(rng, rng.choice([1, 3, 20, 120]), alphabet)
    images = {c: rng.choice([b"", b" ", b"\xff", b" \xff ", b"xy", *[c.encode()] * 5]) for c in alphabet[1:]}
    spelt = bytearray(b"".join(images.get(character, character.encode()) for character in text))
    for _ in range(rng.choice([0, 1, 2, 8])):
        at, size = rng.randrange(len(spelt) + 1), rng.choice([0, 1, 2, 40])
        spelt[at : at + rng.choice([0, 1, 2, 40])] = rng.choices(b"ab  \xff\xc3\xa9\x97\xf0", k=size)
    return text, bytes(spelt) or b"a", images, rng.random() < 0.5


def fuzz(seeds):
    for seed in seeds:
        text, *rest = fuzzed(random.Random(seed))
        boundaries = {len(text[:count].encode()) for count in range(len(text) + 1)}
        ends = np.cumsum(aligned(text, *rest)).tolist()
        assert ends[-1] == len(text.encode()), seed
        assert set(ends) <= boundaries, seed


def test_fuzzed_lengths_sum_to_the_text_and_split_no_character():
    fuzz(range(600))


def test_fuzzed_input_reads_nothing_out_of_bounds(interpreted):
    fuzz(range(200))


HARD = {
    "nothing in common": lambda rng, n: (letters(rng, n), letters(rng, n, "0123456789")),
    "two letters at random": lambda rng, n: (letters(rng, n, "ab"), letters(rng, n, "ab")),
    "one letter repeated": lambda rng, n: ("a" * n, "aaab" * (n // 4)),
    "a change every ten bytes": lambda rng, n: (text := letters(rng, n, "abcdefghij"), text.replace("a", "XY")),
    "a long stretch skipped": lambda rng, n: (letters(rng, n, "0123") + (rest := letters(rng, 20)), rest),
    "spaces against words": lambda rng, n: (" " * n + "b", "a " * (n // 2)),
    "unknown tokens": lambda rng, n: (letters(rng, n), "\xff" * (n // 2) + "\xff " * (n // 4)),
}


@pytest.mark.parametrize("case", HARD)
def test_the_work_grows_linearly(interpreted, case):
    def lines_run(size):
        text, spelt = HARD[case](random.Random(0), size)
        with counting_lines() as lines:
            aligned(text, spelt.encode("latin-1"))
        return lines[0]

    # Eight times the text: a quadratic walk would run 64 times the lines.
    assert 4 < lines_run(2048) / lines_run(256) < 12
