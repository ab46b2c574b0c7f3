"""Finds the documents that left train and came back during a lap, and the parts of them that the lap had used.

A refresh stores such a document as a new one, in an added shard. The loader knows it by its short hash. The cursors at
which the run took up the version without it say which of its old rows were used. The lap leaves that much out of its
new rows. All this follows from the run's legs and the dataset's lineage, so a state holds nothing for it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tokenmill.reader.corpus import Corpora, Corpus, StreamName
from tokenmill.reader.layout import Layout, Span, shard_numbers_of
from tokenmill.reader.legs import Leg
from tokenmill.reader.pieces import inputs_of
from tokenmill.reader.streams import Cursor, lap_pools
from tokenmill.reader.used import Ranges, Used
from tokenmill.schemas.keys import Array
from tokenmill.storage import files


class _Documents(NamedTuple):
    """Some documents. Each array has an item for each of them."""

    ids: Array
    short_hashes: Array

    @classmethod
    def joined(cls, parts: Sequence["_Documents"]) -> "_Documents":
        empty = cls(np.empty(0, np.int64), np.empty(0, np.uint64))
        return cls._make(np.concatenate(columns) for columns in zip(empty, *parts, strict=True))

    def take(self, chosen: Array) -> "_Documents":
        return _Documents(self.ids[chosen], self.short_hashes[chosen])


class _Match(NamedTuple):
    """The used documents that came back at one update."""

    old_ids: Array
    used: Ranges
    """What had been used of them, under their new ids."""


class _Update:
    """The start of a leg that reads a later version of a dataset than the leg before it.

    Args:
        corpus: The dataset's rows.
        seed: Seeds the streams.
        name: The dataset's name.
        leg: The leg that starts.
        before: All shards of the version that the run had read until then.
        earlier: The dataset's earlier updates.
    """

    def __init__(
        self, corpus: Corpus, seed: int | None, name: str, leg: Leg, before: Span, earlier: Sequence["_Update"]
    ) -> None:
        self._corpus = corpus
        self._seed = seed
        self._before = before
        self._after = leg.data[name]
        self._earlier = earlier
        self._epoch = leg.progress.epoch
        self._cursors = {stream.source: cursor for stream, cursor in leg.progress.cursors if stream.dataset == name}
        self._mixed = {stream.source for stream in leg.mix.streams if stream.dataset == name}

    def lap_of(self, source: str | None) -> int:
        """Return the lap that a source was in. One that has no cursor yet will start with lap 0."""
        cursor = self._cursors.get(source) or self._cursors.get(None)
        return cursor.lap if cursor else 0

    def _continues(self, update: "_Update", source: str | None) -> bool:
        """Tell whether the rows that a source had used at an earlier update still count as used at this one."""
        is_same_lap = update.lap_of(source) == self.lap_of(source)
        if source in self._mixed or None in self._mixed:
            return is_same_lap
        # The lap of a source that is not read never ends, so its used rows count until the epoch does.
        return update._epoch == self._epoch and (is_same_lap or source not in self._cursors)

    @cached_property
    def match(self) -> _Match:
        """The documents that this update added, paired with used ones that it or an earlier update removed."""
        updates = [*self._earlier, self]
        removing = [
            update
            for update in updates
            if update._before.edition != update._after.edition
            and any(self._continues(update, source) for source in self._cursors)
        ]
        added = self._added_again(removing)
        if not len(added.ids):
            return _Match(added.ids, Ranges.joined([]))
        removed_parts: list[_Documents] = []
        used_parts: list[Ranges] = []
        for update in removing:
            for_sources = update._removed(np.unique(added.short_hashes))
            live = {source: each for source, each in for_sources.items() if self._continues(update, source)}
            removed_parts += live.values()
            used_parts += update._used(live)
        used = Ranges.joined(used_parts)
        removed = _Documents.joined(removed_parts)
        is_waiting = np.isin(removed.ids, used.documents)
        for update in updates[updates.index(removing[0]) : -1]:
            is_waiting &= ~np.isin(removed.ids, update.match.old_ids)
        old_ids, new_ids = _pairs(removed.take(is_waiting), added)
        used = used.of(old_ids)
        return _Match(old_ids, used._replace(documents=new_ids[old_ids.searchsorted(used.documents)]))

    def _added_again(self, removing: Sequence["_Update"]) -> _Documents:
        """Return the added documents that have the short hash of one which these updates removed."""
        if not removing:
            return _Documents.joined([])
        editions = self._corpus.editions
        layout = editions.layout(self._after.edition)
        last_number = editions.layout(self._before.edition).numbers[self._before.stop - 1]
        shards = range(int(layout.numbers.searchsorted(last_number, "right")), self._after.stop)
        if not shards:
            return _Documents.joined([])
        _, hashes = editions.removed_between(removing[0]._before.edition, self._after.edition)
        wanted = np.unique(hashes)

        def find(shard: int) -> _Documents:
            documents = _Documents(layout.shard(shard).ids, layout.short_hashes(shard))
            return documents.take(_are_among(documents.short_hashes, wanted))

        return _Documents.joined(list(files.map_requests(layout.split.root, find, list(shards))))

    def _removed(self, wanted: Array) -> dict[str, _Documents]:
        """Return by source the documents that this update removed, if they have one of these sorted short hashes."""
        editions = self._corpus.editions
        layout = editions.layout(self._before.edition)
        numbers, hashes = editions.removed_between(self._before.edition, self._after.edition)
        shards = layout.numbers.searchsorted(np.unique(numbers[_are_among(hashes, wanted)]))
        found = defaultdict(list)
        for shard in shards[shards < self._before.stop].tolist():
            laid_out = layout.shard(shard)
            documents = _Documents(laid_out.ids, layout.short_hashes(shard))
            is_wanted = (laid_out.removed_in <= self._after.edition) & _are_among(documents.short_hashes, wanted)
            for source in np.unique(laid_out.sources[is_wanted]).tolist():
                found[layout.sources[source]].append(documents.take(is_wanted & (laid_out.sources == source)))
        return {source: _Documents.joined(found[source]) for source in sorted(found)}

    def _used(self, removed: dict[str, _Documents]) -> Iterator[Ranges]:
        """Yield what their laps had used of the documents that this update removed."""
        by_cursor = defaultdict(list)
        for source, documents in removed.items():
            for reader in self._readers_of(source):
                by_cursor[reader].append(documents.ids)
            # A document that had come back before also has what was used of it then.
            for update in self._earlier:
                if update.lap_of(source) == self.lap_of(source):
                    yield update.match.used.of(documents.ids)
        for (stream_source, cursor), ids in by_cursor.items():
            yield self._behind(stream_source, cursor, np.sort(np.concatenate(ids)))

    def _readers_of(self, source: str) -> list[tuple[str | None, Cursor]]:
        """Return the source and the cursor of each stream that has given rows of a source in its current lap."""
        if None in self._cursors:
            return [(None, self._cursors[None])]
        if source in self._cursors:
            own = self._cursors[source]
            return [(source, own), (None, own.joint)] if own.joint else [(source, own)]
        # The source left just as the others got streams of their own.
        joints = [cursor.joint for cursor in self._cursors.values() if cursor.joint]
        return [(None, joints[0])] if joints else []

    def _behind(self, source: str | None, cursor: Cursor, ids: Array) -> Ranges:
        """Return the parts of the documents with these sorted ids that lie in the lap's rows before a cursor."""
        pools = lap_pools(self._corpus, source, self._seed, cursor, self._after.edition)
        if not pools:
            return Ranges.joined([])
        holders = _holders([(pool.rows.layout, pool.shards) for pool in pools], np.unique(shard_numbers_of(ids)))
        found = []
        for index, pool in enumerate(pools[: cursor.pool + 1]):
            shards = pool.shards[np.isin(pool.rows.layout.numbers[pool.shards], holders)]
            if not len(shards):
                continue
            if index == cursor.pool:
                rows = pool.rows_before(cursor.slot) if cursor.slot else {}
            else:
                rows = dict(zip(shards.tolist(), map(np.arange, pool.rows.counts(shards)), strict=True))
            for shard in shards.tolist():
                if len(rows.get(shard, ())):
                    inputs = inputs_of(pool.rows, pool.rows.stretches(np.full(len(rows[shard]), shard), rows[shard]))
                    is_wanted = _are_among(inputs.documents, ids) & (inputs.starts < inputs.stops)
                    found.append(Ranges._make(values[is_wanted] for values in inputs))
        return Ranges.joined(found)


def _holders(pools: Sequence[tuple[Layout, Array]], numbers: Array) -> Array:
    """Return the numbers of the pools' shards whose rows may hold documents of the shards with these numbers.

    A window can run on from the last shard before its own in which rows start.
    """
    in_pools = np.sort(np.concatenate([layout.numbers[shards] for layout, shards in pools]))
    return np.union1d(numbers, in_pools.take(in_pools.searchsorted(numbers) - 1, mode="clip"))


def _are_among(values: Array, ordered: Array) -> Array:
    """Tell which values occur in a sorted array that is not empty."""
    found: Array = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return found


def _pairs(removed: _Documents, added: _Documents) -> tuple[Array, Array]:
    """Pair the nth removed copy of each text with its nth added copy. Returns both ids, sorted by the former."""
    removed = removed.take(np.argsort(removed.short_hashes, kind="stable"))
    added = added.take(np.argsort(added.short_hashes, kind="stable"))
    hashes = added.short_hashes
    copies_before = np.arange(len(hashes)) - hashes.searchsorted(hashes)
    partners = removed.short_hashes.searchsorted(hashes) + copies_before
    has_partner = partners < removed.short_hashes.searchsorted(hashes, "right")
    old_ids = removed.ids[partners[has_partner]]
    ascending = np.argsort(old_ids)
    return old_ids[ascending], added.ids[has_partner][ascending]


class Returns:
    """The documents that have come back up to the start of some leg. Nothing is read until `used` needs it."""

    def __init__(self, corpora: Corpora, seed: int | None) -> None:
        self._corpora = corpora
        self._seed = seed
        self._data: dict[str, Span] = {}
        self._updates: dict[str, list[_Update]] = {name: [] for name in corpora}
        self._used: dict[tuple[_Update, ...], Used | None] = {}

    def after(self, leg: Leg) -> "Returns":
        """Return the same for the next leg."""
        if leg.data == self._data:
            return self
        following = Returns(self._corpora, self._seed)
        following._data = leg.data
        following._updates = dict(self._updates)
        for name, before in self._data.items():
            if leg.data[name] != before:
                earlier = self._updates[name]
                update = _Update(self._corpora[name], self._seed, name, leg, before, earlier)
                following._updates[name] = [*earlier, update]
        return following

    def used(self, stream: StreamName, lap: int) -> Used | None:
        """Return what a lap of a stream must leave out of its rows, or None if there is nothing."""
        updates = tuple(update for update in self._updates[stream.dataset] if update.lap_of(stream.source) == lap)
        if updates not in self._used:
            ranges = Ranges.joined(update.match.used for update in updates)
            self._used[updates] = Used(ranges) if len(ranges.documents) else None
        return self._used[updates]
