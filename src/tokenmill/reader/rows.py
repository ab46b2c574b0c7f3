"""Cuts a split into rows. A row is a few stretches of shards, and belongs to the shard in which it starts.

Each token is the label of the one before it. A row of `length` labels has one token more, or its last label is a BOS.
Rows are cut from a layout, so those of an earlier edition still hold the documents that have been removed since.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache

import numpy as np

from tokenmill.reader.dataset import OPEN_SHARDS
from tokenmill.reader.layout import Layout
from tokenmill.reader.stretches import by_row, ranges, split_at, stretch_table
from tokenmill.schemas.document_sizes import size_counts
from tokenmill.schemas.errors import DatasetError
from tokenmill.schemas.keys import Array, groups
from tokenmill.schemas.packed_rows import first_fit_decreasing
from tokenmill.schemas.ragged import offsets_of
from tokenmill.storage import files

_UNCOUNTED = -1


class Rows(ABC):
    """The rows of `length` labels in some consecutive shards of a layout, or in one source's part of those."""

    least: Array
    """For each shard, a lower bound of the rows that start in it. It is 0 only if none does."""
    left_out: Sequence[int] = ()
    """The size of each document that is in no row."""
    in_words = False
    """Whether lengths and stretches count words, and not tokens."""

    def __init__(self, layout: Layout, length: int, source: str | None, shards: range) -> None:
        self.layout = layout
        self.length = length
        self.source = source
        self._tokens = np.zeros(len(layout.numbers), np.int64)
        self._tokens[shards.start : shards.stop] = layout.tokens(source)[shards.start : shards.stop]
        self._cache: Callable[[int], tuple[Array, Array]] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_cache": None}

    def counts(self, shards: Array) -> Array:
        """Return how many rows start in each of these shards."""
        return self.least[shards]

    @abstractmethod
    def stretches(self, shards: Array, indices: Array) -> Array:
        """Return a table of the stretches of some rows, each given by its shard and its index there."""

    def sizes(self, shard: int) -> Array:
        """Return the size of each of a shard's documents, in the unit that stretches count."""
        documents = self.layout.shard(shard)
        return documents.words if self.in_words else documents.tokens

    def _is_used(self, shard: int) -> Array:
        """Tell which of a shard's documents go into the rows."""
        is_own = np.array([self.source in (None, name) for name in self.layout.sources])
        found: Array = is_own[self.layout.shard(shard).sources]
        return found

    def _documents(self, shard: int) -> tuple[Array, Array]:
        """Return the starts and sizes of the documents that go into the rows."""
        sizes = self.sizes(shard)
        is_used = self._is_used(shard)
        return offsets_of(sizes)[:-1][is_used], sizes[is_used]

    @abstractmethod
    def _build_index(self, shard: int) -> tuple[Array, Array]:
        """Compute the arrays that locate a shard's rows."""

    def _index(self, shard: int) -> tuple[Array, Array]:
        self._cache = self._cache or lru_cache(OPEN_SHARDS)(self._build_index)
        return self._cache(shard)


class Windows(Rows):
    """The documents end to end, in windows that overlap by one token. Only a shard of mixed sources needs its table."""

    def __init__(self, layout: Layout, length: int, source: str | None, shards: range) -> None:
        super().__init__(layout, length, source, shards)
        self._offsets = offsets_of(self._tokens)
        self._first_rows = (self._offsets + length - 1) // length
        self._is_mixed = self._tokens != layout.tokens(None)
        self.least = np.diff(self._first_rows)

    def _build_index(self, shard: int) -> tuple[Array, Array]:
        """Return where each of the source's documents starts in the shard, and among the source's tokens there.

        Documents that follow each other count as one.
        """
        starts, sizes = self._documents(shard)
        follows_a_gap = np.append(True, starts[1:] != (starts + sizes)[:-1])
        return starts[follows_a_gap], offsets_of(sizes)[np.append(follows_a_gap, True)]

    def stretches(self, shards: Array, indices: Array) -> Array:
        starts = (self._first_rows[shards] + indices) * self.length
        sizes = np.minimum(self.length + 1, self._offsets[-1] - starts)
        table, shards = split_at(stretch_table(np.arange(len(starts)), start=starts, size=sizes), self._offsets)
        table["shard"] = shards
        table["start"] -= self._offsets[shards]
        if not self._is_mixed[shards].any():
            return table
        # A row's shards ascend, so its stretches stay in order.
        return by_row([self._in_shard(shard, table.take(chosen)) for shard, chosen in groups(shards)])

    def _in_shard(self, shard: int, table: Array) -> Array:
        """Turn stretches of the source's tokens in a shard into stretches of all the shard's tokens."""
        if not self._is_mixed[shard]:
            return table
        starts, offsets = self._index(shard)
        pieces, documents = split_at(table, offsets)
        pieces["start"] += starts[documents] - offsets[documents]
        return pieces


class Packs(Rows):
    """Whole documents, packed within each shard. One that is longer than a row first fills rows of its own.

    A shard's table is read when its rows are needed, or when they must be counted and the manifest cannot tell.
    """

    def __init__(self, layout: Layout, length: int, source: str | None, shards: range) -> None:
        super().__init__(layout, length, source, shards)
        # A word has at most 255 tokens.
        most_tokens = min(length * 255 if self.in_words else length, 2**62)
        self.least = (self._tokens + most_tokens - 1) // most_tokens
        self._counts = np.full(len(self._tokens), _UNCOUNTED)

    def counts(self, shards: Array) -> Array:
        unrecorded = []
        for shard in shards[self._counts[shards] == _UNCOUNTED].tolist():
            count = self._recorded_count(shard)
            if count is None:
                unrecorded.append(shard)
            else:
                self._counts[shard] = count
        if unrecorded:
            self._counts[unrecorded] = files.map_requests(self.layout.split.root, self._packed_count, unrecorded)
        return self._counts[shards]

    def _recorded_count(self, shard: int) -> int | None:
        is_whole_shard = self._tokens[shard] == self.layout.tokens(None)[shard]
        source = None if is_whole_shard else self.source
        for record in self.layout.packed_rows(shard):
            if record.source == source and record.in_words == self.in_words:
                return record.count(self.length)
        return None

    def _packed_count(self, shard: int) -> int:
        edges, _ = self._index(shard)
        return len(edges) - 1

    def _build_index(self, shard: int) -> tuple[Array, Array]:
        """Return where each row's stretches begin in a table of them, and that table."""
        starts, sizes = self._documents(shard)
        # A long document's rows of words overlap by one word, which has its label in the later row.
        stride = self.length - 1 if self.in_words else self.length
        own_rows = (sizes - self.length - 1) // stride + 1
        cut_starts = np.repeat(starts, own_rows) + ranges(np.zeros_like(own_rows), own_rows) * stride
        rests = sizes - own_rows * stride
        table = stretch_table(
            np.concatenate([np.arange(len(cut_starts)), len(cut_starts) + pack(rests, self.length)]),
            shard=shard,
            start=np.concatenate([cut_starts, starts + own_rows * stride]),
            size=np.concatenate([np.full(len(cut_starts), stride + 1), rests]),
            packed=True,
        )
        return _in_order(table)

    def stretches(self, shards: Array, indices: Array) -> Array:
        tables = []
        for shard, chosen in groups(shards):
            edges, table = self._index(shard)
            if self._counts[shard] not in (_UNCOUNTED, len(edges) - 1):
                raise DatasetError(
                    f"{self.layout.split.root} is damaged: its manifest miscounts the packed rows of shard "
                    f"{self.layout.numbers[shard]}."
                )
            firsts = edges[indices[chosen]]
            counts = edges[indices[chosen] + 1] - firsts
            found = table.take(ranges(firsts, counts))
            found["row"] = chosen.repeat(counts)
            tables.append(found)
        return by_row(tables)


def _in_order(table: Array) -> tuple[Array, Array]:
    """Sort rows by their first tokens, so that an unshuffled pass is not sorted by length. Returns a Packs' index."""
    if not len(table):
        return np.zeros(1, int), table
    firsts = np.full(len(table), table["start"].max())
    np.minimum.at(firsts, table["row"], table["start"])
    table = table.take(np.lexsort((table["start"], table["row"], firsts[table["row"]])))
    return np.flatnonzero(np.diff(table["row"], prepend=-1, append=-1)), table


class WordPacks(Packs):
    """Packs whose rows count words."""

    in_words = True


class WholePacks(Packs):
    """Packs in which documents stay whole. One that is longer than a row is left out.

    Args:
        cuttable: The sources of plain texts, if those may be cut. With None, no document may.
    """

    def __init__(
        self, layout: Layout, length: int, source: str | None, shards: range, cuttable: Collection[str] | None
    ) -> None:
        super().__init__(layout, length, source, shards)
        self._cuttable = cuttable
        self._too_long: dict[int, list[int]] = {}
        used = np.flatnonzero(self._tokens)
        self.least[used] = self.counts(used)
        self.left_out = [size for sizes in self._too_long.values() for size in sizes]

    def _recorded_count(self, shard: int) -> int | None:
        """The manifest counts the rows of all documents, which is right only where none is left out."""
        records = {each.source: each for each in self.layout.packed_rows(shard) if not each.in_words}
        if not records:
            return None
        for name in self.layout.sources:
            is_used = self.source in (None, name) and self.layout.tokens(name)[shard]
            must_fit = name not in (self._cuttable or ())
            if is_used and must_fit and records.get(name, records[None]).longest > self.length:
                return None
        return super()._recorded_count(shard)

    def _is_used(self, shard: int) -> Array:
        documents = self.layout.shard(shard)
        is_own = super()._is_used(shard)
        is_too_long = is_own & (documents.tokens > self.length)
        if self._cuttable is not None:
            is_too_long &= documents.conversations
        self._too_long[shard] = documents.tokens[is_too_long].tolist()
        found: Array = is_own & ~is_too_long
        return found


class Leftovers(Packs):
    """One source's part of the rows that a stream of all sources has not used, packed anew.

    Args:
        joint: The rows of all sources together.
        source: The source to take out of them.
        used: For each shard that has been begun, the indices of its rows that have been used.
    """

    def __init__(self, joint: Rows, source: str, used: Mapping[int, Array]) -> None:
        super().__init__(joint.layout, joint.length, source, range(0))
        self.in_words = joint.in_words
        self._joint = joint
        self._used = used

    def _recorded_count(self, shard: int) -> None:
        return None

    def _build_index(self, shard: int) -> tuple[Array, Array]:
        rows = np.arange(self._joint.counts(np.array([shard]))[0])
        if shard in self._used:
            rows = np.delete(rows, self._used[shard])
        stretches = self._joint.stretches(np.full(len(rows), shard), rows)
        tables = []
        # A window may run on into later shards.
        for holder, chosen in groups(stretches["shard"]):
            if self.layout.tokens(self.source)[holder]:
                offsets = offsets_of(self.sizes(holder))
                pieces, documents = split_at(stretches[chosen], offsets)
                stops = pieces["start"] + pieces["size"]
                pieces["cut"] = (stops < offsets[documents + 1]) & (pieces["size"] <= self.length)
                # A piece of one token has no label of its own document.
                tables.append(pieces[self._is_used(holder)[documents] & (pieces["size"] > 1)])
        table = by_row(tables)
        table["row"] = pack(np.minimum(table["size"], self.length), self.length)
        table["packed"] = True
        return _in_order(table)


def pack(sizes: Array, capacity: int) -> Array:
    """Assign items to rows by first-fit decreasing, and return each item's row."""
    if not len(sizes):
        return np.empty(0, np.int64)
    # A placing puts the same number of items of one size into each of some consecutive rows.
    placings = []
    rows = 0
    for pattern, repeats in first_fit_decreasing(size_counts(sizes), capacity):
        placings += [(size, rows, repeats, per_row) for size, per_row in pattern]
        rows += repeats
    _, first_rows, row_counts, items_per_row = np.array(sorted(placings)).T
    item_counts = row_counts * items_per_row
    # These two arrays list the items by ascending size, as the placings do.
    placing = np.repeat(np.arange(len(placings)), item_counts)
    index_in_placing = np.arange(len(sizes)) - offsets_of(item_counts)[placing]
    found = np.empty(len(sizes), np.int64)
    found[np.argsort(sizes, kind="stable")] = first_rows[placing] + index_in_placing // items_per_row[placing]
    return found
