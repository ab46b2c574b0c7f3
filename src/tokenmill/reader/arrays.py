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
    def __init__(self, extent: Extent) -> None:
        self._extent, self.dtype = extent, np.dtype(extent.kind)

    def __len__(self) -> int:
        return self._extent.size // self.dtype.itemsize

    def __getitem__(self, span: slice, /) -> Array:
        """A short slice comes through the cache, since its neighbours are usually wanted next."""
        wanted, block = range(len(self))[span], BLOCK_BYTES // self.dtype.itemsize
        if not wanted:
            return np.empty(0, self.dtype)
        start, last = sorted((wanted[0], wanted[-1]))
        if last - start >= block:
            return _fetch(self._extent, [(start, last + 1)])[0][:: wanted.step]
        firsts = range(start - start % block, last + 1, block)
        blocks = (cached_block(self._extent, first, min(first + block, len(self))) for first in firsts)
        parts = [part[max(start - first, 0) : last + 1 - first] for first, part in zip(firsts, blocks, strict=True)]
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
        arrays, firsts = _fetch(self._extent, ranges), [start for start, _ in ranges]

        def cut(start: int, stop: int) -> Array:
            at = bisect_right(firsts, start) - 1
            return arrays[at][start - firsts[at] : stop - firsts[at]] if start < stop else np.empty(0, self.dtype)

        return [cut(*span) for span in spans]


TokenArray = Array | RemoteArray
"""One of a shard's arrays. Either kind has a length, and gives a NumPy array for a slice."""


def open_array(root: str, shard: Shard, name: str) -> TokenArray:
    extent = array_extent(root, shard, name)
    return map_extent(extent) if files.backend(extent.url).is_disk else RemoteArray(extent)
