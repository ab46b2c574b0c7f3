"""Writes a Parquet file whose schema is that of its first table."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.storage.files import Draft


@contextmanager
def parquet_file(draft: Draft, row_group_size: int | None = None) -> Iterator[Callable[[pa.Table], None]]:
    """Give a function that appends a table to the file. The file is complete when the context ends."""
    writer: pq.ParquetWriter | None = None
    with ExitStack() as stack:

        def append(table: pa.Table) -> None:
            nonlocal writer
            if writer is None:
                writer = stack.enter_context(pq.ParquetWriter(draft, table.schema, compression="zstd"))
            writer.write_table(table, row_group_size)

        yield append
