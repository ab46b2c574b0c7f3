"""A pool is a few shards whose rows are shuffled together."""

import threading
from collections import deque
from collections.abc import Iterable

import numpy as np

from tokenmill.reader import order
from tokenmill.reader.pieces import emptied_rows
from tokenmill.reader.rows import Leftovers, Rows
from tokenmill.reader.used import Used
from tokenmill.schemas.keys import Array, groups
from tokenmill.schemas.ragged import offsets_of

ENDLESS = 2**63
# Grain reads rows from several threads, and counting appends to lists.
COUNTING = threading.RLock()


class Pool:
    """Some shards' rows in a shuffled order.

    Each row has a slot in that order, which no later version changes. A row of which an edition has nothing left is
    passed over, and places count only the other rows.

    Args:
        rows: The rows, perhaps of an earlier edition.
        shards: The shards whose rows the pool has.
        seeds: Seed the order. None keeps the stored order.
        edition: The edition that is being read.
        used: What the lap has used of documents that have left and come back since. The rows leave it out.
    """

    def __init__(
        self, rows: Rows, shards: Array, seeds: tuple[int, ...] | None, edition: int, used: Used | None
    ) -> None:
        self.rows = rows
        self.shards = shards
        self.used = used
        self._seeds = seeds
        self._edition = edition
        self._has_lost = rows.layout.changed_in[shards] <= edition
        if used:
            # A row of leftovers may consist only of what a window had of later shards than its own.
            self._has_lost |= isinstance(rows, Leftovers) or np.isin(rows.layout.numbers[shards], used.shard_numbers)
        self._empty: Array | None = None
        self.least = int(rows.least[shards[~self._has_lost]].sum())
        """A lower bound of `size`, for which nothing has to be read."""

    @property
    def size(self) -> int:
        return int(self.rows.counts(self.shards).sum()) - len(self._empty_slots())

    def _empty_slots(self) -> Array:
        if self._empty is None:
            self._empty = self._find_empty_slots() if self._has_lost.any() else np.empty(0, np.int64)
        return self._empty

    def _find_empty_slots(self) -> Array:
        offsets = offsets_of(self.rows.counts(self.shards))
        rows = [
            offsets[index] + emptied_rows(self.rows, int(self.shards[index]), self._edition, self.used)
            for index in np.flatnonzero(self._has_lost)
        ]
        slots = np.concatenate(rows)
        if self._seeds is not None:
            slots = order.permute(slots, int(offsets[-1]), *self._seeds, inverse=True)
        return np.sort(slots)

    def slots(self, places: Array) -> Array:
        """Return the slot of the row at each place."""
        empty = self._empty_slots()
        places_before_empty = empty - np.arange(len(empty))
        found: Array = places + places_before_empty.searchsorted(places, "right")
        return found

    def places_before(self, slot: int) -> int:
        """Return how many places come before a slot."""
        return slot - int(self._empty_slots().searchsorted(slot)) if slot else 0

    def rows_in(self, slots: Array) -> tuple[Array, Array]:
        """Return the shard of the row in each slot, and the row's index in that shard."""
        offsets = offsets_of(self.rows.counts(self.shards))
        rows = slots if self._seeds is None else order.permute(slots, int(offsets[-1]), *self._seeds)
        holders = offsets.searchsorted(rows, "right") - 1
        return self.shards[holders], rows - offsets[holders]

    def rows_before(self, slot: int) -> dict[int, Array]:
        """Return for each shard the indices of its rows that come before a slot."""
        shards, indices = self.rows_in(np.arange(slot))
        return {shard: indices[chosen] for shard, chosen in groups(shards)}


class RowCount:
    """The rows of some pools, plus `more`. Counting may read tables, so it goes only as far as a question needs."""

    def __init__(self, pools: Iterable[Pool], more: int = 0) -> None:
        self._uncounted = deque(pools)
        self._least = more + sum(pool.least for pool in self._uncounted)

    def up_to(self, limit: int = ENDLESS) -> int:
        """Return the number, or `limit` if that is less."""
        with COUNTING:
            while self._least < limit and self._uncounted:
                pool = self._uncounted[0]
                self._least += pool.size - pool.least
                self._uncounted.popleft()
            return min(limit, self._least)
