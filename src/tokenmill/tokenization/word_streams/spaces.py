"""WeLT's words in scripts that have spaces, and the cutting of long words. A change here is a change of format.

A word is one control character, or a run of other characters with at most one whitespace character after it, or a run
of whitespace. Words are marked in an array that has a flag for each byte.
"""

from typing import Any

import numpy as np
import regex

from tokenmill.schemas.keys import Array
from tokenmill.tokenization.accounting.kernel import kernel

_GRAPHEME = regex.compile(r"\X")
_WIDE_SPACES = (0x85, 0xA0, 0x1680, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F, 0x3000)

# Words are found by a state machine. Each byte has a 64-bit row in _ROWS, with 6 bits for each state, which hold the
# state that comes next. A state's number is the position of its bits, so one shift makes a transition. _STARTED is
# added to the state after a byte that starts a word.
_BETWEEN = 0
_IN_WORD = 6
_IN_SPACES = 12
_STARTED = 18


def _row(between: int, in_word: int, in_spaces: int) -> int:
    """Return a byte's row of transitions, given the state that follows each of the three states."""
    states = between << _BETWEEN | in_word << _IN_WORD | in_spaces << _IN_SPACES
    return states | states << _STARTED


_ROWS = np.full(256, _row(_STARTED + _IN_WORD, _IN_WORD, _STARTED + _IN_WORD), np.uint64)
_ROWS[[*range(0x01, 0x09), *range(0x0E, 0x1C), 0x7F]] = _row(
    _STARTED + _BETWEEN, _STARTED + _BETWEEN, _STARTED + _BETWEEN
)
_ROWS[[*range(0x09, 0x0E), 0x20]] = _row(_STARTED + _IN_SPACES, _BETWEEN, _IN_SPACES)
# These four are both: a control character where a word starts, and whitespace elsewhere.
_ROWS[0x1C:0x20] = _row(_STARTED + _BETWEEN, _BETWEEN, _IN_SPACES)
# A continuation byte belongs to the character before it.
_ROWS[0x80:0xC0] = _row(_BETWEEN, _IN_WORD, _IN_SPACES)


@kernel
def mark_words(text: Array, offsets: Array, starts: Array) -> None:
    """Set `starts` for each stretch of UTF-8 that `offsets` delimit."""
    u: Any = np.uint64  # With unsigned indices, Numba leaves out its test for negative ones.
    for row in range(len(offsets) - 1):
        state, stop = u(_BETWEEN), u(offsets[row + 1])
        for at in range(u(offsets[row]), stop):
            byte = text[at]
            if 0xC2 <= byte <= 0xE3:  # Decode the character, since it may be whitespace outside ASCII.
                code = (byte & 0x1F) << 6 | text[at + u(1)] & 0x3F
                if byte >= 0xE0:
                    code = code << 6 | text[at + u(2)] & 0x3F
                if (code <= 0xA0 or code >= 0x1680) and code <= 0x3000 and code in _WIDE_SPACES:
                    byte = 0x20
            state = _ROWS[byte] >> state & u(63)
            starts[at] = state >= _STARTED


@kernel
def _cut_ascii(text: Array, starts: Array, most: int) -> list[int]:
    """Cut the long words that are ASCII, and return where each of the others starts and stops."""
    others = [0]  # Numba takes the list's type from this first item, which is not returned.
    last = at = 0
    while at < len(text):
        # Look ahead to the last start within reach, so that most bytes are never looked at.
        reach = min(last + most, len(text))
        at = reach
        while last < at < len(text) and not starts[at]:
            at -= 1
        if at == last:
            at = reach
            while at < len(text) and not starts[at]:
                at += 1
            if text[last:at].max() < 0x80:
                while at - last > most:
                    last += most
                    if most > 1 and text[last - 1] == 13 and text[last] == 10:  # CR LF is one grapheme.
                        last -= 1
                    starts[last] = True
            else:
                others.append(last)
                others.append(at)
        last = at
    return others[1:]


def cut_long_words(text: bytes, starts: Array, most: int) -> None:
    """Cut each word of more than `most` bytes greedily: between graphemes, else characters, else bytes."""
    places = _cut_ascii(np.frombuffer(text, np.uint8), starts, most)
    for start, stop in zip(places[::2], places[1::2], strict=True):
        at = last = start
        for grapheme in _GRAPHEME.finditer(text[start:stop].decode()):
            end = at + len(grapheme[0].encode())
            if end - last > most:
                last = at
                starts[last] = True
            while end - last > most:
                character_starts = (edge for edge in range(last + most, last, -1) if text[edge] & 0xC0 != 0x80)
                last = next(character_starts, last + most)
                starts[last] = True
            at = end


@kernel
def word_lengths(starts: Array, offsets: Array, lengths: Array, word_offsets: Array) -> None:
    """Append each text's words' lengths, after a 1 for its BOS, to `lengths` from word_offsets[0] on."""
    u: Any = np.uint64  # With unsigned indices, Numba leaves out its test for negative ones.
    count = u(word_offsets[0])
    for row in range(len(offsets) - 1):
        size = u(1)
        for at in range(u(offsets[row]), u(offsets[row + 1])):
            # No branch on where words start, which the processor could not predict: a length is always written, and
            # is kept by counting it.
            is_new = u(starts[at])
            lengths[count] = size
            count += is_new
            size = (size & (is_new - u(1))) + u(1)  # This is 1 at a word's start, and otherwise size + 1.
        lengths[count] = size
        count += u(1)
        word_offsets[row + 1] = count
