"""Decompression that reads every stream of a file, and never passes over damage.

The libraries' own file classes stop silently at a damaged second stream (bz2, xz) or a cut-off frame (zstandard).
"""

import bz2
import io
import lzma
import sys
from collections.abc import Callable
from typing import Any

from isal import igzip_lib

from tokenmill.schemas.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bzip2", ".xz": "xz"}

_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP),
    # `zstd --long=31` makes frames that the default limit refuses.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}
_CHUNK_BYTES = 1 << 17


class Decompressed(io.RawIOBase):
    """The decompressed bytes of a file. Reading raises InputError if it is corrupt or cut off."""

    def __init__(self, source: io.RawIOBase, compression: str, url: str) -> None:
        self._source = source
        self._compression = compression
        self._url = url
        self._stream = _DECOMPRESSORS[compression]()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            if self._stream.eof:
                data = self._next_stream(self._stream.unused_data)
                if not data:
                    return 0
                self._stream = _DECOMPRESSORS[self._compression]()
            else:
                data = self._source.read(_CHUNK_BYTES) if self._stream.needs_input else b""
            is_starved = self._stream.needs_input and not data
            try:
                output = self._stream.decompress(data, min(len(buffer), 1 << 20))
            except (OSError, EOFError, lzma.LZMAError, zstd.ZstdError, igzip_lib.IsalError) as error:  # type: ignore[misc]
                raise InputError(f"{self._url} is corrupt, or is not {self._compression}: {error}.") from None
            if output:
                buffer[: len(output)] = output
                return len(output)
            if is_starved and not self._stream.eof:
                raise InputError(f"{self._url} is cut off: its {self._compression} data ends early. Copy it again.")

    def _next_stream(self, data: bytes) -> bytes:
        """The start of the next stream, after any zero padding."""
        while not (data := data.lstrip(b"\0")):
            if not (data := self._source.read(_CHUNK_BYTES) or b""):
                break
        return data
