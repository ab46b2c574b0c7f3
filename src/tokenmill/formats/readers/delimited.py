"""CSV and TSV, with a header row. Every cell is text: "NA" and "007" stay as they are."""

import csv
import importlib.util
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from tokenmill.formats.input_format import InputFormat
from tokenmill.formats.reading import RECORD_SLACK, Reading
from tokenmill.formats.records import Row, Rows, excerpt, invalid_text
from tokenmill.schemas.batch import BadRow
from tokenmill.schemas.errors import InputError

_LONGEST_HEADER = 1 << 20
_DELIMITERS = ",;\t|"
_SPARK_NAME = re.compile(r"part-\d{5}-[^/]*[-.]c\d{3}\.[^/]*$")
# Stands in for a CR that is text while the parser, which would end the row there, has it. No decoder gives this code.
_HIDDEN_CR = "\udc0d"


def _own_parser() -> Any:
    """A second instance of the module behind `csv`. Its limit on a cell's size is its own, so the caller's stays."""
    spec = importlib.util.find_spec(csv.reader.__module__)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


_PARSER = _own_parser()


def read_delimited(reading: Reading) -> Rows:
    """A row for each record after the header."""
    source, selector, table = reading.source, reading.selector, _Table(reading)
    records, delimiter = table.records(), table.delimiter
    line, header = next(records, (0, []))
    if not header:
        return
    if bad := invalid_text(delimiter.join(header), source, line):
        raise InputError(f"{reading.place(line)}: {bad.cause}.")
    places = _places(header, reading)
    quotes = _QuoteCheck(reading, len(header), list(places.values()))
    checks_quotes = delimiter == "\t" and not (source.quoting or source.as_is)
    checks_backslashes = _SPARK_NAME.search(reading.piece.file.name) and not (source.quoting or source.as_is)
    for line, cells in records:
        if checks_backslashes and '"' in table.last_line and any("\\\\" in cell for cell in cells):
            raise InputError(
                f"{reading.place(line)}: a cell holds \\\\, and Spark, whose name the file has, writes one backslash "
                "so. Give --quoting backslash; or, if the file was written with another escape, --quoting double."
            )
        if checks_quotes and '"' in table.last_line:
            quotes.check(cells, line, table.last_line)
        if not any(cells):
            yield Row("")
        elif len(cells) > 1 and [cells[0].removeprefix("\ufeff"), *cells[1:]] == header:
            yield Row(BadRow(line, "it repeats the header", excerpt(delimiter.join(cells))))
        elif len(cells) == len(header):
            yield selector.checked_row({name: cells[place] for name, place in places.items()}, line)
        elif len(cells) > 1 or cells[0].strip():
            cause = f"it has {len(cells)} cells and the header has {len(header)}. Check the quotes and --delimiter"
            cause += table.backslash_hint()
            if not source.as_is and any("\r" in cell for cell in cells):
                cause += ". If a lone carriage return ends a row in this file, give --as-is"
            yield Row(BadRow(line, cause, excerpt(delimiter.join(cells))))


def _columns_named(name: str, header: list[str]) -> list[int]:
    """The indices of the columns of this name. Case and trailing spaces are ignored unless one matches exactly."""
    exact = [place for place, cell in enumerate(header) if cell == name]
    return exact or [place for place, cell in enumerate(header) if cell.rstrip().casefold() == name.casefold()]


def _places(header: list[str], reading: Reading) -> dict[str, int]:
    selector, places = reading.selector, {}
    for name in [*selector.wanted, *filter(None, header if selector.wants_all else ())]:
        found = _columns_named(name, header)
        if len(found) > 1:
            raise InputError(f'{reading.url} has {len(found)} columns named "{name}". Rename all but one.')
        if not found and _columns_named(f" {name}", header):
            raise InputError(
                f"{reading.url} has a space after each delimiter, which would become part of the texts and hide "
                "their quotes. Save it without those spaces."
            )
        if found:
            places[name] = found[0]
    selector.note_fields(filter(None, header))
    selector.saw(places)
    if lacking := selector.lacking():
        hint = "" if places else " Its first line must name the columns, with no title above."
        raise InputError(f"{reading.url} {next(iter(lacking.values()))}{hint}")
    return places


class _QuoteCheck:
    """Many TSV writers never quote. This refuses a file that shows signs of that, where quotes change its texts."""

    def __init__(self, reading: Reading, columns: int, wanted: list[int]) -> None:
        self._reading, self._columns, self._wanted = reading, columns, wanted
        self._plain_line = self._enclosed_line = 0

    def check(self, cells: list[str], line: int, last_line: str) -> None:
        """Look at a record that begins on `line`. `last_line` is its last, as the file has it."""
        if self._reading.lines > line:
            if self._joins_rows(cells):
                raise self._doubt(
                    line, f"quotes join lines {line} to {self._reading.lines}, each of which is a whole row"
                )
            return
        written = last_line.rstrip("\r\n").split("\t")
        if not len(written) == len(cells) == self._columns:
            return
        if any('"' in cell and not cell.startswith('"') for cell in written):
            self._plain_line = line
        if any(cells[at] and written[at] == f'"{cells[at]}"' for at in self._wanted):
            self._enclosed_line = line
        if self._plain_line and self._enclosed_line:
            raise self._doubt(
                self._enclosed_line, f"quotes enclose a cell, but are plain text on line {self._plain_line}"
            )

    def _joins_rows(self, cells: list[str]) -> bool:
        """Whether each line of a record that spans lines would be a whole row by itself.

        That proves nothing if there is one column, if a doubled quote shows a writer that quotes, or if the lines are
        code that is indented by tabs.
        """
        if self._columns == 1 or any("\n" in cell and '"' in cell for cell in cells):
            return False
        if not any("\t" in cell for cell in cells):
            return False
        lines = [line for line in re.split(r"[\r\n]+", "\t".join(cells)) if line]
        fit = all(line.count("\t") == self._columns - 1 for line in lines)
        return fit and not all(line.startswith("\t") for line in lines[1:])

    def _doubt(self, line: int, cause: str) -> InputError:
        return InputError(
            f"{self._reading.place(line)}: {cause}. If quotes in this file are plain text, give --quoting none; "
            "if they enclose cells, --quoting double."
        )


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
        yield quoted.sub(rewritten, f'"{line}')[1:] if is_inside else quoted.sub(rewritten, line)


class _Table:
    """Finds a file's delimiter and parses its records, within the size limit."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._size, self._first_line = reading, 0, 1
        self._width = len("aa".encode(reading.source.encoding)) - len("a".encode(reading.source.encoding))
        lines, declared, first = reading.text(self._measure), None, ""
        for first in lines:
            # Excel takes a first line such as "sep=;" for the delimiter, and writes an empty row as delimiters alone.
            if hint := re.fullmatch(r'"?sep=([^"\r\n])"?\s*', first):
                declared = hint[1]
            elif first.strip(f"{_DELIMITERS} \r\n"):
                break
            self._size, self._first_line, first = 0, self._first_line + 1, ""
        self.delimiter = reading.source.delimiter or declared or self._delimiter_of(first)
        self.last_line, self._hid_cr, self._has_backslash_quote = "", False, False
        self._source: Iterator[str] = chain([first], lines)
        if reading.source.quoting == "backslash":
            self._source = _doubled_quotes(self._source, self.delimiter)
        if not reading.source.as_is:
            self._source = self._watched(self._source, cr_is_text=first.endswith("\n"))

    def _watched(self, lines: Iterator[str], cr_is_text: bool) -> Iterator[str]:
        """Note each line as the parser takes it. Where the header ends in LF or CRLF, a lone CR ends no line."""
        for line in lines:
            if cr_is_text and line[-1] == "\r":
                pieces = [line]
                while pieces[-1].endswith("\r"):
                    pieces.append(next(lines, ""))
                text = (line := "".join(pieces)).rstrip("\r\n")
                line, self._hid_cr = text.replace("\r", _HIDDEN_CR) + line[len(text) :], True
            self.last_line = line
            self._has_backslash_quote |= '\\"' in line
            yield line

    def backslash_hint(self) -> str:
        """For the message about a record that does not parse, if the file so far suggests the cause."""
        is_likely = self._has_backslash_quote and self._reading.source.quoting != "backslash"
        return '. If a quote inside a cell is written \\", as Spark does, give --quoting backslash' * is_likely

    def _delimiter_of(self, header: str) -> str:
        """The format's own, unless only another gives the header the wanted columns, as in much of Europe."""
        usual = "\t" if self._reading.piece.file.format == "tsv" else ","
        for delimiter in (usual, *_DELIMITERS):
            names = next(_PARSER.reader([header[:_LONGEST_HEADER]], delimiter=delimiter))
            if all(_columns_named(name, names) for name in self._reading.selector.fields):
                return delimiter
        return usual

    def _measure(self, data: bytes) -> None:
        """Count the least text that the record so far can stand for. A quote in a text is written twice."""
        characters = len(data) // self._width
        self._size += characters - min(data.count(b'"'), characters) // 2
        if self._size > self._reading.limit + RECORD_SLACK:
            raise self._reading.too_large(self._first_line)

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """Each record that is not a blank line, with the line on which it begins."""
        quoting = csv.QUOTE_NONE if self._reading.source.quoting == "none" else csv.QUOTE_MINIMAL
        parser = _PARSER.reader(self._source, delimiter=self.delimiter, quoting=quoting, strict=True)
        skipped = self._first_line - 1
        try:
            for cells in parser:
                self._reading.lines = skipped + parser.line_num
                if self._hid_cr:
                    cells, self._hid_cr = [cell.replace(_HIDDEN_CR, "\r") for cell in cells], False
                if cells:
                    yield self._first_line, cells
                self._size, self._first_line = 0, self._reading.lines + 1
        except _PARSER.Error as error:
            # After a stray quote nobody can tell where the next row starts, so this is never just a bad row.
            raise InputError(
                f"{self._reading.place(self._first_line)}: the quotes do not match ({error}). The file may be cut off, "
                f"or have another --delimiter{self.backslash_hint()}. If quotes in it are plain text, give "
                "--quoting none."
            ) from None


CSV = InputFormat(read=read_delimited, extensions=(".csv",), has_types=False)
TSV = InputFormat(read=read_delimited, extensions=(".tsv",), has_types=False)
