"""Reading an input file while digesting it, so that the ledger's digest costs no second download."""

import io
import os
from typing import Any

import xxhash

from tokenmill.schemas.errors import InputError, MissingFileError, StorageError
from tokenmill.schemas.plan import BLOCK_BYTES, InputFile, Piece
from tokenmill.storage import files


def add_digests(*digests: str) -> str:
    """A file's digest is the sum of its blocks' digests, and so of its pieces'."""
    return f"{sum(int(digest, 16) for digest in digests) % 2**128:032x}"


def changed(file: InputFile) -> InputError:
    return InputError(f"{file.url} changed while it was being read. Run the same command again once it is stable.")


def read_small(file: InputFile) -> tuple[bytes, str]:
    """All of a file of at most one block, and its digest. Raises InputError if it has changed since its listing."""
    try:
        data, entry = files.read_with_entry(file.url, file.size)
    except MissingFileError:
        raise changed(file) from None
    except StorageError:
        InputStream(Piece(0, file, 0, 0)).check_unchanged()
        raise
    if entry != (file.url, file.size, file.stamp):
        raise changed(file)
    if len(data) < file.size:  # A network mount may give a file in several reads.
        data = io.BufferedReader(InputStream(Piece(0, file, 0, 0))).read()
    return data, xxhash.xxh3_128_hexdigest(data)


class InputStream(io.RawIOBase):
    """The whole file, seekable. The blocks of one piece are digested as they pass."""

    def __init__(self, piece: Piece) -> None:
        self._file = piece.file
        self._blocks = range(piece.start // BLOCK_BYTES, -(-piece.stop // BLOCK_BYTES))
        self._undigested = set(self._blocks)
        self._digest = 0
        self._window, self._window_start, self._position = memoryview(b""), 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        if not 0 <= self._position - self._window_start < len(self._window):
            self._fetch(self._position // BLOCK_BYTES)
        data = self._window[self._position - self._window_start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, block: int) -> None:
        # A last line ends soon after its piece, and a last row group may go on: requests grow with the distance.
        distance = abs(self._blocks.stop - block) if block >= self._blocks.start else 1
        blocks = max(1, min(distance, files.backend(self._file.url).request_bytes // BLOCK_BYTES))
        start, stop = block * BLOCK_BYTES, min((block + blocks) * BLOCK_BYTES, self._file.size)
        try:
            self._window, self._window_start = memoryview(files.read(self._file.url, start, stop)), start
        except MissingFileError:
            raise changed(self._file) from None
        except StorageError:  # Buckets refuse a range that starts past the end of a file that has shrunk.
            self.check_unchanged()
            raise
        if len(self._window) != stop - start:
            raise changed(self._file)
        for index in self._undigested.intersection(range(block, block + blocks)):
            data = self._window[(index - block) * BLOCK_BYTES :][:BLOCK_BYTES]
            self._digest += xxhash.xxh3_128_intdigest(data, seed=index)
            self._undigested.remove(index)

    def digest(self) -> str:
        """The piece's digest. Blocks that the parser had no use for are read now."""
        for block in sorted(self._undigested):
            if block in self._undigested:
                self._fetch(block)
        return f"{self._digest % 2**128:032x}"

    def check_unchanged(self) -> None:
        if files.stat(self._file.url) != (self._file.url, self._file.size, self._file.stamp):
            raise changed(self._file)
