"""Getting the description of a column chunk from a Parquet footer, which may be damaged.

pyarrow checks such a description only when it is used. If `RowGroupMetaData.column` finds it wrong, the whole process
aborts, whereas a reader that finds it wrong raises an error. So each chunk is first given to a reader, on a file that
stops it before it reads any data.
"""

import io
from contextlib import suppress
from typing import Any

import pyarrow.parquet as pq


class _ReachedTheData(Exception):
    """The reader has accepted the description of its chunks."""


class _FileWithoutData(io.RawIOBase):
    """A file that has a size and nothing to read."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        raise _ReachedTheData


class Footer:
    """The footer of a file of `size` bytes. Its methods raise pyarrow's errors, or ValueError, if it is damaged."""

    def __init__(self, metadata: pq.FileMetaData, size: int) -> None:
        self.metadata = metadata
        self.paths: list[str] = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
        """The dotted name of each column that holds values, and no further columns."""
        # With a buffer, the reader looks at all its chunks before it reads from the first.
        self._trial = pq.ParquetFile(_FileWithoutData(size), metadata=metadata, buffer_size=1, pre_buffer=False)

    def chunks(self, group: int, columns: list[int]) -> list[pq.ColumnChunkMetaData]:
        """The descriptions of some columns in a row group that has rows."""
        row_group = self.metadata.row_group(group)
        if row_group.num_columns != len(self.paths) or row_group.num_rows <= 0:
            raise ValueError(f"row group {group} does not fit its schema")
        paths = [self.paths[index] for index in columns]
        with suppress(_ReachedTheData):
            next(self._trial.iter_batches(1, [group], paths, use_threads=False), None)
        return [row_group.column(index) for index in columns]

    def offset(self, group: int) -> int:
        """Where a row group that has rows begins in the file."""
        if not self.paths:
            raise ValueError("it has rows and no columns")
        (first,) = self.chunks(group, [0])
        return int(first.dictionary_page_offset or first.data_page_offset)
