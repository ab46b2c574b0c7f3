"""Finding the header of a CSV or TSV file, which may stand below a title, notes and empty rows."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tokenmill.formats.readers.csv_parser import PARSER, quoting_mode
from tokenmill.formats.reading import Reading
from tokenmill.formats.signatures import FENCE_CAUSE
from tokenmill.schemas.errors import InputError

DELIMITERS = ",;\t|"
# The header is looked for in this much of a file, after the empty rows at its start.
_MOST_LINES = 50
_MOST_CHARACTERS = 1 << 16
_LONGEST_HEADER = 1 << 20
# Excel takes a first line such as "sep=;" for the delimiter.
_DECLARED_DELIMITER = re.compile(r'"?sep=([^"\r\n])"?\s*')


class Start(NamedTuple):
    """Where a file's table starts."""

    delimiter: str
    skipped_lines: int
    """How many lines stand above the header."""
    lines: list[str]
    """The lines that have been read from the header on."""


class _Record(NamedTuple):
    delimiter: str
    line: int
    """Its first line's index among the lines that were searched."""
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def columns_named(name: str, header: list[str]) -> list[int]:
    """The indices of the columns of this name. Case and trailing spaces are ignored unless one matches exactly."""
    exact = [place for place, cell in enumerate(header) if cell == name]
    return exact or [place for place, cell in enumerate(header) if cell.rstrip().casefold() == name.casefold()]


def find_start(reading: Reading, lines: Iterator[str]) -> Start:
    """Read a file's first lines, until its header and its delimiter are known.

    The header is the first row if that has the wanted columns, or else the only one of the first rows that has them.
    Without such a row this gives the first one, so that the reader reports the columns that it lacks.

    Raises:
        InputError: Several rows may be the header.
    """
    declared = None
    skipped = 0
    for first in lines:
        if hint := _DECLARED_DELIMITER.fullmatch(first):
            declared = hint[1]
        # A spreadsheet writes an empty row as delimiters alone.
        elif first.strip(f"{DELIMITERS}{reading.source.delimiter or ''} \r\n"):
            break
        skipped += 1
    else:
        return Start(",", skipped, [])

    # The fence would pass for a title, and its closing line for a text.
    if first.startswith("```"):
        raise InputError(f"{reading.place(skipped + 1)}: {FENCE_CAUSE}.")

    # The format's own delimiter comes first. Much of Europe saves CSV with semicolons.
    usual = "\t" if reading.piece.file.format == "tsv" else ","
    given = reading.source.delimiter or declared
    search = _Search(reading, [given] if given else list(dict.fromkeys(usual + DELIMITERS)))
    head = [first]
    header = next(search.candidates(head), None)
    # A row with a single word may be a title that happens to be the name of a column.
    if header is None or header.filled == 1:
        head += _next_lines(lines)
        header = search.header(head, skipped)
    if header is None:
        return Start(given or usual, skipped, head)
    return Start(header.delimiter, skipped + header.line, head[header.line :])


def _next_lines(lines: Iterator[str]) -> Iterator[str]:
    size = 0
    for line in islice(lines, _MOST_LINES):
        yield line
        size += len(line)
        if size > _MOST_CHARACTERS:
            return


class _Search:
    """Looks for the wanted columns in a file's first lines, with each delimiter that the file may have."""

    def __init__(self, reading: Reading, delimiters: list[str]) -> None:
        self._reading = reading
        self._delimiters = delimiters
        self._wanted = [name for name in reading.selector.fields if name not in reading.shared]

    def _records(self, lines: list[str], delimiter: str) -> Iterator[_Record]:
        starts = [line[:_LONGEST_HEADER] for line in lines]
        parser = PARSER.reader(starts, delimiter=delimiter, quoting=quoting_mode(self._reading.source.quoting))
        index = 0
        for cells in parser:
            yield _Record(delimiter, index, cells)
            index = parser.line_num

    def _places(self, record: _Record) -> list[list[int]]:
        return [columns_named(name, record.cells) for name in self._wanted]

    def candidates(self, lines: list[str]) -> Iterator[_Record]:
        """The rows that have the wanted columns, by the first delimiter with which any row has them."""
        for delimiter in self._delimiters:
            found = [record for record in self._records(lines, delimiter) if all(self._places(record))]
            if found:
                yield from found
                return

    def header(self, lines: list[str], skipped: int) -> _Record | None:
        """The row that is the header, if the lines leave no doubt. `skipped` lines of the file stand above them."""
        candidates = list(self.candidates(lines))
        if not candidates:
            return None
        first = candidates[0]
        if first.line == 0:
            # A cell of the table may hold its column's name, but then it stands in that column.
            rivals = [each for each in candidates if self._places(each) != self._places(first) and each.filled > 1]
        elif self._is_row_of_data(first, lines):
            return None
        else:
            # The reader reports a row that repeats the header.
            rivals = [each for each in candidates if self._places(each) != self._places(first)]
        if rivals:
            raise InputError(
                f"{self._reading.url}: lines {skipped + first.line + 1} and {skipped + rivals[0].line + 1} both name "
                f'the column "{self._wanted[0]}", so either may be the header. Delete the rows above the header.'
            )
        return first

    def _is_row_of_data(self, candidate: _Record, lines: list[str]) -> bool:
        """Whether the rows directly above look like a table, in which the candidate only holds the wanted words."""
        # A row of one cell does not tell the delimiter.
        for delimiter in self._delimiters if len(candidate.cells) == 1 else [candidate.delimiter]:
            for above in reversed(list(self._records(lines[: candidate.line], delimiter))):
                if not above.filled:
                    break
                if len(above.cells) >= len(candidate.cells) and _may_be_header(above.cells):
                    return True
        return False


def _may_be_header(cells: list[str]) -> bool:
    """Whether a row names every column. pandas leaves the first, its index, without a name."""
    if len(cells) < 2 or cells[0].startswith("#") or cells[0].rstrip().endswith(":"):
        return False
    # A space after the delimiter shows a sentence with a comma in it.
    return all(cell and not cell.startswith(" ") for cell in cells[1:])
