"""Reading a unit into batches of rows."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat

import msgspec
import pyarrow as pa

from tokenmill.formats.input_format import FORMATS
from tokenmill.formats.peers import lacks_only_nulls
from tokenmill.formats.reading import Reading
from tokenmill.formats.records import Block, Row, Rows
from tokenmill.formats.signatures import LFS_POINTER, NotText
from tokenmill.schemas.batch import BadRow, RawBatch
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.plan import InputFile, Origin, Piece, PieceTally, Unit
from tokenmill.schemas.source import Source
from tokenmill.storage import files
from tokenmill.storage.input_stream import read_small
from tokenmill.tokenization.pinning import PinnedTokenizer

# A batch becomes a part, so these bound a worker's memory and the work that a crash loses.
# The characters are those of texts, ids and further columns, and of bad rows' causes and excerpts.
BATCH_CHARACTERS = 20_000_000
BATCH_ROWS = 200_000
# Files of at most this size are read whole, this many at a time.
_SMALL_BYTES, _SMALL_FILES = 1 << 17, 128


def bad_row_error(place: str, cause: str, allowed: int) -> InputError:
    """The error for a bad row at `place`, when only `allowed` may be set aside."""
    cure = f"That makes more than {allowed:,} bad rows: raise" if allowed else "To set such rows aside, give"
    return InputError(f"{place}: {cause}. {cure} --max-bad-rows.")


def check_fields(tallies: list[PieceTally]) -> None:
    """Fail if a file, of which these are all the pieces, has rows and none with a wanted field, null or not."""
    parsed = [tally for tally in tallies if tally.parsed]
    if not all(tally.only_nulls for tally in parsed):
        for field, message in parsed[0].lacking.items():
            if all(field in tally.lacking for tally in parsed):
                raise InputError(f"{parsed[0].url} {message}")


def place_of(batch: RawBatch, index: int, source: Source) -> str:
    """The file and row, from 0, of a batch's row. It reads the file up to the row's piece, so it is for errors."""
    if not batch.pieces:
        return f"the text that starts {batch.texts[index][:60]!r}"
    piece, row = [batch.pieces[at] for first, at, _ in batch.files if first <= index][-1], batch.rows[index]
    if piece.start:
        before = Reading(Piece(piece.number, piece.file, 0, piece.start), source, 1 << 40, None)
        row += sum(len(found) if isinstance(found, list) else 1 for found in _rows(before))
    return f"{piece.file.url}, row {row}"


@dataclass(frozen=True)
class UnitReader:
    """Reads the units of one source.

    Args:
        source: How to get texts out of the files.
        max_document_bytes: The size above which a document ends the run.
        max_bad_rows: How many bad rows one unit may have.
        tokenizer: Decodes the source's token ids, if it holds ids.
        end_marks: End-of-text strings. A text file that many of them divide is refused.
        columns: Further fields to put in `RawBatch.columns`; "meta.score" names a nested one. Their values are what
            MessagePack gives back. A date or a decimal in a column of its own becomes a string.
        optional: More such fields, which a file need not have.
        peers: Some of the source's files, from `peers_of`. They tell what its records are like.
    """

    source: Source
    max_document_bytes: int
    max_bad_rows: int
    tokenizer: PinnedTokenizer | None = None
    end_marks: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    peers: tuple[InputFile, ...] = ()

    def batches(self, unit: Unit) -> Iterator[RawBatch]:
        """Read a unit.

        Yields:
            At least one batch, and the same ones every time. The last carries the tallies.

        Raises:
            InputError: A file is damaged, has changed, lacks a wanted field, or has too many bad rows.
        """
        columns = tuple(dict.fromkeys((*self.columns, *self.optional)))
        optional = tuple(name for name in self.optional if name not in self.columns)
        batcher = _Batcher(unit, self.source.limit_docs, self.max_bad_rows, columns)

        def opened(piece: Piece) -> Reading:
            limit, marks = self.max_document_bytes, self.end_marks
            return Reading(piece, self.source, limit, self.tokenizer, marks, columns, optional, self.peers)

        is_all_wanted = not (columns or self.source.limit_docs) and unit.only_rows is None
        whole_texts = _whole_texts(unit.pieces, opened(unit.pieces[0])) if is_all_wanted else repeat(None)
        for index, piece in enumerate(unit.pieces):
            if self.columns and not FORMATS[piece.file.format].has_fields:
                raise InputError(
                    f"{piece.file.url} is read as {piece.file.format}, which has no fields, and a filter or "
                    f'the group field needs the field "{columns[0]}". Leave out that setting, or give --format.'
                )
            if whole := next(whole_texts):
                yield from batcher.add_whole(piece, index, *whole)
                continue
            reading = opened(piece)
            try:
                yield from batcher.read(reading, index)
            except InputError:
                # A file that is being rewritten looks broken. If it has changed, report that instead.
                reading.raw.check_unchanged()
                _check_not_pointer(piece.file)
                raise
            reading.raw.check_unchanged()
            if not batcher.rows_left:
                break
        yield batcher.finished(unit.size, last=True)


def _whole_texts(pieces: list[Piece], reading: Reading) -> Iterator[tuple[str, str] | None]:
    """For each piece, its one text and its digest, or None if it needs its format's reader.

    Setting a reader up takes several times as long as a small file does. From a bucket, these are read side by side.
    """
    short_cuts = {name: FORMATS[name].whole_text for name in {piece.file.format for piece in pieces}}

    def read(piece: Piece) -> tuple[str, str] | None:
        file = piece.file
        if not (whole_text := short_cuts[file.format]) or file.compression or not 0 < file.size <= _SMALL_BYTES:
            return None
        data, digest = read_small(file)
        return (text, digest) if (text := whole_text(data, reading)) else None

    for start in range(0, len(pieces), _SMALL_FILES):
        some = pieces[start : start + _SMALL_FILES]
        yield from files.map_requests(some[0].file.url, read, some) if any(short_cuts.values()) else map(read, some)


class _Batcher:
    """Fills batches with the rows of one unit."""

    def __init__(self, unit: Unit, limit_docs: int | None, max_bad_rows: int, columns: tuple[str, ...]) -> None:
        self.rows_left = (None if unit.pieces[0].file.split else limit_docs) or sys.maxsize
        self._unit, self._max_bad_rows, self._columns = unit, max_bad_rows, columns
        self._wanted = None if unit.only_rows is None else set(unit.only_rows)
        self._tallies: list[PieceTally] = []
        self._batch = self._empty(0)
        self._size = self._bad_rows = self._bytes_done = self._bytes_reported = 0

    def _empty(self, sequence: int) -> RawBatch:
        unit, file = self._unit, self._unit.pieces[0].file
        numbers = [piece.number for piece in unit.pieces]
        origin = Origin(
            unit=unit.number, name=unit.name, sequence=sequence, source=file.source, split=file.split, files=numbers
        )
        return RawBatch(origin=origin, columns={name: [] for name in self._columns})

    def finished(self, position: int, *, last: bool = False) -> RawBatch:
        """Hand over the batch and start the next. `position` is how many of the unit's bytes have been read."""
        batch, position = self._batch, max(position, self._bytes_reported)
        batch.pieces = {index: self._unit.pieces[index] for _, index, _ in batch.files}
        batch.origin = msgspec.structs.replace(
            batch.origin, input_bytes=position - self._bytes_reported, tallies=self._tallies if last else None
        )
        self._batch, self._size, self._bytes_reported = self._empty(batch.origin.sequence + 1), 0, position
        return batch

    def read(self, reading: Reading, index: int) -> Iterator[RawBatch]:
        """Add a piece's rows, and give the batches that they fill."""
        piece, rows, bad_before = reading.piece, 0, self._bad_rows
        self._batch.files.append((len(self._batch.texts), index, piece.file.name))
        for found in _rows(reading):
            if isinstance(found, list) and self._add_all(found, rows):
                rows += len(found)
                continue
            for row in _one_by_one(found):
                if self._wanted is None or rows in self._wanted:
                    if self._size >= BATCH_CHARACTERS or len(self._batch.texts) >= BATCH_ROWS:
                        self._note_types(reading, index)
                        yield self.finished(self._bytes_done + min(reading.position(), piece.stop) - piece.start)
                        self._batch.files.append((0, index, piece.file.name))
                    self._add(row, rows, reading)
                rows += 1
                if not self.rows_left:
                    break
            if not self.rows_left:
                break
        self._note_types(reading, index)
        self._bytes_done += piece.stop - piece.start
        if self._wanted is None:
            digest = reading.raw.digest() if self.rows_left else None
            lacking = reading.selector.lacking() if FORMATS[piece.file.format].has_fields else {}
            parsed = rows > self._bad_rows - bad_before
            absent = reading.selector.lacking(optional=True)
            only_nulls = bool(parsed and lacking) and lacks_only_nulls(reading, lacking)
            self._tallies.append(
                PieceTally(piece.number, reading.url, rows, reading.lines, digest, parsed, lacking, absent, only_nulls)
            )
            check_fields(self._tallies[-1:] if piece.is_whole else [])

    def add_whole(self, piece: Piece, index: int, text: str, digest: str) -> list[RawBatch]:
        """As `read`, for a file that is this one text."""
        self._batch.files.append((len(self._batch.texts), index, piece.file.name))
        self._bytes_done += piece.stop
        full = []
        if self._size >= BATCH_CHARACTERS or len(self._batch.texts) >= BATCH_ROWS:
            full.append(self.finished(self._bytes_done))
            self._batch.files.append((0, index, piece.file.name))
        self._batch.texts.append(text)
        self._batch.ids.append(None)
        self._batch.rows.append(0)
        self._size += len(text)
        self._tallies.append(PieceTally(piece.number, piece.file.url, 1, 0, digest, True, {}))
        return full

    def _note_types(self, reading: Reading, index: int) -> None:
        if types := {name: kind for name, kind in reading.selector.types.items() if name in self._columns}:
            self._batch.schemas[index] = pa.schema(types).serialize().to_pybytes()

    def _add_all(self, texts: list[str | None], first_row: int) -> bool:
        """Add the texts in one go and return True, unless a limit is reached among them or only some are wanted."""
        batch, count, size = self._batch, len(texts), self._size + sum(map(len, filter(None, texts)))
        if isinstance(texts, Block):
            size += len(texts.columns) + sum(map(len, filter(None, texts.ids)))
        room = min(self.rows_left - 1, BATCH_ROWS - len(batch.texts))
        if self._wanted is not None or count > room or size >= BATCH_CHARACTERS:
            return False
        batch.texts += texts
        batch.ids += texts.ids if isinstance(texts, Block) else repeat(None, count)
        # A format without fields has none of the optional ones.
        more = msgspec.msgpack.decode(texts.columns) if isinstance(texts, Block) else repeat([None] * count)
        for column, values in zip(batch.columns.values(), more, strict=False):
            column += values
        batch.rows += range(first_row, first_row + count)
        self._size, self.rows_left = size, self.rows_left - count
        return True

    def _add(self, row: Row, index: int, reading: Reading) -> None:
        batch, text = self._batch, row.text
        if isinstance(text, BadRow):
            self._bad_rows += 1
            if self._bad_rows > self._max_bad_rows:
                raise bad_row_error(reading.place(text.line, index), text.cause, self._max_bad_rows)
            self._size += len(text.cause) + len(text.excerpt)
            batch.bad[len(batch.texts)], text = text, None
        elif text:
            self._size += len(text)
            if 4 * len(text) > reading.limit and (len(text) if text.isascii() else len(text.encode())) > reading.limit:
                raise reading.too_large(reading.lines if FORMATS[reading.piece.file.format].has_lines else None, index)
        self._size += len(row.id or "") + len(row.columns)
        batch.texts.append(text)
        batch.ids.append(row.id)
        batch.rows.append(index)
        if self._columns:
            values = msgspec.msgpack.decode(row.columns) if row.columns else repeat(None)
            for column, value in zip(batch.columns.values(), values, strict=False):
                column.append(value)
        self.rows_left -= 1


def _one_by_one(found: Row | list[str | None]) -> Iterator[Row]:
    return found.rows() if isinstance(found, Block) else map(Row, found) if isinstance(found, list) else iter((found,))


def _check_not_pointer(file: InputFile) -> None:
    """A clone that was made without Git LFS has a few lines of text in place of each file, whatever its format."""
    if file.size < 1024 and LFS_POINTER.match(files.read(file.url)):
        raise InputError(f"{file.url} is a Git LFS pointer, and not the file itself. Run `git lfs pull`.") from None


def _rows(reading: Reading) -> Rows:
    try:
        yield from FORMATS[reading.piece.file.format].read(reading)
    except NotText as error:
        raise InputError(f"{reading.url}: {error}.") from None
    except UnicodeError as error:
        raise InputError(f"{reading.url} is not {reading.source.encoding}: {error}. Check --encoding.") from None
