"""A stream goes through one source's rows, or through those of all of a dataset's sources, lap after lap.

Each lap puts the shards in a new order and takes them a pool at a time. A lap keeps the rows that it began with,
whatever later versions do: shards that they add come at its end, and documents that they remove leave gaps. So
does what the lap has used of documents that have come back in the added shards (see `returns.py`).
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokenmill.reader import order
from tokenmill.reader.corpus import Corpus
from tokenmill.reader.layout import Span
from tokenmill.reader.pools import COUNTING, Pool, RowCount
from tokenmill.reader.rows import Leftovers, Rows
from tokenmill.reader.used import Used
from tokenmill.schemas.keys import Array
from tokenmill.schemas.settings import Count, Positive


class Cursor(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a stream stands. It is part of a loader's saved state."""

    key: Count
    """Seeds the stream's order, together with the loader's seed."""
    pool_shards: Positive
    spans: Annotated[tuple[Span, ...], msgspec.Meta(min_length=1)]
    """The shards with which the lap began, and then those that each later version added."""
    lap: Count = 0
    pool: Count = 0
    slot: Count = 0
    """How many of that pool's slots are used."""
    joint: "Cursor | None" = None
    """If the source got a stream of its own during this lap: where the stream of all sources stood then. The rows
    which that stream had not used take the place of the first span's."""

    @property
    def is_unused(self) -> bool:
        return not (self.pool or self.slot or self.joint)

    def later_lap(self, whole: Span, ahead: int = 1) -> "Cursor":
        """Return the start of a later lap, which goes through these shards."""
        return Cursor(key=self.key, pool_shards=self.pool_shards, spans=(whole,), lap=self.lap + ahead)


def lap_pools(
    corpus: Corpus, source: str | None, seed: int | None, cursor: Cursor, edition: int, used: Used | None = None
) -> list[Pool]:
    """Return all pools of a cursor's lap. Each span is shuffled by itself, so a new one leaves the others' order."""

    def seeds(*more: int) -> tuple[int, ...] | None:
        return None if seed is None else (seed, cursor.key, cursor.lap, *more)

    parts: list[tuple[Rows, Array]] = []
    spans = cursor.spans
    if cursor.joint and source is not None:
        joint_pools = lap_pools(corpus, None, seed, cursor.joint, edition)
        parts += _leftovers(source, joint_pools, cursor.joint)
        spans = spans[1:]
    for span in spans:
        rows = corpus.rows(source, span)
        span_seeds = seeds(span.first) if span.first else seeds()
        parts += [(rows, shards) for shards in order.pools(np.flatnonzero(rows.least), span_seeds, cursor.pool_shards)]
    return [Pool(rows, shards, seeds(index), edition, used) for index, (rows, shards) in enumerate(parts)]


def _leftovers(source: str, joint_pools: list[Pool], joint: Cursor) -> list[tuple[Rows, Array]]:
    begun, *untouched = joint_pools[joint.pool :]
    whole_rows = {rows: Leftovers(rows, source, {}) for rows in {pool.rows for pool in untouched}}
    first = Leftovers(begun.rows, source, begun.rows_before(joint.slot))
    return [(first, begun.shards), *((whole_rows[pool.rows], pool.shards) for pool in untouched)]


class _Lap:
    """The pools of a lap, from a cursor's pool on. Places count from the cursor."""

    def __init__(self, cursor: Cursor, pools: list[Pool]) -> None:
        self.cursor = cursor
        self.pools = pools[cursor.pool :]
        self.used = self.pools[0].places_before(cursor.slot) if self.pools else 0
        """How many places of the first pool lie before the cursor."""
        self._pool_starts = [-self.used]

    def find(self, place: int) -> tuple[int, int]:
        """Return the index of the pool that holds a place, and the place's index in that pool."""
        with COUNTING:
            starts = self._pool_starts
            while starts[-1] <= place:
                starts.append(starts[-1] + self.pools[len(starts) - 1].size)
            index = bisect_right(starts, place) - 1
            return index, place - starts[index]


class _Found(NamedTuple):
    """Where one of a stream's places lies."""

    laps_ahead: int
    pool: int
    place_in_pool: int


class Stream:
    """The endless rows of a source from a cursor on. Places count from the cursor.

    Args:
        corpus: Gives the rows.
        source: The source, or None for all sources together.
        seed: Seeds the order. None keeps the stored order.
        cursor: Where the stream starts.
        whole: All shards of the version that is being read. Later laps go through these.
        used: What the first lap leaves out, since it has used that before the documents left and came back.
    """

    def __init__(
        self, corpus: Corpus, source: str | None, seed: int | None, cursor: Cursor, whole: Span, used: Used | None
    ) -> None:
        self._corpus = corpus
        self._source = source
        self._seed = seed
        self._cursor = cursor
        self._whole = whole
        self._first_lap = _Lap(cursor, self._pools(cursor, used))
        self._latest_lap = self._first_lap
        self.rest = RowCount(self._first_lap.pools, -self._first_lap.used)
        """The rows that are left of the first lap."""
        self.whole_lap = self._lap(1).pools
        self._lap_rows = RowCount(self.whole_lap)

    def _pools(self, cursor: Cursor, used: Used | None = None) -> list[Pool]:
        return lap_pools(self._corpus, self._source, self._seed, cursor, self._whole.edition, used)

    def _lap(self, ahead: int) -> _Lap:
        if not ahead:
            return self._first_lap
        lap = self._latest_lap
        if lap.cursor.lap != self._cursor.lap + ahead:
            cursor = self._cursor.later_lap(self._whole, ahead)
            lap = _Lap(cursor, self._pools(cursor))
            self._latest_lap = lap
        return lap

    def _find(self, place: int) -> _Found:
        rest = self.rest.up_to(place + 1)
        if place < rest:
            return _Found(0, *self._first_lap.find(place))
        beyond = place - rest
        whole_laps, place_in_lap = divmod(beyond, self._lap_rows.up_to(beyond + 1))
        return _Found(whole_laps + 1, *self._lap(whole_laps + 1).find(place_in_lap))

    def locate(self, places: Array) -> Iterator[tuple[slice, Pool, Array]]:
        """For ascending places, yield each run of them that lies in one pool, that pool, and their slots in it."""
        start = 0
        while start < len(places):
            found = self._find(int(places[start]))
            pool = self._lap(found.laps_ahead).pools[found.pool]
            pool_start = int(places[start]) - found.place_in_pool
            stop = int(places.searchsorted(pool_start + pool.size))
            yield slice(start, stop), pool, pool.slots(places[start:stop] - pool_start)
            start = stop

    def pool_after(self, place: int) -> Pool:
        """Return the pool that follows the one which holds a place."""
        found = self._find(place)
        pools = self._lap(found.laps_ahead).pools
        if found.pool + 1 < len(pools):
            return pools[found.pool + 1]
        return self._lap(found.laps_ahead + 1).pools[0]

    def cursor_after(self, used: int) -> Cursor:
        """Return the cursor after so many rows. It stays in the last row's lap, which a refresh may yet extend."""
        if not used:
            return self._cursor
        last = self._find(used - 1)
        lap = self._lap(last.laps_ahead)
        (slot,) = lap.pools[last.pool].slots(np.array([last.place_in_pool])).tolist()
        return replace(lap.cursor, pool=lap.cursor.pool + last.pool, slot=slot + 1)
