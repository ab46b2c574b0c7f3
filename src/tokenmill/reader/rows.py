"""Cuts a split into rows. A row is a few stretches of shards, and belongs to the shard in which it starts.

Each token is the label of the one before it. A row of `length` labels has one token more, or its last label is a BOS.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache

import numpy as np

from tokenmill.reader.dataset import OPEN_SHARDS, SplitReader
from tokenmill.schemas.keys import Array, groups
from tokenmill.schemas.ragged import offsets_of
from tokenmill.storage import files

# A table of stretches, in which those of one `row` stand together and in order. In a `packed` stretch, a BOS takes the
# place of the first token. A `cut` one stops inside a document, so the BOS that follows it is no label to train on.
STRETCH = np.dtype(
    [("row", int), ("shard", int), ("start", int), ("size", int), ("packed", bool), ("cut", bool)], align=True
)


def stretch_table(row: Array, **columns: Array | int) -> Array:
    table = np.zeros(len(row), STRETCH)
    for name, values in {"row": row, **columns}.items():
        table[name] = values
    return table


def _runs(firsts: Array, counts: Array) -> Array:
    """So many consecutive numbers from each first one, end to end."""
    found: Array = np.arange(counts.sum()) + np.repeat(firsts - offsets_of(counts)[:-1], counts)
    return found


def _split_at(table: Array, edges: Array) -> tuple[Array, Array]:
    """Split stretches at these ascending positions. Also returns the index of the edge before each piece."""
    first = edges.searchsorted(table["start"], "right") - 1
    counts = edges.searchsorted(table["start"] + table["size"]) - first
    pieces, before = table.repeat(counts), _runs(first, counts)
    stops = np.minimum(pieces["start"] + pieces["size"], edges[before + 1])
    pieces["start"] = np.maximum(pieces["start"], edges[before])
    pieces["size"] = stops - pieces["start"]
    return pieces.compress(kept := pieces["size"] > 0), before[kept]


def by_row(tables: Sequence[Array]) -> Array:
    """Join tables of stretches, each of which has its own in order."""
    # NumPy joins and indexes records field by field, which is ten times slower than these ways.
    table = np.frombuffer(bytearray().join(each.view(np.uint8).data for each in tables), STRETCH)
    return table.take(np.argsort(table["row"], kind="stable"))


class Rows(ABC):
    """The rows of `length` labels in some consecutive shards of a split, or in one source's part of those."""

    least: Array
    """For each shard, a lower bound of the rows that start in it. It is 0 only if none does."""
    left_out: Sequence[int] = ()
    """The size of each document that is in no row."""

    def __init__(self, split: SplitReader, length: int, source: str | None, shards: range) -> None:
        self.split, self.length, self.source = split, length, source
        self._tokens = np.zeros(split.entry.shard_count, np.int64)
        self._tokens[shards.start : shards.stop] = split.sizes.tokens[source][shards.start : shards.stop]
        self._cache: Callable[[int], tuple[Array, Array]] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_cache": None}

    def counts(self, shards: Array) -> Array:
        """How many rows start in each of these shards."""
        return self.least[shards]

    @abstractmethod
    def stretches(self, shards: Array, indices: Array) -> Array:
        """Return a table of the stretches of some rows, each given by its shard and its index there."""

    def offsets(self, shard: int) -> Array:
        """Where a shard's documents start, in the unit that stretches count."""
        return self.split.shard(shard).outline.offsets

    def _is_own(self, shard: int) -> Array:
        """Which of a shard's documents are this source's."""
        reader = self.split.shard(shard)
        return np.array([self.source in (None, name) for name in sorted(reader.entry.sources)])[reader.outline.sources]

    def _documents(self, shard: int) -> tuple[Array, Array]:
        """The starts and sizes of this source's documents."""
        offsets, own = self.offsets(shard), self._is_own(shard)
        return offsets[:-1][own], np.diff(offsets)[own]

    @abstractmethod
    def _build_index(self, shard: int) -> tuple[Array, Array]:
        """Compute the arrays that locate a shard's rows."""

    def _index(self, shard: int) -> tuple[Array, Array]:
        self._cache = self._cache or lru_cache(OPEN_SHARDS)(self._build_index)
        return self._cache(shard)


class Windows(Rows):
    """The documents end to end, in windows that overlap by one token. Only a shard of mixed sources needs its table."""

    def __init__(self, split: SplitReader, length: int, source: str | None, shards: range) -> None:
        super().__init__(split, length, source, shards)
        self._offsets = offsets_of(self._tokens)
        self._firsts = -(-self._offsets // length)
        self.least = np.diff(self._firsts)

    def _build_index(self, shard: int) -> tuple[Array, Array]:
        """Where each of the source's documents starts in the shard, and among the source's tokens there.

        Documents that follow each other count as one.
        """
        starts, sizes = self._documents(shard)
        opens = np.append(True, starts[1:] != (starts + sizes)[:-1])
        return starts[opens], offsets_of(sizes)[np.append(opens, True)]

    def stretches(self, shards: Array, indices: Array) -> Array:
        starts = (self._firsts[shards] + indices) * self.length
        sizes = np.minimum(self.length + 1, self._offsets[-1] - starts)
        table, shards = _split_at(stretch_table(np.arange(len(starts)), start=starts, size=sizes), self._offsets)
        table["shard"] = shards
        table["start"] -= self._offsets[shards]
        if (self._tokens[shards] == self.split.sizes.tokens[None][shards]).all():
            return table
        # A row's shards ascend, so its stretches stay in order.
        return by_row([self._in_shard(shard, table.take(chosen)) for shard, chosen in groups(shards)])

    def _in_shard(self, shard: int, table: Array) -> Array:
        """Turn stretches of the source's tokens in a shard into stretches of all its tokens."""
        if self._tokens[shard] == self.split.sizes.tokens[None][shard]:
            return table
        starts, offsets = self._index(shard)
        pieces, run = _split_at(table, offsets)
        pieces["start"] += starts[run] - offsets[run]
        return pieces


class Packs(Rows):
    """Whole documents, packed within each shard. One that is longer than a row first fills rows of its own.

    A shard's table is read when its rows are first counted, and no sooner.
    """

    _unlabelled = 0
    """How many places of such a row have no label."""
    _most_tokens = 1
    """How many tokens one place of a row can hold."""

    def __init__(self, split: SplitReader, length: int, source: str | None, shards: range) -> None:
        super().__init__(split, length, source, shards)
        self.least = -(-self._tokens // min(length * self._most_tokens, 2**62))
        self._counts = np.full(len(self._tokens), -1)

    def counts(self, shards: Array) -> Array:
        if unknown := shards[self._counts[shards] < 0].tolist():
            count = lambda shard: len(self._index(shard)[0]) - 1  # noqa: E731
            self._counts[unknown] = files.map_requests(self.split.root, count, unknown)
        return self._counts[shards]

    def _build_index(self, shard: int) -> tuple[Array, Array]:
        """Where each row's stretches begin in a table of them, and that table."""
        (starts, sizes), stride = self._documents(shard), self.length - self._unlabelled
        full = (sizes - 1 - self._unlabelled) // stride
        cut_starts = np.repeat(starts, full) + _runs(np.zeros_like(full), full) * stride
        rests = sizes - full * stride
        rows = np.concatenate([np.arange(len(cut_starts)), len(cut_starts) + pack(rests, self.length)])
        starts = np.concatenate([cut_starts, starts + full * stride])
        sizes = np.concatenate([np.full(len(cut_starts), stride + 1), rests])
        return _in_order(stretch_table(rows, shard=shard, start=starts, size=sizes, packed=True))

    def stretches(self, shards: Array, indices: Array) -> Array:
        found = []
        for shard, chosen in groups(shards):
            edges, table = self._index(shard)
            counts = edges[indices[chosen] + 1] - edges[indices[chosen]]
            found.append(table.take(_runs(edges[indices[chosen]], counts)))
            found[-1]["row"] = chosen.repeat(counts)
        return by_row(found)


def _in_order(table: Array) -> tuple[Array, Array]:
    """Sort rows by their first tokens, so that an unshuffled pass is not sorted by length. Returns a Packs' index."""
    firsts = np.full(len(table), table["start"].max(initial=0))
    np.minimum.at(firsts, table["row"], table["start"])
    table = table.take(np.lexsort((table["start"], table["row"], firsts[table["row"]])))
    return np.flatnonzero(np.diff(table["row"], prepend=-1, append=-1)) if len(table) else np.zeros(1, int), table


class WholePacks(Packs):
    """Packs in which the documents of the sources `uncut` stay whole. One that is longer than a row is left out.

    To know of those at once, it reads every shard's table.
    """

    def __init__(
        self, split: SplitReader, length: int, source: str | None, shards: range, uncut: Collection[str]
    ) -> None:
        super().__init__(split, length, source, shards)
        self._uncut = uncut
        self._too_long: dict[int, list[int]] = {}
        used = np.flatnonzero(self._tokens)
        self.least[used] = self.counts(used)
        self.left_out = [size for sizes in self._too_long.values() for size in sizes]

    def _documents(self, shard: int) -> tuple[Array, Array]:
        starts, sizes = super()._documents(shard)
        reader = self.split.shard(shard)
        is_uncut = np.array([name in self._uncut for name in sorted(reader.entry.sources)])
        fits = (sizes <= self.length) | ~is_uncut[reader.outline.sources[self._is_own(shard)]]
        self._too_long[shard] = sizes[~fits].tolist()
        return starts[fits], sizes[fits]


class WordPacks(Packs):
    """Packs of words. A long document's rows overlap by one word, which has its label in the later row."""

    _unlabelled = 1
    _most_tokens = 255

    def offsets(self, shard: int) -> Array:
        return self.split.shard(shard).outline.word_offsets


class Leftovers(Packs):
    """One source's part of the rows that a run without weights has not used, packed anew.

    Args:
        joint: The rows of all sources together.
        source: The source to take out of them.
        used: Gives the indices of a shard's rows that have been used.
    """

    def __init__(self, joint: Rows, source: str, used: Callable[[int], Array]) -> None:
        super().__init__(joint.split, joint.length, source, range(0))
        self._joint, self._used = joint, used

    def offsets(self, shard: int) -> Array:
        return self._joint.offsets(shard)

    def _build_index(self, shard: int) -> tuple[Array, Array]:
        rows = np.delete(np.arange(self._joint.counts(np.array([shard]))[0]), self._used(shard))
        stretches, found = self._joint.stretches(np.full(len(rows), shard), rows), []
        for holder, chosen in groups(stretches["shard"]):
            if self.split.sizes.tokens[self.source][holder]:
                offsets = self.offsets(holder)
                pieces, document = _split_at(stretches[chosen], offsets)
                stops = pieces["start"] + pieces["size"]
                pieces["cut"] = (stops < offsets[document + 1]) & (pieces["size"] <= self.length)
                found.append(pieces[self._is_own(holder)[document] & (pieces["size"] > 1)])
        table = by_row(found)
        table["row"], table["packed"] = pack(np.minimum(table["size"], self.length), self.length), True
        return _in_order(table)


def pack(sizes: Array, capacity: int) -> Array:
    """Assign items to rows by first-fit decreasing, and return each item's row.

    Rows that hold the same sizes are filled together, so the Python loop runs once for each distinct size, not item.
    """
    if not len(sizes):
        return np.empty(0, np.int64)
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
