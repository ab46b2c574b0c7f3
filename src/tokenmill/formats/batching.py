"""Reading a unit into batches of rows."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import repeat

import msgspec
import pyarrow as pa

from tokenmill.formats.input_format import FORMATS
from tokenmill.formats.peers import lacks_only_nulls
from tokenmill.formats.reading import Reading
from tokenmill.formats.records import Block, Row, Rows
from tokenmill.formats.signatures import LFS_POINTER, NotText
from tokenmill.schemas.batch import WHOLE_RECORD, BadRow, RawBatch
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.fields import MAX_DEPTH, depth_of
from tokenmill.schemas.layout import PartitionValue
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
_SMALL_BYTES = 1 << 17
_SMALL_FILES = 128


def bad_row_error(place: str, cause: str, allowed: int) -> InputError:
    """The error for a bad row at `place`, when only `allowed` may be set aside."""
    cure = f"That makes more than {allowed:,} bad rows: raise" if allowed else "To set such rows aside, give"
    return InputError(f"{place}: {cause}. {cure} --max-bad-rows.")


def check_fields(tallies: list[PieceTally]) -> None:
    """Fail if a file has rows, but a wanted field is absent from all of them. A null counts as present.

    `tallies` must cover all pieces of the file.
    """
    parsed = [tally for tally in tallies if tally.parsed]
    if not all(tally.only_nulls for tally in parsed):
        for field, message in parsed[0].lacking.items():
            if all(field in tally.lacking for tally in parsed):
                raise InputError(f"{parsed[0].url} {message}")


def place_of(batch: RawBatch, index: int, source: Source) -> str:
    """The file and row, from 0, of a batch's row. It reads the file up to the row's piece, so it is for errors."""
    if not batch.pieces:
        return f"the text that starts {batch.texts[index][:60]!r}"
    pieces_so_far = [at for first, at, _ in batch.files if first <= index]
    piece = batch.pieces[pieces_so_far[-1]]
    row = batch.rows[index]
    if piece.start:
        before = Reading(Piece(piece.number, piece.file, 0, piece.start), source, limit=1 << 40, tokenizer=None)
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
        batcher = _Batcher(unit, self.source.limit_docs, self.max_bad_rows, self._all_columns)
        wants_only_texts = not (self._all_columns or self.source.limit_docs) and unit.only_rows is None
        whole_texts = _whole_texts(unit.pieces, self.opened(unit.pieces[0])) if wants_only_texts else repeat(None)
        for index, piece in enumerate(unit.pieces):
            if whole := next(whole_texts):
                yield from batcher.add_whole(piece, index, *whole)
                continue
            reading = self.opened(piece)
            self._check_has_columns(reading)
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

    @property
    def _all_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.columns, *self.optional)))

    def opened(self, piece: Piece) -> Reading:
        """A piece, ready for its format's reader."""
        return Reading(
            piece,
            self.source,
            self.max_document_bytes,
            self.tokenizer,
            end_marks=self.end_marks,
            columns=self._all_columns,
            optional=tuple(name for name in self.optional if name not in self.columns),
            peers=self.peers,
            shared=_shared_fields(piece.file),
        )

    def _check_has_columns(self, reading: Reading) -> None:
        """Check the wanted columns of a file whose format has no fields. Its folders' names are their only source."""
        file = reading.piece.file
        lacking = [name for name in self.columns if name not in reading.shared]
        if lacking and not FORMATS[file.format].has_fields:
            raise InputError(
                f"{file.url} is read as {file.format}, which has no fields, and a filter or "
                f'the group field needs the field "{lacking[0]}". Leave out that setting, or give --format.'
            )


def _shared_fields(file: InputFile) -> dict[str, PartitionValue]:
    """The fields of a file's partition. In a format whose values are all strings, these are strings too."""
    fields = dict(file.layout.partition) if file.layout else {}
    if FORMATS[file.format].has_types:
        return fields
    return {name: _spelling(value) for name, value in fields.items()}


def _spelling(value: PartitionValue) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return msgspec.json.encode(value).decode()


def _whole_texts(pieces: list[Piece], reading: Reading) -> Iterator[tuple[str, str] | None]:
    """For each piece, its one text and its digest, or None if it needs its format's reader.

    This shortcut exists because setting up a reader takes several times as long as reading a small file. Files in a
    bucket are read in parallel.
    """
    short_cuts = {name: FORMATS[name].whole_text for name in {piece.file.format for piece in pieces}}

    def read(piece: Piece) -> tuple[str, str] | None:
        file = piece.file
        whole_text = short_cuts[file.format]
        if not whole_text or file.compression or not 0 < file.size <= _SMALL_BYTES:
            return None
        data, digest = read_small(file)
        text = whole_text(data, reading)
        return (text, digest) if text else None

    if not any(short_cuts.values()):
        yield from repeat(None, len(pieces))
        return
    for start in range(0, len(pieces), _SMALL_FILES):
        some = pieces[start : start + _SMALL_FILES]
        yield from files.map_requests(some[0].file.url, read, some)


class _Batcher:
    """Fills batches with the rows of one unit."""

    def __init__(self, unit: Unit, limit_docs: int | None, max_bad_rows: int, columns: tuple[str, ...]) -> None:
        self._unit = unit
        self._max_bad_rows = max_bad_rows
        self._columns = columns
        self._wanted = None if unit.only_rows is None else set(unit.only_rows)
        is_held_out = bool(unit.pieces[0].file.split)
        self.rows_left = limit_docs if limit_docs and not is_held_out else sys.maxsize
        self._tallies: list[PieceTally] = []
        self._batch = self._empty(0)
        self._size = 0
        """The characters in the batch so far."""
        self._bad_rows = 0
        self._bytes_done = 0
        """The size of the pieces that have been read to their ends."""
        self._bytes_reported = 0
        """How many of the unit's bytes the finished batches stand for."""

    def _empty(self, sequence: int) -> RawBatch:
        unit = self._unit
        file = self._unit.pieces[0].file
        numbers = [piece.number for piece in unit.pieces]
        origin = Origin(
            unit=unit.number, name=unit.name, sequence=sequence, source=file.source, split=file.split, files=numbers
        )
        return RawBatch(origin=origin, columns={name: [] for name in self._columns})

    def _is_full(self) -> bool:
        return self._size >= BATCH_CHARACTERS or len(self._batch.texts) >= BATCH_ROWS

    def _begin_piece(self, index: int) -> None:
        """Note that the batch's next row is of the unit's piece with this index."""
        self._batch.files.append((len(self._batch.texts), index, self._unit.pieces[index].file.name))

    def finished(self, position: int, *, last: bool = False) -> RawBatch:
        """Hand over the batch and start the next. `position` is how many of the unit's bytes have been read."""
        batch = self._batch
        position = max(position, self._bytes_reported)
        batch.pieces = {index: self._unit.pieces[index] for _, index, _ in batch.files}
        batch.origin = msgspec.structs.replace(
            batch.origin, input_bytes=position - self._bytes_reported, tallies=self._tallies if last else None
        )
        self._batch = self._empty(batch.origin.sequence + 1)
        self._size = 0
        self._bytes_reported = position
        return batch

    def read(self, reading: Reading, index: int) -> Iterator[RawBatch]:
        """Add a piece's rows, and give the batches that they fill."""
        piece = reading.piece
        bad_before = self._bad_rows
        rows = 0
        self._begin_piece(index)
        for found in _rows(reading):
            if isinstance(found, list) and self._add_all(found, rows, reading):
                rows += len(found)
                continue
            for row in _one_by_one(found):
                if self._wanted is None or rows in self._wanted:
                    if self._is_full():
                        self._note_types(reading, index)
                        yield self.finished(self._bytes_done + min(reading.position(), piece.stop) - piece.start)
                        self._begin_piece(index)
                    self._add(row, rows, reading)
                rows += 1
                if not self.rows_left:
                    break
            if not self.rows_left:
                break
        self._note_types(reading, index)
        self._bytes_done += piece.stop - piece.start
        if self._wanted is None:
            self._tally(reading, rows, parsed=rows > self._bad_rows - bad_before)

    def _tally(self, reading: Reading, rows: int, *, parsed: bool) -> None:
        """Record what a piece had. Raises InputError if it is a whole file that lacks a wanted field."""
        piece = reading.piece
        lacking = reading.selector.lacking() if FORMATS[piece.file.format].has_fields else {}
        tally = PieceTally(
            number=piece.number,
            url=reading.url,
            rows=rows,
            lines=reading.lines,
            digest=reading.raw.digest() if self.rows_left else None,
            parsed=parsed,
            lacking=lacking,
            absent=reading.selector.lacking(optional=True),
            only_nulls=bool(parsed and lacking) and lacks_only_nulls(reading, lacking),
        )
        self._tallies.append(tally)
        if piece.is_whole:
            check_fields([tally])

    def add_whole(self, piece: Piece, index: int, text: str, digest: str) -> list[RawBatch]:
        """Add a file that is this one text. Gives the batch before it, if that was full."""
        self._begin_piece(index)
        self._bytes_done += piece.stop
        full = []
        if self._is_full():
            full.append(self.finished(self._bytes_done))
            self._begin_piece(index)
        self._batch.texts.append(text)
        self._batch.ids.append(None)
        self._batch.rows.append(0)
        self._size += len(text)
        self._tallies.append(
            PieceTally(piece.number, piece.file.url, rows=1, lines=0, digest=digest, parsed=True, lacking={})
        )
        return full

    def _note_types(self, reading: Reading, index: int) -> None:
        types = {name: kind for name, kind in reading.selector.types.items() if name in self._columns}
        for name, kind in types.items():
            if depth_of(kind) > MAX_DEPTH:
                raise InputError(
                    f'{reading.url}: the field "{name}" is nested more deeply than the limit of {MAX_DEPTH} levels. '
                    f"Name a part of it, as in {name}.KEY."
                )
        if types:
            self._batch.schemas[index] = pa.schema(types).serialize().to_pybytes()

    def _columns_without_record(self, reading: Reading) -> list[object]:
        """The columns' values for a row that is no record. A text file has only the fields of its folders."""
        if FORMATS[reading.piece.file.format].has_fields or not reading.shared:
            return [None] * len(self._columns)
        return [dict(reading.shared) if name == WHOLE_RECORD else reading.shared.get(name) for name in self._columns]

    def _add_all(self, texts: list[str | None], first_row: int, reading: Reading) -> bool:
        """Add the texts in one go and return True, unless a limit is reached among them or only some are wanted."""
        batch = self._batch
        count = len(texts)
        size = self._size + sum(map(len, filter(None, texts)))
        if isinstance(texts, Block):
            size += len(texts.columns) + sum(map(len, filter(None, texts.ids)))
        room = min(self.rows_left - 1, BATCH_ROWS - len(batch.texts))
        if self._wanted is not None or count > room or size >= BATCH_CHARACTERS:
            return False
        batch.texts += texts
        if isinstance(texts, Block):
            batch.ids += texts.ids
            columns = msgspec.msgpack.decode(texts.columns)
        else:
            batch.ids += repeat(None, count)
            columns = [[value] * count for value in self._columns_without_record(reading)]
        for column, values in zip(batch.columns.values(), columns, strict=True):
            column += values
        batch.rows += range(first_row, first_row + count)
        self._size = size
        self.rows_left -= count
        return True

    def _add(self, row: Row, index: int, reading: Reading) -> None:
        batch = self._batch
        text = row.text
        if isinstance(text, BadRow):
            self._bad_rows += 1
            if self._bad_rows > self._max_bad_rows:
                raise bad_row_error(reading.place(text.line, index), text.cause, self._max_bad_rows)
            self._size += len(text.cause) + len(text.excerpt)
            batch.bad[len(batch.texts)] = text
            text = None
        elif text:
            self._size += len(text)
            if _is_larger(text, reading.limit):
                line = reading.lines if FORMATS[reading.piece.file.format].has_lines else None
                raise reading.too_large(line, index)
        self._size += len(row.id or "") + len(row.columns)
        batch.texts.append(text)
        batch.ids.append(row.id)
        batch.rows.append(index)
        if self._columns:
            values = msgspec.msgpack.decode(row.columns) if row.columns else self._columns_without_record(reading)
            for column, value in zip(batch.columns.values(), values, strict=True):
                column.append(value)
        self.rows_left -= 1


def _is_larger(text: str, limit: int) -> bool:
    """Whether a text takes more than `limit` bytes in UTF-8. It is encoded only if its length leaves that open."""
    if 4 * len(text) <= limit:
        return False
    return (len(text) if text.isascii() else len(text.encode())) > limit


def _one_by_one(found: Row | list[str | None]) -> Iterable[Row]:
    if isinstance(found, Block):
        return found.rows()
    if isinstance(found, list):
        return map(Row, found)
    return (found,)


def _check_not_pointer(file: InputFile) -> None:
    """Refuse a Git LFS pointer: the few lines of text that replace each file in a clone made without LFS."""
    if file.size < 1024 and LFS_POINTER.match(files.read(file.url)):
        raise InputError(f"{file.url} is a Git LFS pointer, and not the file itself. Run `git lfs pull`.") from None


def _rows(reading: Reading) -> Rows:
    try:
        yield from FORMATS[reading.piece.file.format].read(reading)
    except NotText as error:
        raise InputError(f"{reading.url}: {error}.") from None
    except UnicodeError as error:
        raise InputError(f"{reading.url} is not {reading.source.encoding}: {error}. Check --encoding.") from None
