"""A text's words, as 32-bit hashes: its runs of letters and digits, whatever their case, accents and notation.

docs/reference/near-copies.md defines them. A change here is a change of the rule.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tokenmill.overlap.characters import (
    CODE_POINTS,
    IGNORED,
    LETTER,
    RESPELT,
    SEPARATOR,
    UNSPACED,
    Characters,
    characters,
)
from tokenmill.overlap.notation import (
    AMPERSAND,
    BACKSLASH,
    LESS_THAN,
    NEWLINE,
    SPACE,
    TAB,
    read_entity,
    read_escape,
    read_tag,
    skip_line_number,
)
from tokenmill.schemas import ragged
from tokenmill.schemas.keys import Array
from tokenmill.tokenization.accounting.kernel import kernel

WORD_FACTOR = 0x9E3779B1
CONTEXT = 0
"""In place of a word's hash, this ends a document's own words. Those after it are its context: see `words_of`."""

# Short texts are joined for one call of the kernel, up to about this many bytes.
_GROUP_BYTES = 1 << 18
# No character gives more words for each of its bytes. The most has one of three bytes that stands for six kana.
_MOST_WORDS_PER_BYTE = 2
# UTF-8 never has this byte, so it can stand between a text and its context.
_CONTEXT_BYTE = 0xFF
_NOT_PLAIN = 0xFF


def _plain_bytes() -> Array:
    """For each byte: the code of an ASCII letter or digit in lower case, 0 for a separator, or else _NOT_PLAIN."""
    codes = np.full(256, _NOT_PLAIN, np.uint8)
    codes[:128] = [ord(chr(byte).lower()) if chr(byte).isalnum() else 0 for byte in range(128)]
    codes[[BACKSLASH, AMPERSAND, LESS_THAN, NEWLINE]] = _NOT_PLAIN
    return codes


_PLAIN_BYTES = _plain_bytes()
# With these, one multiplication and one addition extend a word's hash by a letter, or reset it at a separator.
_PLAIN_FACTORS = np.where(_PLAIN_BYTES == 0, 0, WORD_FACTOR).astype(np.uint64)
_PLAIN_TERMS = _PLAIN_BYTES * _PLAIN_FACTORS


class Words(NamedTuple):
    """Text i's words are hashes[offsets[i]:offsets[i + 1]]."""

    hashes: Array
    offsets: Array


def words_of(texts: Sequence[bytes], contexts: Sequence[bytes] | None = None) -> Words:
    """The words of texts in UTF-8. A byte that is not valid there separates words.

    A text's context is what is trained on with it but does not tell it from others, such as a system prompt. It is
    searched for protected texts, and is not protected itself.
    """
    texts = [text.replace(bytes([_CONTEXT_BYTE]), b" ") for text in texts]
    if contexts is not None:
        pairs = zip(texts, contexts, strict=True)
        texts = [text + bytes([_CONTEXT_BYTE]) + context if context else text for text, context in pairs]
    starts = ragged.offsets_of(list(map(len, texts)))
    # Pages that are never written take no memory.
    hashes = np.empty(_MOST_WORDS_PER_BYTE * starts[-1] + 1, np.uint32)
    offsets = np.zeros(len(texts) + 1, np.int64)
    edges = [0, *(np.flatnonzero(np.diff(starts[:-1] // _GROUP_BYTES)) + 1), len(texts)]
    for first, stop in pairwise(edges):
        joined = np.frombuffer(b"".join(texts[first:stop]), np.uint8)
        _split_all(joined, starts[first : stop + 1] - starts[first], characters(), hashes, offsets[first : stop + 1])
    return Words(hashes[: offsets[-1]], offsets)


def own_words(words: Words, rows: Array) -> Words:
    """The words of these rows, without their contexts."""
    starts, stops = words.offsets[rows], words.offsets[rows + 1]
    marks = np.append(np.flatnonzero(words.hashes == CONTEXT), len(words.hashes))
    counts = np.minimum(stops, marks[np.searchsorted(marks, starts)]) - starts
    offsets = ragged.offsets_of(counts)
    places = np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
    return Words(words.hashes[places], offsets)


@kernel
def count_own(words: Array) -> int:
    """How many of one document's words come before its context."""
    # A loop that does not stop early is vectorized, and most documents have no context.
    marks = 0
    for at in range(len(words)):
        marks += words[at] == CONTEXT
    return int(np.argmax(words == CONTEXT)) if marks else len(words)


@kernel
def _read_utf8(text: Array, at: int, stop: int) -> tuple[int, int]:
    """The code point that starts with a byte outside ASCII, or a space if it is not valid, and the place after it."""
    byte = np.int64(text[at])
    more = 1 if byte < 0xE0 else 2 if byte < 0xF0 else 3
    if not 0xC2 <= byte <= 0xF4 or at + more >= stop:
        return SPACE, at + 1
    code = byte & (0x3F >> more)
    for place in range(at + 1, at + more + 1):
        if text[place] & 0xC0 != 0x80:
            return SPACE, at + 1
        code = code << 6 | text[place] & 0x3F
    return int(code), at + more + 1


@kernel
def _extended(word: Any, code: Any) -> Any:
    return (word + np.uint64(code)) * np.uint64(WORD_FACTOR)


@kernel
def _split_all(text: Array, starts: Array, table: Characters, hashes: Array, offsets: Array) -> None:
    """Append the words of each text[starts[i]:starts[i + 1]] to `hashes`, from offsets[0] on."""
    for row in range(len(starts) - 1):
        offsets[row + 1] = _split(text, starts[row], starts[row + 1], table, hashes, offsets[row])


@kernel
def _split(text: Array, at: int, stop: int, table: Characters, hashes: Array, first: int) -> int:
    """Write the words of text[at:stop] to `hashes` from `first` on, and return where they end.

    This loop sees every byte of the corpus, and is one function so that its state stays in registers.
    """
    kinds, numbers, starts, spellings = table
    zero, one = np.uint64(0), np.uint64(1)
    count = np.uint64(first)
    word, in_word = zero, zero
    # A word in a script without spaces is written after each letter. It goes on if the next letter is at this place.
    goes_on_at = -1
    line_number, at_line_start = 0, True
    while at < stop:
        if at_line_start:
            at_line_start = False
            goes_on = goes_on_at == at
            while at < stop and (text[at] == SPACE or text[at] == TAB):
                at += 1
            if at < stop and ord("0") <= text[at] <= ord("9"):
                line_number, at = skip_line_number(text, at, stop, line_number)
            if goes_on:
                goes_on_at = at

        # Plain ASCII has no branch on where words end, which the processor could not predict. A word is always
        # written, and is kept by counting it.
        plain_start = at
        while at < stop:
            byte = text[np.uint64(at)]
            plain = _PLAIN_BYTES[byte]
            if plain == _NOT_PLAIN:
                break
            is_letter = np.uint64(plain != 0)
            hashes[count] = word
            count += in_word & ~is_letter
            word = word * _PLAIN_FACTORS[byte] + _PLAIN_TERMS[byte]
            in_word = is_letter
            at += 1
        if at == stop:
            break
        if goes_on_at == plain_start:
            while goes_on_at < at and text[goes_on_at] <= SPACE:
                goes_on_at += 1

        byte, goes_on = text[at], goes_on_at == at
        if byte in (NEWLINE, _CONTEXT_BYTE):
            hashes[count] = word
            count += in_word
            word, in_word, at_line_start = zero, zero, True
            at += 1
            if byte == _CONTEXT_BYTE:
                hashes[count] = CONTEXT
                count += one
            elif goes_on:
                goes_on_at = at
            continue
        if byte == BACKSLASH:
            code, at = read_escape(text, at, stop)
        elif byte == AMPERSAND:
            code, at = read_entity(text, at, stop)
        elif byte == LESS_THAN:
            code, at = read_tag(text, at, stop)
        else:
            code, at = _read_utf8(text, at, stop)
        if code >= CODE_POINTS:
            code = SPACE

        is_respelt = kinds[code] == RESPELT
        start = starts[numbers[code]] if is_respelt else 0
        end = starts[numbers[code] + 1] if is_respelt else 1
        for place in range(start, end):
            letter = spellings[place] if is_respelt else code
            kind = kinds[letter]
            if kind == LETTER:
                word, in_word, goes_on = _extended(word, letter), one, False
            elif kind != IGNORED:
                hashes[count] = word
                count += in_word
                word, in_word = zero, zero
                if kind == SEPARATOR:
                    goes_on = goes_on and letter <= SPACE
                    continue
                if goes_on:
                    hashes[count - one] = _extended(np.uint64(hashes[count - one]), letter)
                else:
                    hashes[count] = _extended(zero, letter)
                    count += one
                goes_on = kind == UNSPACED
        goes_on_at = at if goes_on else -1
    hashes[count] = word
    return int(count + in_word)
