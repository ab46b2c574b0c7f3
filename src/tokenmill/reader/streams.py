"""A stream goes through one source's rows, or through those of all sources together, lap after lap.

Each lap puts the shards in a new order, takes them a pool at a time, and shuffles the rows of each pool. Counting a
pool's rows may mean reading its tables, so no pool is counted before it is needed.
"""

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from tokenmill.reader import order
from tokenmill.reader.rows import Leftovers, Rows
from tokenmill.schemas.keys import Array, groups
from tokenmill.schemas.ragged import offsets_of
from tokenmill.schemas.settings import Count, Positive

ENDLESS = 2**63
Cutter = Callable[[str | None, range], Rows]
"""Gives the rows of a source, or with None of all sources, in some of the split's shards."""
# Grain reads rows from several threads, and counting appends to lists.
_COUNTING = threading.RLock()


class Cursor(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a stream stands. It is part of a loader's saved state."""

    key: Count
    """Seeds the stream's order, with the loader's seed."""
    pool_shards: Positive
    shards: Annotated[tuple[Count, ...], msgspec.Meta(min_length=1)]
    """How many shards the split had when this lap began, and in each later version that the lap went on with."""
    lap: Count = 0
    pool: Count = 0
    row: Count = 0
    """How many rows of that pool are used."""
    joint: "Cursor | None" = None
    """If weights came during this lap: where the stream of all sources stood, whose unused rows the lap starts with."""

    @property
    def is_unused(self) -> bool:
        return not (self.pool or self.row or self.joint)


class Pool(NamedTuple):
    """Shards whose rows are shuffled together."""

    rows: Rows
    shards: Array
    seeds: tuple[int, ...] | None

    @property
    def size(self) -> int:
        return int(self.rows.counts(self.shards).sum())

    @property
    def least(self) -> int:
        return int(self.rows.least[self.shards].sum())

    def locate(self, places: Array) -> tuple[Array, Array]:
        """The shard of the row at each place of the pool's order, and the row's index in it."""
        offsets = offsets_of(self.rows.counts(self.shards))
        rows = places if self.seeds is None else order.permute(places, int(offsets[-1]), *self.seeds)
        found = offsets.searchsorted(rows, "right") - 1
        return self.shards[found], rows - offsets[found]


class RowCount:
    """The rows of some pools, plus `more`. They are counted only as far as a question needs."""

    def __init__(self, pools: Iterable[Pool], more: int = 0) -> None:
        self._uncounted = deque(pools)
        self._least = more + sum(pool.least for pool in self._uncounted)

    def up_to(self, limit: int = ENDLESS) -> int:
        """Return the number, or `limit` if that is less."""
        with _COUNTING:
            while self._least < limit and self._uncounted:
                self._least += self._uncounted[0].size - self._uncounted[0].least
                self._uncounted.popleft()
            return min(limit, self._least)


class _Lap:
    """The pools of a lap, from a cursor's on. Places count from the cursor's row."""

    def __init__(self, cursor: Cursor, pools: list[Pool]) -> None:
        self.cursor, self.pools, self._edges = cursor, pools[cursor.pool :], [-cursor.row]

    def find(self, place: int) -> tuple[int, int]:
        """The index of the pool that holds a place, and where that pool starts."""
        with _COUNTING:
            while self._edges[-1] <= place:
                self._edges.append(self._edges[-1] + self.pools[len(self._edges) - 1].size)
            return (index := bisect_right(self._edges, place) - 1), self._edges[index]


class _Used:
    """The indices of the rows that the first `count` places of a pool have in a shard."""

    def __init__(self, pool: Pool, count: int) -> None:
        shards, indices = pool.locate(np.arange(count))
        self._by_shard = {shard: indices[chosen] for shard, chosen in groups(shards)}

    def __call__(self, shard: int) -> Array:
        return self._by_shard.get(shard, np.empty(0, np.int64))


class Stream:
    """The endless rows of a source, or with None of all sources, from a cursor on. Places count from there."""

    def __init__(self, cut: Cutter, source: str | None, seed: int | None, cursor: Cursor) -> None:
        self._cut, self.source, self._seed, self.cursor = cut, source, seed, cursor
        self._first = _Lap(cursor, self._pools(source, cursor))
        self._latest = self._first
        self.rest = RowCount(self._first.pools, -cursor.row)
        """The rows that are left of the first lap."""
        self.whole_lap = self._lap(1).pools
        self._lap_rows = RowCount(self.whole_lap)

    def _seeds(self, cursor: Cursor, *more: int) -> tuple[int, ...] | None:
        return None if self._seed is None else (self._seed, cursor.key, cursor.lap, *more)

    def _pools(self, source: str | None, cursor: Cursor) -> list[Pool]:
        """A lap's pools. The shards that a later version added come after the others, which so keep their order."""
        found: list[tuple[Rows, Array]] = []
        for first, stop in zip((0, *cursor.shards), cursor.shards, strict=False):
            if cursor.joint and source and not first:
                found += self._leftovers(source, cursor.joint)
            else:
                rows, seeds = self._cut(source, range(first, stop)), self._seeds(cursor, *[first] * bool(first))
                found += ((rows, each) for each in order.pools(np.flatnonzero(rows.least), seeds, cursor.pool_shards))
        return [Pool(rows, shards, self._seeds(cursor, index)) for index, (rows, shards) in enumerate(found)]

    def _leftovers(self, source: str, joint: Cursor) -> Iterator[tuple[Rows, Array]]:
        pools = self._pools(None, joint)[joint.pool :]
        used = _Used(pools[0], joint.row)
        leftovers = {rows: Leftovers(rows, source, used) for rows in {pool.rows for pool in pools}}
        return ((leftovers[pool.rows], pool.shards) for pool in pools)

    def _lap(self, ahead: int) -> _Lap:
        if not ahead:
            return self._first
        if (lap := self._latest).cursor.lap != self.cursor.lap + ahead:
            cursor = next_lap(self.cursor, ahead)
            lap = self._latest = _Lap(cursor, self._pools(self.source, cursor))
        return lap

    def _find(self, place: int) -> tuple[int, int, int]:
        """For a place: how many laps ahead it is, the index of its pool in that lap, and where the pool starts."""
        ahead, within = 0, place
        if (beyond := place - self.rest.up_to(place + 1)) >= 0:
            laps, within = divmod(beyond, self._lap_rows.up_to(beyond + 1))
            ahead = laps + 1
        index, first = self._lap(ahead).find(within)
        return ahead, index, place - within + first

    def locate(self, places: Array) -> Iterator[tuple[slice, Pool, Array]]:
        """For ascending places: each run of them that lies in one pool, that pool, and their places in it."""
        at = 0
        while at < len(places):
            ahead, index, first = self._find(int(places[at]))
            pool = self._lap(ahead).pools[index]
            stop = int(places.searchsorted(first + pool.size))
            yield slice(at, stop), pool, places[at:stop] - first
            at = stop

    def pool_after(self, place: int) -> Pool:
        """The pool that follows the one which holds a place."""
        ahead, index, _ = self._find(place)
        pools = self._lap(ahead).pools
        return pools[index + 1] if index + 1 < len(pools) else self._lap(ahead + 1).pools[0]

    def cursor_after(self, used: int) -> Cursor:
        """Where the stream stands after so many rows. It stays in the lap of the last, which a refresh may extend."""
        if not used:
            return self.cursor
        ahead, index, first = self._find(used - 1)
        cursor = self._lap(ahead).cursor
        return msgspec.structs.replace(cursor, pool=cursor.pool + index, row=used - first)


def next_lap(cursor: Cursor, ahead: int = 1) -> Cursor:
    """The start of a later lap."""
    return Cursor(key=cursor.key, pool_shards=cursor.pool_shards, shards=cursor.shards[-1:], lap=cursor.lap + ahead)
