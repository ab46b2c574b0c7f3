"""How many rows a shard's documents fill when they are packed.

A manifest records this for each shard, so that a loader knows the length of an epoch without reading any table. Saved
loader states depend on the packing, so a change here is a change of format.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping

import msgspec

from tokenmill.schemas.settings import Count, Positive

Pattern = list[tuple[int, int]]
"""What one row holds: each size, and how many items of that size."""


class PackedRows(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What packing makes of some of a shard's documents. It has either `sizes` or `rows`."""

    source: str | None = None
    """The documents' source. None stands for all of the shard's documents."""
    in_words: bool = False
    """Whether sizes and lengths count words, and not tokens."""
    longest: Positive
    """The size of the longest document."""
    sizes: dict[Positive, Positive] = {}
    """How many documents have each size."""
    rows: dict[Positive, Count] = {}
    """How many rows the documents fill, for some lengths of a row."""

    def count(self, length: int) -> int | None:
        """Return the number of rows of this length, or None if only the shard's table can tell."""
        if self.sizes:
            return count_rows(self.sizes, length, self.in_words)
        return self.rows.get(length)


def count_rows(counts: Mapping[int, int], length: int, in_words: bool) -> int:
    """Return how many rows documents fill, given how many there are of each size.

    A document that is longer than a row first fills rows of its own, and only its rest is packed.
    """
    # Rows of words overlap by one word.
    stride = length - 1 if in_words else length
    rows = 0
    rests: dict[int, int] = {}
    for size, count in counts.items():
        if size > length:
            own_rows = (size - length - 1) // stride + 1
            rows += own_rows * count
            size -= own_rows * stride
        rests[size] = rests.get(size, 0) + count
    return rows + sum(repeats for _, repeats in first_fit_decreasing(rests, length))


def first_fit_decreasing(counts: Mapping[int, int], capacity: int) -> Iterator[tuple[Pattern, int]]:
    """Pack items into rows, given how many there are of each size. Yields each pattern and how many rows have it.

    Rows with the same pattern are filled together, so the work grows with the distinct sizes and not with the items.
    """
    left = dict(counts)
    available = sorted(left)
    while available:
        pattern: Pattern = []
        room = capacity
        repeats = left[available[-1]]
        fitting = len(available)
        while fitting:
            size = available[fitting - 1]
            taken = min(left[size], room // size)
            pattern.append((size, taken))
            repeats = min(repeats, left[size] // taken)
            room -= size * taken
            fitting = bisect_right(available, room, 0, fitting - 1)
        for size, taken in pattern:
            left[size] -= repeats * taken
            if not left[size]:
                del available[bisect_right(available, size) - 1]
        yield pattern, repeats
