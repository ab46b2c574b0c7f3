"""Parquet, which is cut into pieces between its row groups."""

import io
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.formats.input_format import InputFormat
from tokenmill.formats.planning import weight
from tokenmill.formats.readers import columnar
from tokenmill.formats.readers.parquet_pages import footprint
from tokenmill.formats.reading import RECORD_SLACK, Reading
from tokenmill.formats.records import Rows
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.plan import InputFile, Piece
from tokenmill.storage.input_stream import InputStream


def read_parquet(reading: Reading) -> Rows:
    """The rows of the row groups that begin in the piece."""
    piece = reading.piece
    with columnar.opened(reading, "Parquet", b"PAR1") as stream:
        file = pq.ParquetFile(
            stream, buffer_size=columnar.BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        paths = columnar.find_fields(reading, file.schema_arrow)
        leaves = tuple(f"{name}." for name in paths)
        start, groups = 0, list(map(file.metadata.row_group, range(file.num_row_groups)))
        if not piece.start and sum(group.num_rows for group in groups) != file.metadata.num_rows:
            raise InputError(f"{reading.url} is corrupt: its row groups do not add up to its count of rows.")
        for index, group in enumerate(groups):
            if not group.num_rows:
                continue
            first = group.column(0)
            # The running maximum keeps each group in exactly one piece, and in order, whatever a writer recorded.
            start = min(max(start, first.dictionary_page_offset or first.data_page_offset), piece.file.size - 1)
            if start >= piece.stop:
                break
            if start < piece.start:
                continue
            chunks = [group.column(number) for number in range(group.num_columns)]
            wanted = [n for n, chunk in enumerate(chunks) if f"{chunk.path_in_schema}.".startswith(leaves)]
            stretch = columnar.Stretch(
                start, start + sum(chunk.total_compressed_size for chunk in chunks), group.num_rows
            )
            reading.position = stretch.position
            rows, row_bytes = _rows_at_once(reading, stream, file.metadata, index, wanted)
            columnar.check_repeats(reading, _batches(file, index, paths, rows), row_bytes * group.num_rows)
            for batch in _batches(file, index, paths, rows):
                yield from stretch.read(reading, batch)
            if stretch.done != group.num_rows:
                raise InputError(
                    f"{reading.url} is corrupt: row group {index} has {stretch.done:,} of its {group.num_rows:,} rows."
                )


def _batches(file: pq.ParquetFile, group: int, paths: dict[str, list[str]], rows: int) -> Iterator[pa.RecordBatch]:
    batches = file.iter_batches(rows, [group], list(paths), use_threads=False)
    for batch in batches:
        # A large page allows only a few rows at once, and each column of each batch has a cost. Arrow cannot always
        # join dictionaries.
        held, size = [batch], batch.get_total_buffer_size()
        is_joinable = len(paths) > 1 and "dictionary" not in str(batch.schema)
        while is_joinable and size < columnar.BATCH_BYTES and (more := next(batches, None)) is not None:
            held.append(more)
            size += more.get_total_buffer_size()
        yield columnar.picked(pa.concat_batches(held) if len(held) > 1 else batch, paths)


def _rows_at_once(
    reading: Reading, stream: IO[bytes], metadata: pq.FileMetaData, index: int, columns: list[int]
) -> tuple[int, int]:
    """How many rows of a row group's columns to unpack together, and the most that one takes. Refuses a huge page."""
    group = metadata.row_group(index)
    chunks = list(map(group.column, columns))
    average = max(sum(chunk.total_uncompressed_size for chunk in chunks), 0) // abs(group.num_rows) + 1
    if average > (reading.limit + RECORD_SLACK) * (8 if reading.tokenizer else 1):
        raise reading.too_large(None)
    sizes = [footprint(stream, metadata, index, column, columnar.UNPACKED_BYTES // len(columns)) for column in columns]
    stored = sum(chunk.total_compressed_size for chunk in chunks)
    columnar.check_unpacked(reading, sum(size.held for size in sizes), stored, "a page", "smaller row groups")
    largest = sum(size.row for size in sizes) + 1
    rows = min(columnar.BATCH_ROWS, columnar.BATCH_BYTES // average, columnar.UNPACKED_BYTES // 2 // largest)
    return rows or 1, largest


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
    read=read_parquet, extensions=(".parquet", ".pq"), token_ids="optional", compression_ratio=2, block_size=_group_size
)
