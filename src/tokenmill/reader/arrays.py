"""A shard's arrays: mapped into memory if they are local, and else read by range."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.part import Extent
from tokenmill.storage import files
from tokenmill.storage.dataset.shard_reader import array_extent
from tokenmill.storage.work.segments import map_extent

# One cache serves a whole process. Files are immutable, so nothing in it goes stale.
BLOCK_BYTES = 1 << 18
CACHED_BLOCKS = 256


def _fetch(extent: Extent, ranges: Sequence[Sequence[int]]) -> list[Array]:
    dtype = np.dtype(extent.kind)
    arrays = [np.empty(stop - start, dtype) for start, stop in ranges]
    offsets = [extent.offset + start * dtype.itemsize for start, _ in ranges]
    files.read_into(extent.url, [(at, array.view(np.uint8).data) for at, array in zip(offsets, arrays, strict=True)])
    return arrays


@lru_cache(CACHED_BLOCKS)
def cached_block(extent: Extent, start: int, stop: int) -> Array:
    return _fetch(extent, [(start, stop)])[0]


class RemoteArray:
    """An array in a bucket, whose slices are read by range."""

    def __init__(self, extent: Extent) -> None:
        self._extent = extent
        self.dtype = np.dtype(extent.kind)

    def __len__(self) -> int:
        return self._extent.size // self.dtype.itemsize

    def __getitem__(self, span: slice, /) -> Array:
        """A short slice comes through the cache, since its neighbours are usually wanted next."""
        wanted = range(len(self))[span]
        if not wanted:
            return np.empty(0, self.dtype)
        # The slice may run backwards.
        start = min(wanted[0], wanted[-1])
        stop = max(wanted[0], wanted[-1]) + 1
        block_size = BLOCK_BYTES // self.dtype.itemsize
        if stop - start > block_size:
            (values,) = _fetch(self._extent, [(start, stop)])
            return values[:: wanted.step]
        parts = []
        for first in range(start - start % block_size, stop, block_size):
            block = cached_block(self._extent, first, min(first + block_size, len(self)))
            parts.append(block[max(start - first, 0) : stop - first])
        return np.concatenate(parts)[:: wanted.step]

    def slices(self, spans: Sequence[tuple[int, int]]) -> list[Array]:
        """Return the values from each start to its stop.

        This asks for no byte outside the spans, and joins those that touch. It leaves the cache alone: the rest of a
        block is some other rank's share.
        """
        ranges: list[list[int]] = []
        for start, stop in sorted(span for span in spans if span[0] < span[1]):
            if not ranges or start > ranges[-1][1]:
                ranges.append([start, start])
            ranges[-1][1] = max(ranges[-1][1], stop)
        arrays = _fetch(self._extent, ranges)
        firsts = [start for start, _ in ranges]

        def cut(start: int, stop: int) -> Array:
            if start >= stop:
                return np.empty(0, self.dtype)
            index = bisect_right(firsts, start) - 1
            return arrays[index][start - firsts[index] : stop - firsts[index]]

        return [cut(*span) for span in spans]


TokenArray = Array | RemoteArray
"""One of a shard's arrays. Either kind has a length, and gives a NumPy array for a slice."""


def open_array(root: str, shard: Shard, name: str) -> TokenArray:
    extent = array_extent(root, shard, name)
    return map_extent(extent) if files.backend(extent.url).is_disk else RemoteArray(extent)
