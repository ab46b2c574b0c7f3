"""Reads what a copy gains on its way through a web page, a JSON string or a listing: tags, escapes and line numbers.

Each reader takes the place of a byte in a text. It returns the code point that the notation there stands for, which is
a space if it stands for none, and the place after it. A change here is a change of the rule.
"""

from html.entities import name2codepoint

import numpy as np

from tokenmill.schemas.keys import Array
from tokenmill.tokenization.accounting.kernel import kernel

SPACE, TAB, NEWLINE = ord(" "), ord("\t"), ord("\n")
BACKSLASH, AMPERSAND, LESS_THAN = ord("\\"), ord("&"), ord("<")

# Other tags stay, since in XML and in code the names and attributes are the content.
_TAGS = "a b i u p em strong span code pre sub sup mark font br div li ul ol td th tr h1 h2 h3 h4 blockquote"
_LONGEST_TAG = 400
_LONGEST_NAME = 10
_LONGEST_NUMBER = 7


def _packed(name: str) -> int:
    """A name as the number that `_read_name` gives for it."""
    value = 0
    for character in name:
        value = (value * 128 + ord(character)) % 2**56
    return value


_TAG_NAMES = np.array(sorted(map(_packed, [*_TAGS.split(), *_TAGS.upper().split()])))
_ENTITIES = sorted((_packed(name), code) for name, code in (name2codepoint | {"apos": ord("'")}).items())
_ENTITY_NAMES = np.array([name for name, _ in _ENTITIES])
_ENTITY_CODES = np.array([code for _, code in _ENTITIES])


@kernel
def _digit(byte: int) -> int:
    """The value of an ASCII digit or letter in base 36, and 36 for any other byte."""
    if ord("0") <= byte <= ord("9"):
        return byte - ord("0")
    if ord("a") <= byte | 0x20 <= ord("z"):
        return (byte | 0x20) - ord("a") + 10
    return 36


@kernel
def _read_number(text: Array, at: int, stop: int, base: int) -> tuple[int, int]:
    value = 0
    while at < stop and _digit(text[at]) < base:
        value = value * base + _digit(text[at])
        at += 1
    return value, at


@kernel
def _read_name(text: Array, at: int, stop: int) -> tuple[int, int]:
    value = 0
    stop = min(stop, at + _LONGEST_NAME)
    while at < stop and _digit(text[at]) < 36:
        value = (value * 128 + text[at]) & (2**56 - 1)
        at += 1
    return value, at


@kernel
def _place_in(names: Array, name: int) -> int:
    """The index of a name among sorted ones, or their number if it is not there."""
    place = int(np.searchsorted(names, name))
    return place if place < len(names) and names[place] == name else len(names)


@kernel
def read_escape(text: Array, at: int, stop: int) -> tuple[int, int]:
    r"""Read \u00e9, \n, \r or \t, or the name of a LaTeX command with an argument, such as \text{."""
    if at + 1 == stop:
        return BACKSLASH, at + 1
    letter = text[at + 1]
    if letter == ord("u"):
        code, end = _read_number(text, at + 2, min(stop, at + 6), 16)
        if end == at + 6:
            return code, end
    _, end = _read_name(text, at + 1, stop)
    if end < stop and text[end] == ord("{"):
        return SPACE, end
    if letter in (ord("n"), ord("r"), ord("t")):
        return SPACE, at + 2
    return BACKSLASH, at + 1


@kernel
def read_entity(text: Array, at: int, stop: int) -> tuple[int, int]:
    """Read &eacute;, &#233; or &#xE9;."""
    if at + 2 < stop and text[at + 1] == ord("#"):
        is_hex = text[at + 2] | 0x20 == ord("x")
        start = at + 3 if is_hex else at + 2
        code, end = _read_number(text, start, min(stop, start + _LONGEST_NUMBER), 16 if is_hex else 10)
        if start < end < stop and text[end] == ord(";"):
            return code, end + 1
        return AMPERSAND, at + 1
    name, end = _read_name(text, at + 1, stop)
    if end < stop and text[end] == ord(";"):
        place = _place_in(_ENTITY_NAMES, name)
        if place < len(_ENTITY_NAMES):
            return _ENTITY_CODES[place], end + 1
    return AMPERSAND, at + 1


@kernel
def read_tag(text: Array, at: int, stop: int) -> tuple[int, int]:
    """Read one of the HTML tags that mark up running text. A tag with a space in it must have an attribute or a /."""
    start = at + 2 if at + 1 < stop and text[at + 1] == ord("/") else at + 1
    name, end = _read_name(text, start, stop)
    if not start < end < stop or _place_in(_TAG_NAMES, name) == len(_TAG_NAMES):
        return LESS_THAN, at + 1
    if text[end] == ord(">"):
        return SPACE, end + 1
    if text[end] in (SPACE, ord("/")):
        has_attribute = False
        for place in range(end, min(stop, at + _LONGEST_TAG)):
            byte = text[place]
            if byte == ord(">") and (has_attribute or text[place - 1] == ord("/")):
                return SPACE, place + 1
            if byte in (ord(">"), LESS_THAN, NEWLINE):
                break
            has_attribute |= byte == ord("=")
    return LESS_THAN, at + 1


@kernel
def skip_line_number(text: Array, at: int, stop: int, previous: int) -> tuple[int, int]:
    """Skip the number at the start of a line if it is 1, or one more than that of an earlier line, the `previous`.

    Returns the number for the next call, and the place from which to read on.
    """
    number, end = _read_number(text, at, min(stop, at + _LONGEST_NUMBER), 10)
    if end < stop and _digit(text[end]) < 36:
        return previous, at
    is_fraction = end + 1 < stop and (text[end] == ord(".") or text[end] == ord(",")) and _digit(text[end + 1]) < 10
    if is_fraction:
        return previous, at
    return number, end if number == 1 or number == previous + 1 else at
