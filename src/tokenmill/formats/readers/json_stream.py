"""Parsing JSON that is too long to hold in memory."""

import json
import re
from collections.abc import Iterator

from tokenmill.formats.reading import RECORD_SLACK, Reading
from tokenmill.formats.signatures import FENCE_CAUSE
from tokenmill.schemas.errors import InputError

_BLANK = re.compile(r"[ \t\r\n]*")
_INDENTED = re.compile(r"\{[ \t]*[\r\n]")
_CHUNK = 1 << 20
# A value that fails or ends this near the end of the buffer may only have been cut by it.
_MARGIN = 16
TRAILING_COMMA = "JSON allows no comma before a closing bracket. Delete it"


def least_size(data: bytes) -> int:
    """The fewest bytes of text that this JSON can stand for, once its escapes are decoded."""
    escapes = data.count(b"\\") - data.count(b"\\\\")
    hex_digits = 4 * data.count(b"\\u")
    # The longest escape, as in \u0041, takes six bytes for one.
    return max(len(data) - escapes - hex_digits, len(data) // 6)


def hand_written_cause(text: str) -> str | None:
    """Why some JSON does not parse, if it begins with something that people add and JSON does not allow."""
    text = text.lstrip()
    if text.startswith("```"):
        return FENCE_CAUSE
    if text.startswith(("//", "/*", "#")):
        return "it is a comment, which JSON does not allow. Delete it"
    return None


def is_trailing_comma(text: str, at: int) -> bool:
    """Whether a parser that failed at this index has met a comma before a closing bracket.

    Python's parser points at the comma since version 3.13, and at the bracket before that.
    """
    before = text[max(at - 1000, 0) : at].rstrip()
    after = text[at : at + 1000]
    if after.startswith(","):
        return after[1:].lstrip().startswith(("]", "}"))
    return before.endswith(",") and after.startswith(("]", "}"))


class JsonStream:
    """Parses a long JSON file from its start, one value at a time, with Python's parser.

    ijson does not serve: it refuses NaN, gives no line for an error, fails the whole file for one invalid byte, and
    its C parser turns a lone surrogate into "?".
    """

    def __init__(self, reading: Reading) -> None:
        reading.raw.seek(0)
        reading.lines = 0
        self._reading = reading
        self._stream = reading.text()
        self._buffer = ""
        self._at = 0
        """The index in the buffer of the first character that has not been parsed."""
        self.passed = 0
        """How many characters of values have been parsed."""
        self._parse = json.JSONDecoder().raw_decode

    def is_indented(self) -> bool:
        """Whether an object comes next that goes on in the next line, as none does in JSON Lines."""
        if len(self._buffer) - self._at < _MARGIN:
            self._extend(_MARGIN)
        return bool(_INDENTED.match(self._buffer, self._at))

    def _extend(self, size: int = 0) -> bool:
        """Read at least this many more characters. False at the end of the file."""
        data = self._stream.read(max(_CHUNK, size))
        self._buffer = self._buffer[self._at :] + data
        self._at = 0
        return bool(data)

    def _advance(self, to: int) -> None:
        self._reading.lines += self._buffer.count("\n", self._at, to)
        self.passed += to - self._at
        self._at = to

    def broken(self, cause: str, at: int = 0) -> InputError:
        """The error for JSON that does not parse, at this index of the buffer or else at the next character."""
        at = max(at, self._at)
        line = self._reading.lines + 1 + self._buffer.count("\n", self._at, at)
        if is_trailing_comma(self._buffer, at):
            cause = TRAILING_COMMA
        cause = hand_written_cause(self._buffer[at : at + _MARGIN]) or cause
        return InputError(f"{self._reading.place(line)}: the JSON is broken or cut off ({cause}).")

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end of the file."""
        while True:
            if blank := _BLANK.match(self._buffer, self._at):
                self._advance(blank.end())
            if self._at < len(self._buffer) or not self._extend():
                return self._buffer[self._at : self._at + 1]

    def expect(self, marks: str) -> str:
        """Take the next character, which must be one of these."""
        mark = self.peek()
        if not mark or mark not in marks:
            raise self.broken(f"expected {' or '.join(marks)}")
        self._at += 1
        return mark

    def _least_size(self) -> int:
        starts = range(self._at, len(self._buffer), _CHUNK)
        return sum(least_size(self._buffer[at : at + _CHUNK].encode(errors="replace")) for at in starts)

    def items(self) -> Iterator[tuple[object, int]]:
        """The values of the array that comes next, each with its line."""
        for _ in self._members("[", "]"):
            yield self.value()

    def names(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller takes each one's value before it asks for the next."""
        for _ in self._members("{", "}"):
            if self.peek() != '"':
                raise self.broken("expected a name in double quotes")
            key, _line = self.value()
            self.expect(":")
            yield str(key)

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        """Stop before each member of the array or object that comes next, for the caller to take it."""
        self.expect(opening)
        mark = self.expect(closing) if self.peek() == closing else ","
        while mark == ",":
            yield
            mark = self.expect(f",{closing}")
            if mark == "," and self.peek() == closing:
                raise self.broken(TRAILING_COMMA)

    def value(self) -> tuple[object, int]:
        """The next value and the line on which it begins. It reads on until the value is whole."""
        self.peek()
        line = self._reading.lines + 1
        while True:
            size = len(self._buffer) - self._at
            try:
                value, end = self._parse(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", str(error))
                offset = getattr(error, "pos", 0) - self._at
                if not (cause.startswith("Unterminated string") or size - offset < _MARGIN):
                    raise self.broken(cause, self._at + offset) from None
                room = self._reading.limit + RECORD_SLACK - self._least_size()
                if room < 0:
                    raise self._reading.too_large(line) from None
                # Doubling the buffer keeps the repeated parsing of one long value linear.
                if not self._extend(min(size, room)):
                    raise self.broken(cause, self._at + offset) from None
            else:
                length = end - self._at
                # A bare number may go on in the next chunk.
                if isinstance(value, dict) or size - length > _MARGIN or not self._extend():
                    self._advance(self._at + length)
                    return value, line
