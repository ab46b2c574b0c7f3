"""Plain text: a document for each file, for each line, or between separators."""

import re
from collections.abc import Iterator

from tokenmill.formats.input_format import InputFormat
from tokenmill.formats.misreads.texts import check_one_document
from tokenmill.formats.readers.lines import check_line_ends, line_groups
from tokenmill.formats.reading import Reading
from tokenmill.formats.records import DECODING_ERRORS, Row, Rows, invalid_text
from tokenmill.formats.signatures import NotText, mark_size
from tokenmill.formats.source_files import CODE, MARKUP, SETTINGS
from tokenmill.schemas.batch import BadRow
from tokenmill.schemas.errors import InputError
from tokenmill.storage.outputs import is_report

_CHUNK = 1 << 16


def read_text_lines(reading: Reading) -> Rows:
    """A document for each line, without its line end."""
    if reading.is_report():
        return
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
    if reading.is_report():
        return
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
    if is_report(data):
        return None
    try:
        text = data[mark_size(data, "utf-8") :].decode()
    except (NotText, UnicodeDecodeError):
        return None
    try:
        check_one_document(text, reading.url, reading.source, reading.end_marks)
    except InputError:
        return None  # The reader raises the error again, with the right file's name.
    return text


def _pattern(separator: str) -> re.Pattern[str]:
    """Matches the separator with LF or CRLF, so that a file from Windows is not read as one document."""
    return re.compile(r"\r?\n".join(map(re.escape, re.split(r"\r?\n", separator))))


def _documents(reading: Reading) -> Iterator[str]:
    stream = reading.text()
    separator = reading.source.separator or ""
    pattern = _pattern(separator) if separator else None
    longest_match = 2 * len(separator) + 1
    # The current document is the `parts` and then the `tail`, in which a separator may still begin.
    parts: list[str] = []
    tail = ""
    size = 0
    count = 0
    while True:
        chunk = stream.read(_CHUNK)
        tail += chunk
        has_ended = len(chunk) < _CHUNK
        # A separator that starts near the end of a chunk may go on in the next.
        safe = len(tail) if has_ended else max(len(tail) - longest_match, 0)
        start = 0
        matches = pattern.finditer(tail) if pattern else ()
        for match in matches:
            if match.start() >= safe:
                break
            yield "".join([*parts, tail[start : match.start()]])
            parts.clear()
            size = 0
            start = match.end()
            count += 1
        parts.append(tail[start:safe])
        size += len(parts[-1])
        tail = tail[max(start, safe) :]
        if size > reading.limit:
            # The file may be too large only because it holds many documents, which its start would show.
            check_one_document("".join(parts[:64]), reading.url, reading.source, reading.end_marks)
            raise reading.too_large(None, count)
        if has_ended:
            break
    last = "".join(parts)
    if not count and "\n" in separator and "\n" not in last:
        check_line_ends(last.encode(errors="replace"), reading)
    check_one_document(last, reading.url, reading.source, reading.end_marks)
    if last or not pattern:
        yield last


TEXT = InputFormat(
    read=read_text,
    extensions=(".txt", ".text", *sorted(MARKUP | CODE | SETTINGS)),
    has_fields=False,
    is_free_text=True,
    whole_text=_whole_text,
)
LINES = InputFormat(read=read_text_lines, has_fields=False, has_lines=True)
