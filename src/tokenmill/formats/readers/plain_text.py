"""Plain text: a document for each file, for each line, or between separators."""

import re
import shlex
from collections.abc import Iterator

from tokenmill.formats.input_format import InputFormat
from tokenmill.formats.readers.lines import check_line_ends, line_groups
from tokenmill.formats.reading import Reading
from tokenmill.formats.records import DECODING_ERRORS, Row, Rows, invalid_text
from tokenmill.formats.signatures import NotText, mark_size
from tokenmill.formats.source_files import CODE, MARKUP, SETTINGS
from tokenmill.schemas.batch import BadRow
from tokenmill.schemas.errors import InputError

_CHUNK = 1 << 16
# A text about language models may show an end-of-text string on a line of its own, but not this often.
_MANY_END_MARKS = 100


def read_text_lines(reading: Reading) -> Rows:
    """A document for each line, without its line end."""
    for lines in line_groups(reading):
        if sum(map(len, lines)) <= reading.limit and (texts := _valid_texts(lines)):
            reading.lines += len(lines)
            yield texts
            continue
        for line in lines:
            reading.lines += 1
            text = line.removesuffix(b"\n").removesuffix(b"\r").decode(errors=DECODING_ERRORS)
            yield Row(invalid_text(text, reading.source, reading.lines) or text)


def _valid_texts(lines: list[bytes]) -> list[str | None] | None:
    try:
        return [line.removesuffix(b"\n").removesuffix(b"\r").decode() for line in lines]
    except UnicodeDecodeError:
        return None


def read_text(reading: Reading) -> Rows:
    """The whole file as one document, or the documents between its separators."""
    try:
        for text in _documents(reading):
            yield Row(invalid_text(text, reading.source, None) or text)
    except NotText as error:
        if reading.source.separator:
            raise
        # Here the file is the row, so it can be set aside like one.
        yield Row(BadRow(None, str(error)))


def _whole_text(data: bytes, reading: Reading) -> str | None:
    if reading.source.separator or not reading.is_utf8 or len(data) > reading.limit or 0 in data:
        return None
    try:
        text = data[mark_size(data, "utf-8") :].decode()
    except (NotText, UnicodeDecodeError):
        return None
    for mark in reading.end_marks:
        if text.count(mark) >= _MANY_END_MARKS:
            return None
    return text


def _pattern(separator: str) -> re.Pattern[str]:
    """Matches the separator with LF or CRLF, so that a file from Windows is not read as one document."""
    return re.compile(r"\r?\n".join(map(re.escape, re.split(r"\r?\n", separator))))


def _documents(reading: Reading) -> Iterator[str]:
    stream, separator = reading.text(), reading.source.separator
    pattern = _pattern(separator) if separator else None
    longest = 2 * len(separator or "") + 1
    parts: list[str] = []
    tail, size, count = "", 0, 0
    while True:
        chunk = stream.read(_CHUNK)
        tail += chunk
        ended = len(chunk) < _CHUNK
        # A separator that starts near the end of a chunk may go on in the next.
        safe, start = len(tail) if ended else max(len(tail) - longest, 0), 0
        for match in pattern.finditer(tail) if pattern else ():
            if match.start() >= safe:
                break
            yield "".join([*parts, tail[start : match.start()]])
            parts, size, start, count = [], 0, match.end(), count + 1
        parts.append(tail[start:safe])
        tail, size = tail[max(start, safe) :], size + len(parts[-1])
        if size > reading.limit:
            _check_one_document("".join(parts[:64]), reading)
            raise reading.too_large(None, count)
        if ended:
            break
    last = "".join(parts)
    if not count and "\n" in (separator or "") and "\n" not in last:
        check_line_ends(last.encode(errors="replace"), reading)
    _check_one_document(last, reading)
    if last or not pattern:
        yield last


def _check_one_document(text: str, reading: Reading) -> None:
    """Refuse a file that end-of-text strings divide into many documents, unless a setting says how to read it."""
    source = reading.source
    for mark in () if source.separator or source.format or source.as_is else reading.end_marks:
        if text.count(mark) < _MANY_END_MARKS:
            continue
        lines = re.findall(rf"^[ \t]*{re.escape(mark)}[ \t\r]*$", text, re.MULTILINE)
        if len(lines) >= _MANY_END_MARKS:
            is_regular = len(_pattern(f"\n{mark}\n").findall(text)) == len(lines)
            separator = shlex.quote(f"\\n{mark}\\n" if is_regular else mark)
            raise InputError(
                f"{reading.url} has many lines that hold just {mark}, so it seems to be many documents. "
                f"Give --separator {separator} to cut it there, or --format text to read it as one."
            )


TEXT = InputFormat(
    read=read_text,
    extensions=(".txt", ".text", *sorted(MARKUP | CODE | SETTINGS)),
    has_fields=False,
    is_free_text=True,
    whole_text=_whole_text,
)
LINES = InputFormat(read=read_text_lines, has_fields=False, has_lines=True)
