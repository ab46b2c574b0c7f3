"""Common Crawl's WET files: WARC records that hold the plain text of web pages.

warcio does not serve: it passes over a record of the wrong length with a warning, and ends quietly at a cut-off one.
"""

import re

from tokenmill.formats.input_format import InputFormat
from tokenmill.formats.reading import RECORD_SLACK, Reading
from tokenmill.formats.records import DECODING_ERRORS, Rows
from tokenmill.schemas.errors import InputError

_VERSION = re.compile(rb"WARC/\d\.\d+\s*")
_LINE_ENDS = (b"\r\n", b"\n", b"")
# Records of these types describe the file or another record.
_NOT_PAGES = ("warcinfo", "metadata")


def read_wet(reading: Reading) -> Rows:
    """A row for each conversion record. Its body is the field `text`, and its headers are the other fields."""
    records = _Records(reading)
    while (headers := records.headers()) is not None:
        folded = {name.lower(): value for name, value in headers.items()}
        kind = folded.get("warc-type", "")
        if kind != "conversion" and kind not in _NOT_PAGES:
            raise InputError(
                f'{reading.place(records.line)}: a record has the type "{kind[:40]}", and only "conversion" records '
                "hold extracted text. Give the crawl's WET files, not its WARC files."
            )
        body = records.body(folded.get("content-length", ""))
        if kind == "conversion":
            # Header names have no case.
            named = {name: folded[name.lower()] for name in reading.selector.wanted if name.lower() in folded}
            text = body.decode(reading.source.encoding, DECODING_ERRORS)
            yield reading.selector.checked_row(headers | named | {"text": text}, records.line)


class _Records:
    """Parses the records' frames. After a wrong length nobody can tell where the next one starts, so that is fatal."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._stream = reading.unmarked()
        self.line = 1
        """The line on which the current record begins."""

    def _next_line(self) -> bytes:
        self._reading.lines += 1
        return self._stream.readline(RECORD_SLACK)

    def _broken(self, cause: str) -> InputError:
        return InputError(f"{self._reading.place(self.line)}: the WET file is broken or cut off ({cause}).")

    def headers(self) -> dict[str, str] | None:
        """The next record's headers, or None at the end of the file."""
        while (line := self._next_line()).isspace():
            pass
        if not line:
            return None
        self.line = self._reading.lines
        if not _VERSION.fullmatch(line):
            raise self._broken("a record must begin with a line such as WARC/1.0")
        found: dict[str, str] = {}
        name = ""
        size = 0
        while (line := self._next_line()).strip():
            size += len(line)
            if size > RECORD_SLACK:
                raise self._broken(f"a record's headers take more than {RECORD_SLACK:,} bytes")
            text = line.decode(errors="replace")
            if text[0] in " \t" and name:
                # An indented line continues the header before it.
                found[name] = f"{found[name]} {text.strip()}".lstrip()
            elif ":" in text:
                name, _, value = text.partition(":")
                found[name] = value.strip()
            else:
                raise self._broken("a header has no colon")
        if not line:
            raise self._broken("it ends among a record's headers")
        return found

    def body(self, length: str) -> bytes:
        """The body of the record whose headers were read last."""
        if not re.fullmatch(r"[0-9]{1,18}", length):
            raise self._broken("a record has no valid Content-Length")
        if int(length) > self._reading.limit + RECORD_SLACK:
            raise self._reading.too_large(self.line)
        data = self._stream.read(int(length))
        self._reading.lines += data.count(b"\n")
        if len(data) < int(length) or self._next_line() not in _LINE_ENDS or self._next_line() not in _LINE_ENDS:
            raise self._broken("a record is not as long as its Content-Length says; were its line ends converted?")
        return data


WET = InputFormat(read=read_wet, extensions=(".wet",), has_types=False)
