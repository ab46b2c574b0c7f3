"""JSON Lines, and a JSON array of records."""

import codecs
import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypedDict

import msgspec

from tokenmill.formats.input_format import InputFormat
from tokenmill.formats.readers.lines import line_groups
from tokenmill.formats.reading import RECORD_SLACK, Reading
from tokenmill.formats.records import DECODING_ERRORS, Row, Rows, excerpt, invalid_text
from tokenmill.schemas.batch import BadRow
from tokenmill.schemas.errors import InputError

_BLANK = re.compile(r"[ \t\r\n]*")
_INDENTED = re.compile(r"\{[ \t]*[\r\n]")
_CHUNK = 1 << 20
_whole_record = msgspec.json.Decoder(dict[str, Any]).decode
_REFUSALS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def _least_size(data: bytes) -> int:
    """The fewest bytes of text that this JSON can stand for, once its escapes are decoded."""
    return max(len(data) - data.count(b"\\") + data.count(b"\\\\") - 4 * data.count(b"\\u"), len(data) // 6)


@lru_cache
def _record_decoder(*names: str) -> Callable[[bytes], Any]:
    """A parser that skips every top-level field but those that are, or hold, one of these."""
    kept = [*names, *(name.partition(".")[0] for name in names)]
    wanted = TypedDict("wanted", dict.fromkeys(kept, Any), total=False)  # type: ignore[misc]
    return msgspec.json.Decoder(wanted).decode


@lru_cache
def _text_decoder(field: str) -> Callable[[bytes], Any]:
    record = msgspec.defstruct("record", [("text", str | None, None)], rename={"text": field}, gc=False)
    return msgspec.json.Decoder(record).decode


def read_json_lines(reading: Reading) -> Rows:
    """A row for each line that is not blank."""
    selector = reading.selector
    for lines in line_groups(reading, _least_size):
        if selector.is_plain and (texts := _plain_texts(lines, reading)):
            selector.saw(selector.fields)
            reading.lines += len(lines)
            yield texts
            continue
        decode = _whole_record if selector.wants_all else _record_decoder(*selector.wanted)
        for line in lines:
            reading.lines += 1
            try:
                record = decode(line)
            except _REFUSALS:
                # Files that were joined with `cat` keep their byte-order marks.
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield _unusual(line, reading)
                continue
            row = selector.row(record, reading.lines)
            if selector.wants_fields:
                with suppress(ValueError, RecursionError):
                    selector.note_fields(json.loads(line.decode(errors="replace")))
            yield row


def _plain_texts(lines: list[bytes], reading: Reading) -> list[str | None] | None:
    """The lines' texts, unless any of the lines needs a closer look."""
    decode = _text_decoder(reading.source.text_field)
    try:
        texts = [decode(line).text for line in lines]
    except _REFUSALS:
        return None
    return texts if any(texts) and sum(map(len, lines)) <= reading.limit else None


def _unusual(line: bytes, reading: Reading) -> Row:
    """Parse all of a line with Python's own parser, which also takes the NaN that Python's own writer writes."""
    text = line.decode("utf-8-sig", DECODING_ERRORS)
    try:
        return _checked_row(json.loads(text), reading, reading.lines)
    except (ValueError, RecursionError) as error:
        cause = f"it is not valid JSON ({getattr(error, 'msg', error)}, column {getattr(error, 'pos', 0) + 1})"
        if "\0" in text[:8]:
            cause += ". If the file is UTF-16, give --encoding utf-16-le or utf-16-be"
        elif reading.piece.file.format == "jsonl" and (text.lstrip().startswith("[") or text.strip() == "{"):
            cause += ". JSON Lines has one record on each line; for an array or indented records, give --format json"
        return Row(invalid_text(text, reading.source, reading.lines) or BadRow(reading.lines, cause, excerpt(line)))


def _checked_row(record: object, reading: Reading, line: int) -> Row:
    if not isinstance(record, dict):
        is_array = isinstance(record, list) and reading.piece.file.format == "jsonl"
        cure = ". For an array of records, give --format json" if is_array else ""
        return Row(BadRow(line, f"it is not a JSON object{cure}", excerpt(json.dumps(record))))
    return reading.selector.checked_row(record, line)


def read_json(reading: Reading) -> Rows:
    """Read an array of records, indented records as jq writes them, or JSON Lines: all are named .json."""
    values = _Values(reading)
    if values.peek() == "[":
        yield from _array(values)
    elif values.is_indented():
        while values.peek():
            yield values.row()
    else:
        reading.raw.seek(0)
        reading.lines = 0
        yield from read_json_lines(reading)


def _array(values: "_Values") -> Rows:
    values.expect("[")
    mark = values.expect("]") if values.peek() == "]" else ","
    while mark == ",":
        yield values.row()
        mark = values.expect(",]")
    if values.peek():
        raise values.broken("there is more after the array")


class _Values:
    """Parses a long JSON text one value at a time, with Python's parser.

    ijson does not serve: it refuses NaN, gives no line for an error, fails the whole file for one invalid byte, and
    its C parser turns a lone surrogate into "?".
    """

    def __init__(self, reading: Reading) -> None:
        self._reading, self._stream = reading, reading.text()
        self._buffer, self._at = "", 0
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
        self._at = to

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
        return sum(_least_size(self._buffer[at : at + _CHUNK].encode(errors="replace")) for at in starts)

    def row(self) -> Row:
        """Parse the next value, reading on until it is whole."""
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
                    return _checked_row(value, self._reading, line)


JSON_LINES = InputFormat(
    read=read_json_lines, extensions=(".jsonl", ".jsonlines", ".jl", ".ndjson"), has_lines=True, token_ids="optional"
)
JSON = InputFormat(read=read_json, extensions=(".json",), token_ids="optional")
