"""Cuts a split into rows. A row is a few slices of shards, and belongs to the shard in which it starts.

Each token is the label of the one before it. The label of the split's last token is its first BOS.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Sequence

import numpy as np

from tokenmill.reader.dataset import OPEN_SHARDS, SplitReader
from tokenmill.schemas.keys import Array
from tokenmill.schemas.ragged import offsets_of

Stretch = tuple[int, int, int]
"""A shard's index, a position in it, and a number of tokens."""


class Rows(ABC):
    """The rows of `length` labels in a split, or in one source's part of it."""

    counts: Array
    """How many rows start in each shard."""
    left_out: Sequence[int] = ()
    """The size of each document that is in no row."""

    def __init__(self, split: SplitReader, length: int, source: str | None) -> None:
        self._split, self._length, self._source = split, length, source
        self._known: dict[int, tuple[Array, ...]] = {}
        self._tokens: list[int] = []
        self._whole: list[bool] = []
        for entry in split.entries():
            share = entry if source is None else entry.sources.get(source)
            self._tokens.append(share.tokens if share else 0)
            self._whole.append(self._tokens[-1] == entry.tokens)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_known": {}}

    def offsets(self, shard: int) -> Array:
        """Where a shard's documents start, in the unit that stretches count."""
        return self._split.shard(shard).outline[0]

    def _documents(self, shard: int) -> tuple[Array, Array]:
        """The starts and sizes of this source's documents."""
        offsets, sources = self.offsets(shard), self._split.shard(shard).outline[1]
        starts, sizes = offsets[:-1], np.diff(offsets)
        if self._source is None:
            return starts, sizes
        chosen = sources == sorted(self._split.shard(shard).entry.sources).index(self._source)
        return starts[chosen], sizes[chosen]

    @abstractmethod
    def stretches(self, shard: int, index: int) -> tuple[list[Stretch], int]:
        """Return where a row's tokens are, and how many labels it has. If they lack its last label, that is a BOS."""

    @abstractmethod
    def _build_index(self, shard: int) -> tuple[Array, ...]:
        """Compute the arrays that locate a shard's rows."""

    def _index(self, shard: int) -> tuple[Array, ...]:
        """A cache around `_build_index`. An lru_cache could not be pickled for PyTorch's workers."""
        if (known := self._known.get(shard)) is None:
            if len(self._known) >= OPEN_SHARDS:
                del self._known[next(iter(self._known))]
            known = self._known[shard] = self._build_index(shard)
        return known


class Windows(Rows):
    """The documents end to end, in windows that overlap by one token. Only a shard of mixed sources needs its table."""

    def __init__(self, split: SplitReader, length: int, source: str | None) -> None:
        super().__init__(split, length, source)
        offsets = offsets_of(self._tokens)
        firsts = -(-offsets // length)
        self.counts = np.diff(firsts)
        self._offsets: list[int] = offsets.tolist()
        self._firsts: list[int] = firsts.tolist()

    def _build_index(self, shard: int) -> tuple[Array, ...]:
        """Where each run of the source's documents starts in the shard, and among the source's tokens there."""
        starts, sizes = self._documents(shard)
        offsets = offsets_of(sizes)
        opens = np.append(True, starts[1:] != (starts + sizes)[:-1])
        return starts[opens], offsets[np.append(opens, True)]

    def stretches(self, shard: int, index: int) -> tuple[list[Stretch], int]:
        at, total = (self._firsts[shard] + index) * self._length, self._offsets[-1]
        if self._whole[shard] and at + self._length < self._offsets[shard + 1]:
            return [(shard, at - self._offsets[shard], self._length + 1)], self._length
        labels, stop = min(self._length, total - at), min(at + self._length + 1, total)
        found = []
        while at < stop:
            if at == self._offsets[shard + 1]:
                shard = bisect_right(self._offsets, at) - 1
            start, size = at - self._offsets[shard], min(stop, self._offsets[shard + 1]) - at
            if not self._whole[shard]:
                starts, offsets = self._index(shard)
                run = int(offsets.searchsorted(start, "right")) - 1
                size = min(size, offsets.item(run + 1) - start)
                start += starts.item(run) - offsets.item(run)
            found.append((shard, start, size))
            at += size
        return found, labels


class Packs(Rows):
    """Whole documents, packed within each shard. One that is longer than a row first fills rows of its own."""

    _unlabelled = 0
    """How many places of such a row have no label."""

    def __init__(self, split: SplitReader, length: int, source: str | None) -> None:
        super().__init__(split, length, source)
        self.counts = np.zeros(len(self._tokens), np.int64)
        for shard in np.flatnonzero(self._tokens).tolist():
            self.counts[shard] = len(self._index(shard)[0]) - 1

    def _build_index(self, shard: int) -> tuple[Array, ...]:
        """Where each row's stretches begin in a table of them, whose columns are shard, start and size."""
        (starts, sizes), stride = self._documents(shard), self._length - self._unlabelled
        if not len(sizes):
            return np.zeros(1, np.int64), np.empty((0, 3), np.int64)
        full = (sizes - 1 - self._unlabelled) // stride
        nth = np.arange(full.sum()) - np.repeat(offsets_of(full)[:-1], full)
        cut_starts, rests = np.repeat(starts, full) + nth * stride, sizes - full * stride
        rows = np.concatenate([np.arange(len(nth)), len(nth) + pack(rests, self._length)])
        starts = np.concatenate([cut_starts, starts + full * stride])
        sizes = np.concatenate([np.full(len(nth), stride + 1), rests])
        # Rows stand in the order of their first tokens, so that an unshuffled pass is not sorted by length.
        firsts = np.full(rows.max() + 1, starts.max())
        np.minimum.at(firsts, rows, starts)
        order = np.lexsort((starts, firsts[rows]))
        edges = np.flatnonzero(np.diff(rows[order], prepend=-1, append=-1))
        return edges, np.column_stack([np.full(len(order), shard), starts[order], sizes[order]])

    def stretches(self, shard: int, index: int) -> tuple[list[Stretch], int]:
        edges, table = self._index(shard)
        found = table[edges.item(index) : edges.item(index + 1)].tolist()
        return found, min(sum([size for _, _, size in found]), self._length)


class WholePacks(Packs):
    """Packs in which the documents of the sources `uncut` stay whole. One that is longer than a row is left out."""

    def __init__(self, split: SplitReader, length: int, source: str | None, uncut: Collection[str]) -> None:
        self._uncut = uncut
        self._too_long: dict[int, list[int]] = {}
        super().__init__(split, length, source)
        self.left_out = [size for sizes in self._too_long.values() for size in sizes]

    def _documents(self, shard: int) -> tuple[Array, Array]:
        starts, sizes = super()._documents(shard)
        reader = self._split.shard(shard)
        is_uncut = np.array([name in self._uncut for name in sorted(reader.entry.sources)])
        offsets, sources = reader.outline
        fits = (sizes <= self._length) | ~is_uncut[sources[offsets.searchsorted(starts)]]
        self._too_long[shard] = sizes[~fits].tolist()
        return starts[fits], sizes[fits]


class WordPacks(Packs):
    """Packs of words. A long document's rows overlap by one word, which has its label in the later row."""

    _unlabelled = 1

    def offsets(self, shard: int) -> Array:
        return self._split.shard(shard).word_offsets


def pack(sizes: Array, capacity: int) -> Array:
    """Assign items to rows by first-fit decreasing, and return each item's row.

    Rows that hold the same sizes are filled together, so the Python loop runs once for each distinct size, not item.
    """
    distinct, counts = np.unique(sizes, return_counts=True)
    available = distinct.tolist()
    left = dict(zip(available, counts.tolist(), strict=True))
    placings, rows = [], 0
    while available:
        pattern, room, below = [], capacity, len(available)
        while below := bisect_right(available, room, 0, below):
            below -= 1
            size = available[below]
            pattern.append((size, min(left[size], room // size)))
            room -= size * pattern[-1][1]
        repeats = min(left[size] // each for size, each in pattern)
        for size, each in pattern:
            placings.append((size, rows, repeats, each))
            left[size] -= repeats * each
            if not left[size]:
                del available[bisect_right(available, size) - 1]
        rows += repeats
    _, firsts, spans, eaches = np.array(sorted(placings)).T
    placing = np.repeat(np.arange(len(firsts)), spans * eaches)
    nth = np.arange(len(sizes)) - offsets_of(spans * eaches)[placing]
    found = np.empty(len(sizes), np.int64)
    found[np.argsort(sizes, kind="stable")] = firsts[placing] + nth // eaches[placing]
    return found
