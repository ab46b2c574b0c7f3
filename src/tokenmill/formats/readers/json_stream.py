"""Parsing JSON that is too long to hold in memory."""

import json
import re
from collections.abc import Iterator

from tokenmill.formats.reading import RECORD_SLACK, Reading
from tokenmill.schemas.errors import InputError

_BLANK = re.compile(r"[ \t\r\n]*")
_INDENTED = re.compile(r"\{[ \t]*[\r\n]")
_CHUNK = 1 << 20


def least_size(data: bytes) -> int:
    """The fewest bytes of text that this JSON can stand for, once its escapes are decoded."""
    return max(len(data) - data.count(b"\\") + data.count(b"\\\\") - 4 * data.count(b"\\u"), len(data) // 6)


class JsonStream:
    """Parses a long JSON file from its start, one value at a time, with Python's parser.

    ijson does not serve: it refuses NaN, gives no line for an error, fails the whole file for one invalid byte, and
    its C parser turns a lone surrogate into "?".
    """

    def __init__(self, reading: Reading) -> None:
        reading.raw.seek(0)
        reading.lines = 0
        self._reading, self._stream = reading, reading.text()
        self._buffer, self._at = "", 0
        self.passed = 0
        """How many characters of values have been parsed."""
        self._parse = json.JSONDecoder().raw_decode

    def is_indented(self) -> bool:
        if len(self._buffer) - self._at < 16:
            self._extend(16)
        return bool(_INDENTED.match(self._buffer, self._at))

    def _extend(self, size: int = 0) -> bool:
        data = self._stream.read(max(_CHUNK, size))
        self._buffer, self._at = self._buffer[self._at :] + data, 0
        return bool(data)

    def _advance(self, to: int) -> None:
        self._reading.lines += self._buffer.count("\n", self._at, to)
        self._at, self.passed = to, self.passed + to - self._at

    def broken(self, cause: str, at: int = 0) -> InputError:
        line = self._reading.lines + 1 + self._buffer.count("\n", self._at, at)
        return InputError(f"{self._reading.place(line)}: the JSON is broken or cut off ({cause}).")

    def peek(self) -> str:
        while True:
            if blank := _BLANK.match(self._buffer, self._at):
                self._advance(blank.end())
            if self._at < len(self._buffer) or not self._extend():
                return self._buffer[self._at : self._at + 1]

    def expect(self, marks: str) -> str:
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
        self.expect(opening)
        mark = self.expect(closing) if self.peek() == closing else ","
        while mark == ",":
            yield
            mark = self.expect(f",{closing}")

    def value(self) -> tuple[object, int]:
        """The next value and the line on which it begins. It reads on until the value is whole."""
        self.peek()
        line = self._reading.lines + 1
        while True:
            size = len(self._buffer) - self._at
            try:
                value, end = self._parse(self._buffer, self._at)
            except (ValueError, RecursionError) as error:
                cause, at = getattr(error, "msg", str(error)), getattr(error, "pos", 0) - self._at
                unfinished = cause.startswith("Unterminated string") or size - at < 16
                if unfinished and (room := self._reading.limit + RECORD_SLACK - self._least_size()) < 0:
                    raise self._reading.too_large(line) from None
                # Doubling keeps the repeated parsing of one long value linear.
                if not (unfinished and self._extend(min(size, room))):
                    raise self.broken(cause, self._at + at) from None
            else:
                length = end - self._at
                # A bare number may go on in the next chunk.
                if isinstance(value, dict) or size - length > 16 or not self._extend():
                    self._advance(self._at + length)
                    return value, line
