"""A text's words, as 32-bit hashes: its runs of letters, marks and digits, case-folded.

A change here, or in `unicode.json`, is a change of format.
"""

from collections.abc import Sequence
from functools import cache
from importlib import resources
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokenmill.schemas import ragged
from tokenmill.schemas.keys import Array
from tokenmill.tokenization.accounting.kernel import kernel

_CODE_BITS = 21
_ALONE = 1 << 63
_FACTOR = 0x9E3779B1
# Short texts are joined for one call of the kernel, up to about this many bytes.
_GROUP_BYTES = 1 << 18


class Words(NamedTuple):
    """Text i's words are hashes[offsets[i]:offsets[i + 1]]."""

    hashes: Array
    offsets: Array


@cache
def _characters() -> Array:
    """For each code point: 0 outside words; else the one to three code points of its case folding, 21 bits each, and
    the top bit if it is a word by itself."""
    table = msgspec.json.decode(resources.files("tokenmill.overlap").joinpath("unicode.json").read_bytes())
    characters = np.zeros(0x110000, np.uint64)
    for first, last in table["in_words"]:
        characters[first : last + 1] = np.arange(first, last + 1)
    for code, *folded in table["folded"]:
        characters[code] = sum(each << _CODE_BITS * index for index, each in enumerate(folded))
    for first, last in table["unspaced"]:
        characters[first : last + 1] |= np.uint64(_ALONE)
    return characters


def words_of(texts: Sequence[bytes]) -> Words:
    """The words of texts in UTF-8. A byte that is not valid there separates words."""
    starts = ragged.offsets_of(list(map(len, texts)))
    # Each word has a byte and ends at another, or has three. Pages that are never written take no memory.
    hashes, offsets = np.empty(starts[-1] // 2 + len(texts) + 1, np.uint32), np.zeros(len(texts) + 1, np.int64)
    edges = [0, *(np.flatnonzero(np.diff(starts[:-1] // _GROUP_BYTES)) + 1), len(texts)]
    for first, stop in pairwise(edges):
        text = np.frombuffer(b"".join(texts[first:stop]), np.uint8)
        _split(text, starts[first : stop + 1] - starts[first], _characters(), hashes, offsets[first : stop + 1])
    return Words(hashes[: offsets[-1]], offsets)


@kernel
def _split(text: Array, starts: Array, characters: Array, hashes: Array, offsets: Array) -> None:
    """Append the words of each text[starts[i]:starts[i + 1]] to `hashes`, from offsets[0] on."""
    u: Any = np.uint64
    count = u(offsets[0])
    for row in range(len(starts) - 1):
        at, stop, word, inside = u(starts[row]), u(starts[row + 1]), u(0), u(0)
        while at < stop:
            byte = u(text[at])
            at += u(1)
            if byte < 0x80:
                # No branch on where words end, which the processor could not predict: a word is always written,
                # and is kept by counting it.
                code = characters[byte]
                goes_on = u(code != 0)
                hashes[count] = word
                count += inside & ~goes_on
                word, inside = (word + code) * u(_FACTOR) & (u(0) - goes_on), goes_on
                continue
            more = u(1) if byte < 0xE0 else u(2) if byte < 0xF0 else u(3)
            code = u(0)
            if 0xC2 <= byte <= 0xF4 and at + more <= stop:
                code = byte & (u(0x3F) >> more)
                for _ in range(more):
                    code, at = code << u(6) | u(text[at]) & u(0x3F), at + u(1)
                code = characters[code] if code < 0x110000 else u(0)
            alone = code >> u(63)
            if inside and (alone or not code):
                hashes[count] = word
                count, word, inside = count + u(1), u(0), u(0)
            code &= ~u(_ALONE)
            while code:
                word, inside = (word + (code & u((1 << _CODE_BITS) - 1))) * u(_FACTOR), u(1)
                code >>= u(_CODE_BITS)
            if alone:
                hashes[count] = word
                count, word, inside = count + u(1), u(0), u(0)
        hashes[count] = word
        count += inside
        offsets[row + 1] = count
