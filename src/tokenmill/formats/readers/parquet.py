"""Parquet, which is cut into pieces between its row groups."""

import io
from collections.abc import Iterator
from itertools import accumulate, chain, pairwise
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.formats.input_format import InputFormat
from tokenmill.formats.planning import weight
from tokenmill.formats.readers import columnar
from tokenmill.formats.readers.arrow_fields import WantedFields
from tokenmill.formats.readers.parquet_footer import Footer
from tokenmill.formats.readers.parquet_pages import footprint
from tokenmill.formats.reading import RECORD_SLACK, Reading
from tokenmill.formats.records import Rows
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.plan import InputFile, Piece
from tokenmill.storage.input_stream import InputStream


def read_parquet(reading: Reading) -> Rows:
    """The rows of the row groups that begin in the piece."""
    with columnar.opened(reading, "Parquet", b"PAR1") as stream:
        size = stream.seek(0, io.SEEK_END)
        file = pq.ParquetFile(
            stream,
            buffer_size=columnar.BATCH_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
            arrow_extensions_enabled=True,
        )
        footer = Footer(file.metadata, size)
        fields = WantedFields(reading, file.schema_arrow)
        prefixes = tuple(f"{name}." for name in _column_names(fields))
        columns = [index for index, path in enumerate(footer.paths) if f"{path}.".startswith(prefixes)]
        for index, stretch in _row_groups(reading, footer):
            reading.position = stretch.position
            rows, row_bytes = _rows_at_once(reading, stream, footer, index, columns)
            columnar.check_repeats(reading, _batches(file, index, fields, rows), row_bytes * stretch.rows)
            for batch in _batches(file, index, fields, rows):
                yield from stretch.read(reading, batch, fields)
            if stretch.done != stretch.rows:
                raise InputError(
                    f"{reading.url} is corrupt: row group {index} has {stretch.done:,} of its {stretch.rows:,} rows."
                )


def _column_names(fields: WantedFields) -> list[str]:
    return list(dict.fromkeys(".".join(path) for path in fields.stored_paths()))


def _row_groups(reading: Reading, footer: Footer) -> Iterator[tuple[int, columnar.Stretch]]:
    """The index and the bytes of each row group that has rows and begins in the piece."""
    piece = reading.piece
    metadata = footer.metadata
    counts = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
    if not piece.start and sum(counts) != metadata.num_rows:
        raise InputError(f"{reading.url} is corrupt: its row groups do not add up to its count of rows.")
    groups = [index for index, count in enumerate(counts) if count]
    # The running maximum keeps each group in exactly one piece, and in order, whatever a writer recorded.
    starts = accumulate((min(max(footer.offset(index), 0), piece.file.size - 1) for index in groups), max)
    for index, (start, stop) in zip(groups, pairwise(chain(starts, [piece.file.size])), strict=True):
        if start >= piece.stop:
            return
        if start >= piece.start:
            yield index, columnar.Stretch(start, stop, counts[index])


def _batches(file: pq.ParquetFile, group: int, fields: WantedFields, rows: int) -> Iterator[pa.RecordBatch]:
    """The wanted fields of a row group, of which `rows` rows are unpacked at a time."""
    names = _column_names(fields)
    batches = file.iter_batches(rows, [group], names, use_threads=False)
    for batch in batches:
        # A large page allows only a few rows at once. Each column of each batch has a cost, so small batches of
        # several columns are joined. Arrow cannot always join dictionaries.
        held = [batch]
        size = batch.get_total_buffer_size()
        is_joinable = len(names) > 1 and "dictionary" not in str(batch.schema)
        while is_joinable and size < columnar.BATCH_BYTES and (more := next(batches, None)) is not None:
            held.append(more)
            size += more.get_total_buffer_size()
        yield fields.picked(pa.concat_batches(held) if len(held) > 1 else batch)


def _rows_at_once(
    reading: Reading, stream: IO[bytes], footer: Footer, group: int, columns: list[int]
) -> tuple[int, int]:
    """How many rows of a row group's columns to unpack together, and the most bytes that one row takes.

    Raises:
        InputError: A row or a page is too large.
    """
    chunks = footer.chunks(group, columns)
    unpacked = max(sum(chunk.total_uncompressed_size for chunk in chunks), 0)
    average = unpacked // footer.metadata.row_group(group).num_rows + 1
    # A token id takes up to eight bytes, and may stand for one byte of text.
    if average > (reading.limit + RECORD_SLACK) * (8 if reading.tokenizer else 1):
        raise reading.too_large(None)
    harmless = columnar.UNPACKED_BYTES // max(len(columns), 1)
    sizes = [footprint(stream, footer.metadata, group, column, harmless) for column in columns]
    stored = sum(chunk.total_compressed_size for chunk in chunks)
    columnar.check_unpacked(reading, sum(size.held for size in sizes), stored, "a page", "smaller row groups")
    largest = sum(size.row for size in sizes) + 1
    rows = min(columnar.BATCH_ROWS, columnar.BATCH_BYTES // average, columnar.UNPACKED_BYTES // 2 // largest)
    return max(rows, 1), largest


def _group_size(file: InputFile, dominant: bool) -> int:
    """A file's bytes for each row group, or all its bytes if it is better left whole."""
    try:
        metadata = pq.read_metadata(io.BufferedReader(InputStream(Piece(0, file, 0, 0))))
    except (pa.ArrowException, OSError, UnicodeDecodeError):
        return file.size  # The reader will say what is wrong.
    sizes = [metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)]
    # One huge row group would hold up the job, whereas the batches of a whole file are spread over the workers.
    if not sizes or (dominant and max(sizes) > max(64 << 20, weight(file) // 16)):
        return file.size
    return max(file.size // len(sizes), 1)


PARQUET = InputFormat(
    read=read_parquet,
    extensions=(".parquet", ".pq"),
    token_ids="optional",
    encodes="binary columns",
    compression_ratio=2,
    block_size=_group_size,
)
