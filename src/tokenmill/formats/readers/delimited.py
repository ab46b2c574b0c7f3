"""CSV and TSV, with a header row. Every cell is text: "NA" and "007" stay as they are."""

import re
from collections.abc import Iterator
from itertools import chain

from tokenmill.formats.input_format import InputFormat
from tokenmill.formats.misreads.quotes import QuoteCheck
from tokenmill.formats.readers.csv_header import columns_named, find_start
from tokenmill.formats.readers.csv_parser import PARSER, quoting_mode
from tokenmill.formats.reading import RECORD_SLACK, Reading
from tokenmill.formats.records import Row, Rows, excerpt, invalid_text
from tokenmill.schemas.batch import BadRow
from tokenmill.schemas.errors import InputError

# The parser ends a row at any CR. So a CR that is text is replaced by this code, which no decoder gives, and put back.
_HIDDEN_CR = "\udc0d"


def read_delimited(reading: Reading) -> Rows:
    """A row for each record after the header."""
    table = _Table(reading)
    records = table.records()
    line, header = next(records, (0, []))
    if not header:
        return
    if bad := invalid_text(table.delimiter.join(header), reading.source, line):
        raise InputError(f"{reading.place(line)}: {bad.cause}.")
    places = _places(header, reading)
    quotes = QuoteCheck(reading, table.delimiter, len(header), list(places.values()))
    for line, cells in records:
        quotes.check(cells, line, table.last_line)
        if not any(cells):
            yield Row("")
        elif len(cells) > 1 and [cells[0].removeprefix("\ufeff"), *cells[1:]] == header:
            yield Row(BadRow(line, "it repeats the header", excerpt(table.delimiter.join(cells))))
        elif len(cells) == len(header):
            yield reading.selector.checked_row({name: cells[place] for name, place in places.items()}, line)
        elif len(cells) > 1 or cells[0].strip():
            cause = f"it has {len(cells)} cells and the header has {len(header)}. Check the quotes and --delimiter"
            cause += table.backslash_hint()
            if not reading.source.as_is and any("\r" in cell for cell in cells):
                cause += ". If a lone carriage return ends a row in this file, give --as-is"
            yield Row(BadRow(line, cause, excerpt(table.delimiter.join(cells))))


def _places(header: list[str], reading: Reading) -> dict[str, int]:
    """The index of each wanted column. Raises InputError if one is absent or is there twice."""
    selector = reading.selector
    names = list(selector.wanted)
    if selector.wants_all:
        names += filter(None, header)
    places = {}
    for name in names:
        found = columns_named(name, header)
        if len(found) > 1:
            raise InputError(f'{reading.url} has {len(found)} columns named "{name}". Rename all but one.')
        if not found and columns_named(f" {name}", header):
            raise InputError(
                f"{reading.url} has a space after each delimiter, which would become part of the texts and hide "
                "their quotes. Save it without those spaces."
            )
        if found:
            places[name] = found[0]
    selector.note_fields(filter(None, header))
    selector.saw(places)
    if lacking := selector.lacking():
        hint = "" if places else " If that row is not the header, delete the rows above the header, or add one."
        raise InputError(f"{reading.url} {next(iter(lacking.values()))}{hint}")
    return places


def _doubled_quotes(lines: Iterator[str], delimiter: str) -> Iterator[str]:
    r"""Rewrite the quoted cells of Spark's CSV, which hold \" and \\, in the usual form.

    The parser's own `escapechar` would also take the backslashes out of unquoted cells, where they are plain text.
    """
    # The closing quote is absent where the cell goes on in the next line.
    quoted = re.compile(rf'(?<![^{re.escape(delimiter)}])"((?:[^"\\]++|\\.?|"")*+)("?)', re.DOTALL)
    is_inside = False

    def rewritten(cell: re.Match[str]) -> str:
        nonlocal is_inside
        is_inside = not cell[2]
        return '"' + "\\".join(part.replace('\\"', '""') for part in cell[1].split("\\\\")) + cell[2]

    for line in lines:
        if is_inside:
            # The line goes on with a quoted cell, so it gets an opening quote while it is rewritten.
            yield quoted.sub(rewritten, f'"{line}')[1:]
        else:
            yield quoted.sub(rewritten, line)


class _Table:
    """Parses a file's records from its header on, within the size limit."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        encoding = reading.source.encoding
        self._character_bytes = len("aa".encode(encoding)) - len("a".encode(encoding))
        self._size = 0
        """The least text that the record being parsed stands for."""
        self._first_line = 1
        """The line on which that record begins."""
        self._hid_cr = False
        self._has_backslash_quote = False
        self.last_line = ""
        """The line that the parser took last."""

        rest = reading.text(self._measure)
        start = find_start(reading, self._each_measured_alone(rest))
        self.delimiter = start.delimiter
        self._first_line = start.skipped_lines + 1
        self._lines: Iterator[str] = chain(start.lines, rest)
        if reading.source.quoting == "backslash":
            self._lines = _doubled_quotes(self._lines, self.delimiter)
        if start.lines and not reading.source.as_is:
            self._lines = self._watched(self._lines, cr_is_text=start.lines[0].endswith("\n"))

    def _each_measured_alone(self, lines: Iterator[str]) -> Iterator[str]:
        """The lines in which the header is looked for. Each counts against the size limit by itself."""
        # `yield from` would close the file when this generator is dropped.
        for line in lines:
            self._size = 0
            self._first_line += 1
            yield line

    def _watched(self, lines: Iterator[str], cr_is_text: bool) -> Iterator[str]:
        """Note each line as the parser takes it. Where the header ends in LF or CRLF, a lone CR ends no line."""
        for line in lines:
            if cr_is_text and line[-1] == "\r":
                pieces = [line]
                while pieces[-1].endswith("\r"):
                    pieces.append(next(lines, ""))
                line = "".join(pieces)
                text = line.rstrip("\r\n")
                line = text.replace("\r", _HIDDEN_CR) + line[len(text) :]
                self._hid_cr = True
            self.last_line = line
            self._has_backslash_quote |= '\\"' in line
            yield line

    def backslash_hint(self) -> str:
        """What to add to the message about a record that does not parse, if the file so far suggests the cause."""
        if self._has_backslash_quote and self._reading.source.quoting != "backslash":
            return '. If a quote inside a cell is written \\", as Spark does, give --quoting backslash'
        return ""

    def _measure(self, data: bytes) -> None:
        """Count the least text that the record so far can stand for. A quote in a text is written twice."""
        characters = len(data) // self._character_bytes
        self._size += characters - min(data.count(b'"'), characters) // 2
        if self._size > self._reading.limit + RECORD_SLACK:
            raise self._reading.too_large(self._first_line)

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Each record that is not a blank line, with the line on which it begins."""
        quoting = quoting_mode(self._reading.source.quoting)
        parser = PARSER.reader(self._lines, delimiter=self.delimiter, quoting=quoting, strict=True)
        skipped = self._first_line - 1
        try:
            for cells in parser:
                self._reading.lines = skipped + parser.line_num
                if self._hid_cr:
                    cells = [cell.replace(_HIDDEN_CR, "\r") for cell in cells]
                    self._hid_cr = False
                if cells:
                    yield self._first_line, cells
                self._size = 0
                self._first_line = self._reading.lines + 1
        except PARSER.Error as error:
            # After a stray quote nobody can tell where the next row starts, so this is never just a bad row.
            raise InputError(
                f"{self._reading.place(self._first_line)}: the quotes do not match ({error}). The file may be cut off, "
                f"or have another --delimiter{self.backslash_hint()}. If quotes in it are plain text, give "
                "--quoting none."
            ) from None


CSV = InputFormat(read=read_delimited, extensions=(".csv",), has_types=False, is_delimited=True)
TSV = InputFormat(read=read_delimited, extensions=(".tsv",), has_types=False, is_delimited=True)
