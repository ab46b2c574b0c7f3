"""The rule for near copies, against plain Python and against values that are part of the format."""

import hashlib
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill.overlap.matcher import Matcher
from tokenmill.overlap.shingles import describe_texts
from tokenmill.overlap.words import words_of

import model
from support import ROOT


def words(*texts):
    return words_of([text.encode() for text in texts])


def table(texts, named=False):
    return describe_texts(words(*texts), np.arange(len(texts)), {"named": np.full(len(texts), named)})


def matches(documents, texts, named=False):
    return set(map(tuple, Matcher(table(texts, named)).find(words(*documents), np.arange(len(documents))).tolist()))


def word_hash(word):
    value = 0
    for character in word:
        value = (value + ord(character)) * 0x9E3779B1 % 2**32
    return value


def sequence_hash(hashes):
    value = 0
    for each in hashes:
        value = (value + each) * 0x9E3779B97F4A7C15 % 2**64
    return value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffDon't STOP_now,\r\n42x!", ["don", "t", "stop", "now", "42x"]),
        ("Straße STRASSE ΣΊΣΥΦΟΣ", ["strasse", "strasse", "σίσυφοσ"]),
        ("cafe\u0301 café", ["cafe\u0301", "café"]),
        ("日本語ですabc ไทย 한국어", ["日", "本", "語", "で", "す", "abc", "ไ", "ท", "ย", "한국어"]),
        ("🐕 — …", []),
        # Unicode 15 made this a letter. The table is pinned, so it stays outside words on every Python.
        ("a\U0001e030b", ["a", "b"]),
    ],
)
def test_words(text, expected):
    assert words(text).hashes.tolist() == list(map(word_hash, expected))


def test_the_hashes_and_the_unicode_table_are_those_of_the_format():
    (text,) = table(["One two three four five six"]).to_pylist()
    hashes = [word_hash(word) for word in ("one", "two", "three", "four", "five", "six")]
    assert (
        text["shingles"]
        == sorted([sequence_hash(hashes[:5]), sequence_hash(hashes[1:])])
        == [6194748746157887802, 17003048460716927300]
    )
    assert (text["words"], text["words_hash"]) == (6, sequence_hash(hashes))
    assert (
        hashlib.sha256((ROOT / "src/tokenmill/overlap/unicode.json").read_bytes()).hexdigest()[:16]
        == "3fffc5ce1774d3ad"
    )


@given(st.lists(st.text("aB ß9\n_é\u0301日カก🐕İ\ufeff", max_size=12), max_size=5))
def test_words_agree_with_plain_python(texts):
    found = words(*texts)
    assert found.hashes.tolist() == [word_hash(word) for text in texts for word in model.words(text)]
    assert np.diff(found.offsets).tolist() == [len(model.words(text)) for text in texts]


def test_the_threshold_is_four_fifths():
    text = [f"w{n}" for n in range(104)]
    assert matches([" ".join(text[:84]), " ".join(text[:83]), " ".join(["x", *text, "y"])], [" ".join(text)]) == {
        (0, 0),
        (2, 0),
    }


def test_short_texts_match_whole_and_named_ones_as_a_phrase():
    seven, eight = "a b c d e f g", "a b c d e f g h"
    documents = [seven.upper(), f"{eight}!", f"so {eight} i", "a b c d e f g x h"]
    assert matches(documents, [seven, eight]) == {(0, 0), (1, 1)}
    assert matches(documents, [seven, eight], named=True) == {(0, 0), (1, 1), (2, 1)}


@pytest.mark.parametrize("seed", range(12))
def test_matches_are_exactly_those_of_plain_python(seed):
    rng = random.Random(seed)
    vocabulary = [f"w{n}" for n in range(rng.choice([2, 5, 400]))]
    header = rng.choices(vocabulary, k=rng.choice([0, 30]))
    texts = [[*header, *rng.choices(vocabulary, k=rng.choice([1, 8, 12, 14, 40, 90]))] for _ in range(20)]

    def edited(text):
        rate = rng.choice([0, 0.02, 0.05, 0.1])
        return ["edit" if rng.random() < rate else word for word in text] + ["more"] * rng.choice([0, 3])

    documents = [" ".join(edited(rng.choice(texts))) for _ in range(40)]
    texts, named = list(map(" ".join, texts)), bool(seed % 2)
    pairs = ((row, number) for row in range(len(documents)) for number in range(len(texts)))
    expected = {(row, number) for row, number in pairs if model.is_near_copy(documents[row], texts[number], named)}
    assert expected and matches(documents, texts, named) == expected


def test_texts_of_every_length_have_their_distinct_shingles_in_order_and_find_their_copies():
    rng = random.Random(0)
    texts = [rng.choices(["a", "b", f"c{length}"], [9, 9, 1], k=length) for length in range(70)]
    joined = list(map(" ".join, texts))
    for text, described in zip(texts, table(joined).to_pylist(), strict=True):
        hashes = list(map(word_hash, text))
        assert described["shingles"] == sorted({sequence_hash(hashes[at : at + 5]) for at in range(len(text) - 4)})
        assert (described["words"], described["words_hash"]) == (len(text), sequence_hash(hashes))
    assert {(row, row) for row in range(1, 70)} <= matches(joined, joined)
