"""Turns Arrow record batches into rows, in bounded memory. The Parquet and Arrow readers share it."""

import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, repeat
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.formats.reading import RECORD_SLACK, Reading
from tokenmill.formats.records import Row, Rows
from tokenmill.schemas.batch import BadRow
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.keys import Array

BATCH_BYTES = 1 << 20
BATCH_ROWS = 4096
# A page or a record batch is unpacked whole. It may always take this much, whatever the limit on one document.
UNPACKED_BYTES = 256_000_000
# Real text compresses by less than this ratio. A page that does may be this many times larger than the limit above.
_USUAL_RATIO, _USUAL_ALLOWANCE = 16, 4
# Only a few values that are repeated without end make texts this much larger than their file.
_BOMB_RATIO = 10_000
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
TEXT_TYPES = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}


@contextmanager
def opened(reading: Reading, kind: str, *magics: bytes) -> Iterator[IO[bytes]]:
    """Open the file, which begins with one of `magics`, as a seekable stream. pyarrow's errors become InputError."""
    try:
        if not reading.piece.file.compression:
            reading.raw.keep_downloads()
        is_bare = not reading.piece.file.compression or (reading.raw.read(6) or b"").startswith(magics)
        reading.raw.seek(0)
        # pandas' manual names a file that is compressed inside "df.parquet.gzip".
        if is_bare:
            yield reading.binary(decompress=False)
            return
        stream = reading.binary()
        if not stream.peek().startswith(magics):
            raise InputError(f"{reading.url} is not {kind}, once decompressed. Check --format.")
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy
    except (pa.ArrowException, OSError, ValueError, OverflowError, struct.error) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(f"{reading.url} is corrupt, cut off or not {kind}: {cause}.") from None
    except MemoryError:
        raise InputError(f"{reading.url} is corrupt, or has a page or record batch too large for memory.") from None


def find_fields(reading: Reading, schema: pa.Schema) -> dict[str, list[str]]:
    """The path of each wanted field that the file has."""
    selector, paths = reading.selector, {}
    selector.note_fields(
        inner.name for field in schema for inner in (field.flatten() if pa.types.is_struct(field.type) else [field])
    )
    for name in dict.fromkeys([*(schema.names if selector.wants_all else ()), *selector.wanted]):
        path, kind = [name] if name in schema.names else name.split("."), pa.struct(schema)
        for key in path:
            indices = kind.get_all_field_indices(key) if pa.types.is_struct(kind) else []
            if len(indices) > 1:
                raise InputError(f'{reading.url} has {len(indices)} columns named "{key}". Rename all but one.')
            if not indices:
                break
            kind = kind.field(indices[0]).type
        else:
            paths[name], selector.types[name] = path, kind
            is_scalar = _is_written_by_arrow(kind) and not reading.source.template
            takes_lists = reading.source.as_is or reading.source.conversation_fields
            if name in selector.fields and (is_scalar or (_is_nested(kind) and not takes_lists)):
                raise InputError(f'{reading.url}: "{name}" holds {kind}, not text. Check --text-field or --chat-field.')
    # A field counts as present even if it is null in every row.
    selector.saw(paths)
    selector.flattened = {name for name, path in paths.items() if len(path) > 1}
    return paths


def _is_nested(kind: pa.DataType) -> bool:
    """Whether values have parts, other than token ids. Unpacking those, only to refuse each row, has no bound."""
    if isinstance(kind, _LIST_TYPES):
        return not (pa.types.is_primitive(kind.value_type) or pa.types.is_null(kind.value_type))
    return bool(pa.types.is_struct(kind) or pa.types.is_map(kind))


def _is_written_by_arrow(kind: pa.DataType) -> bool:
    """Whether Arrow turns such values into strings. Python's spelling would depend on whether pandas is installed."""
    return bool(pa.types.is_temporal(kind) or pa.types.is_decimal(kind))


def picked(batch: pa.RecordBatch, paths: dict[str, list[str]]) -> pa.RecordBatch:
    """A flat batch of the wanted fields alone, so that nothing else is ever turned into Python objects."""
    flat = batch.select([])
    for name, (top, *inner) in paths.items():
        column = pc.struct_field(batch[top], inner) if inner else batch[top]
        flat = flat.append_column(name, column.cast(pa.string()) if _is_written_by_arrow(column.type) else column)
    return flat


def _rows(reading: Reading, batch: pa.RecordBatch) -> Rows:
    is_text = reading.selector.is_plain and batch.num_columns and batch.column(0).type in TEXT_TYPES
    try:
        if is_text and batch.nbytes <= reading.limit:
            yield batch.column(0).to_pylist()
            return
        if reading.selector.takes_blocks and batch.nbytes <= reading.limit:
            absent = dict.fromkeys(reading.selector.wanted, [None] * batch.num_rows)
            if block := reading.selector.block(absent | batch.to_pydict()):
                yield block
                return
        records = batch.to_pylist() if batch.num_columns else repeat({}, batch.num_rows)
    except UnicodeDecodeError:
        if batch.num_rows == 1:
            yield Row(BadRow(None, "it is not valid UTF-8"))
        else:
            for half in (batch[: batch.num_rows // 2], batch[batch.num_rows // 2 :]):
                yield from _rows(reading, half)
        return
    for record in records:
        yield reading.selector.row(record, None)


def _row_sizes(column: pa.Array) -> Array:
    """Each value's bytes of text, or its count of token ids. Many rows may share the bytes of one value."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        sizes = pa.array(_row_sizes(column.dictionary)).take(column.indices)
    elif pa.types.is_run_end_encoded(kind):
        return np.full(len(column), _row_sizes(column.values).max(initial=0))
    elif isinstance(column, pa.ExtensionArray):
        return _row_sizes(column.storage)
    elif kind in (pa.string_view(), pa.binary_view()) and len(column):
        # Each view is four numbers, of which the first is the length.
        views = np.frombuffer(column.buffers()[1], np.int32, 4 * len(column), 16 * column.offset)
        sizes = pc.if_else(column.is_valid(), views[::4], 0)
    elif kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        sizes = pc.binary_length(column)
    elif isinstance(kind, _LIST_TYPES) and not _is_nested(kind):
        sizes = pc.list_value_length(column)
    else:
        return np.full(len(column), column.nbytes // max(len(column), 1))
    return np.asarray(sizes.fill_null(0) if sizes.null_count else sizes, np.int64)


def _measured(batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, Array]]:
    """A batch in slices of not too many rows, each with its rows' sizes."""
    for first in range(0, batch.num_rows, 16 * BATCH_ROWS):
        rows = batch.slice(first, 16 * BATCH_ROWS)
        yield rows, sum(map(_row_sizes, rows.columns), np.ones(rows.num_rows, np.int64))


def _slices(reading: Reading, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """A batch in slices that are small as Python objects too. A row over the size limit never becomes one."""
    # UTF-32 in a binary column takes up to four bytes for one of text.
    largest = (reading.limit + RECORD_SLACK) * (1 if reading.source.is_utf8 else 4)
    for rows, sizes in _measured(batch):
        start, ends = 0, sizes.cumsum()
        while start < rows.num_rows:
            if sizes[start] > largest:
                raise reading.too_large(None)
            stop = min(int(ends.searchsorted(ends[start] + BATCH_BYTES)), start + BATCH_ROWS)
            yield rows[start:stop]
            start = stop


def check_repeats(reading: Reading, batches: Iterable[pa.RecordBatch], at_most: int) -> None:
    """Refuse rows that would fill the disk with repeats. They are looked at only if `at_most` bytes is too much."""
    allowed = max(_USUAL_ALLOWANCE * max(reading.limit, UNPACKED_BYTES), _BOMB_RATIO * reading.piece.file.size)
    if at_most <= allowed or reading.source.limit_docs or reading.source.as_is:
        return
    totals = accumulate(int(sizes.sum()) for batch in batches for _, sizes in _measured(batch))
    if any(total > allowed for total in totals):
        raise InputError(
            f"{reading.url} has {reading.piece.file.size:,} bytes, and repeats its values until they are larger than "
            f"the limit of {allowed:,} bytes. If that is meant, give --as-is or raise --max-document-bytes."
        )


def check_unpacked(reading: Reading, unpacked: int, stored: int, what: str, cure: str) -> None:
    """Refuse a page or a record batch that would take too much memory."""
    least = max(reading.limit, UNPACKED_BYTES) + 2 * RECORD_SLACK
    allowed = min(max(least, _USUAL_RATIO * min(stored, reading.piece.file.size)), _USUAL_ALLOWANCE * least)
    if unpacked > allowed:
        raise InputError(
            f"{reading.url}: {what} unpacks to {unpacked:,} bytes at once, which is larger than the limit of "
            f"{allowed:,}. Write the file with {cure}, or raise --max-document-bytes to {unpacked:,}."
        )


@dataclass
class Stretch:
    """The bytes of a row group or a record batch, which are read long before the last of its rows is."""

    start: int
    stop: int
    rows: int
    done: int = 0

    def position(self) -> int:
        return self.start + (self.stop - self.start) * self.done // max(self.rows, 1)

    def read(self, reading: Reading, batch: pa.RecordBatch) -> Rows:
        """Give the rows of a batch that comes next in this stretch."""
        for rows in _slices(reading, batch):
            self.done += rows.num_rows
            yield from _rows(reading, rows)
