"""Getting the description of a column chunk from a Parquet footer, which may be damaged.

pyarrow checks such a description only when it is used. If `RowGroupMetaData.column` finds it wrong, the whole process
aborts, whereas a reader that finds it wrong raises an error. So each chunk is first given to a reader, on a file that
has no data. If the reader gets as far as asking for data, it has accepted the description.
"""

import io
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq


class _FileWithoutData(io.RawIOBase):
    """A file that has a size and nothing to read."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0
        self.was_read = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        self.was_read = True
        return 0


class Footer:
    """The footer of a file of `size` bytes. Its methods raise pyarrow's errors, or ValueError, if it is damaged."""

    def __init__(self, metadata: pq.FileMetaData, size: int) -> None:
        self.metadata = metadata
        self.paths: list[str] = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
        """The dotted name of each column that holds values, and no further columns."""
        self._empty = _FileWithoutData(size)
        # With a buffer, the reader looks at all its chunks before it reads from the first.
        self._trial = pq.ParquetFile(self._empty, metadata=metadata, buffer_size=1, pre_buffer=False)

    def chunks(self, group: int, columns: list[int]) -> list[pq.ColumnChunkMetaData]:
        """The descriptions of some columns in a row group that has rows."""
        row_group = self.metadata.row_group(group)
        if row_group.num_columns != len(self.paths) or row_group.num_rows <= 0:
            raise ValueError(f"row group {group} does not fit its schema")
        paths = [self.paths[index] for index in columns]
        self._empty.was_read = False
        try:
            next(self._trial.iter_batches(1, [group], paths, use_threads=False), None)
        except (pa.ArrowException, OSError):
            if not self._empty.was_read:
                raise
        return [row_group.column(index) for index in columns]

    def offset(self, group: int) -> int:
        """Where a row group that has rows begins in the file."""
        if not self.paths:
            raise ValueError("it has rows and no columns")
        (first,) = self.chunks(group, [0])
        return int(first.dictionary_page_offset or first.data_page_offset)
