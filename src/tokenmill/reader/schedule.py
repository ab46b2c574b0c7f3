"""The order of rows that all ranks share: which stream fills each place, and where the epochs end."""

from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tokenmill.reader import order
from tokenmill.reader.rows import by_row
from tokenmill.reader.streams import ENDLESS, Cursor, Cutter, RowCount, Stream
from tokenmill.schemas.keys import Array, groups
from tokenmill.schemas.settings import Count


class Mix(NamedTuple):
    """How the sources share the rows."""

    units: dict[str, int]
    """Of each sum of these places, so many go to each source."""
    repeats: Mapping[str, float] = {}
    """How often an epoch has each source, if that is what the units come from."""
    epoch_rows: int = 0
    """The rows of such an epoch."""


class Progress(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that a schedule needs to go on after some rows. It is part of a loader's saved state."""

    cursors: list[tuple[str | None, Cursor]]
    """For each source that has had a stream, or for None, the stream of all."""
    since: Count = 0
    """The place from which the streams have taken turns as they do now."""
    epoch: Count = 0
    """The epoch of the last row used."""
    epoch_start: Count = 0
    drawn: dict[str, int] = {}
    """How many rows of each source that epoch has had."""
    owed: dict[str, Count] | None = None
    """After a change during an epoch with `repeats`: each source's rows from `since` to the end of that epoch."""


class Plan(NamedTuple):
    """What some rows consist of."""

    stretches: Array
    streams: Array
    """For each row, the index of its stream."""
    pools: list[tuple[int, Array]]
    """The pools in the order in which they are needed, and then the next ones: each one's last row, and its shards."""


class Schedule:
    """The rows from the place `first` on.

    Args:
        cut: Gives the rows.
        seed: Seeds the streams. None keeps the stored order.
        mix: None for one stream of all sources.
        first: How many rows have been used.
        progress: Where those have left the streams. It has a cursor for each stream that `mix` needs.
    """

    def __init__(self, cut: Cutter, seed: int | None, mix: Mix | None, first: int, progress: Progress) -> None:
        self._first, self._progress = first, progress
        cursors = dict(progress.cursors)
        sources: list[str | None] = [*mix.units] if mix else [None]
        self.streams = [Stream(cut, source, seed, cursors[source]) for source in sources]
        self._units, self._is_mixed = list(mix.units.values()) if mix else [1], bool(mix)
        self._owed = [progress.owed[source] for source in mix.units] if mix and progress.owed is not None else None
        self._before = self._filled(first)
        self._epoch_rows = RowCount(pool for stream in self.streams for pool in stream.whole_lap)
        if mix and mix.repeats:
            self._epoch_rows = RowCount((), mix.epoch_rows)

    def _filled(self, place: int) -> list[int]:
        """How many of the places from `since` to this one each stream fills."""
        places, owed = place - self._progress.since, self._owed or [0] * len(self._units)
        if places < sum(owed):
            return order.filled(places, owed)
        return [first + more for first, more in zip(owed, order.filled(places - sum(owed), self._units), strict=True)]

    def _blend(self, places: Array) -> tuple[Array, Array]:
        """For ascending places: the stream that fills each, and how many it has filled before, from `since` on."""
        places, owed = places - self._progress.since, self._owed or [0] * len(self._units)
        early, late = np.split(places, [places.searchsorted(sum(owed))])
        (first, first_before), (streams, before) = order.blend(early, owed), order.blend(late - sum(owed), self._units)
        return np.concatenate([first, streams]), np.concatenate([first_before, before + np.take(owed, streams)])

    def epoch_rows(self, limit: int = ENDLESS) -> int:
        """The rows of an epoch, or `limit` if that is less. A low limit saves reading the shards' tables."""
        return max(self._epoch_rows.up_to(limit), 1)

    def end_of(self, epoch: int, limit: int = ENDLESS) -> int:
        """The place after an epoch's last row, or `limit` if that is less."""
        start, later = self._progress.epoch_start, epoch - self._progress.epoch
        if later < 0:
            return min(start, limit)
        # A change of weights or data during an epoch changes its length, and no earlier one's.
        if self._owed is not None:
            end = self._progress.since + sum(self._owed)
        elif self._is_mixed:
            end = max(self._first, start + self.epoch_rows(limit - start))
        else:
            end = self._first + self.streams[0].rest.up_to(limit - self._first)
        if later and end < limit:
            end += later * self.epoch_rows(-((end - limit) // later))
        return min(end, limit)

    def epoch_at(self, place: int) -> tuple[int, int]:
        """The epoch that holds a place, and the place at which it starts."""
        epoch = self._progress.epoch
        if (beyond := place - self.end_of(epoch, place + 1)) < 0:
            return epoch, self._progress.epoch_start
        later, within = divmod(beyond, self.epoch_rows(beyond + 1))
        return epoch + 1 + later, place - within

    def progress_at(self, place: int) -> Progress:
        """The progress once all rows before a place are used."""
        if place == self._first:
            return self._progress
        cursors, used = dict(self._progress.cursors), self._filled(place)
        for stream, count, before in zip(self.streams, used, self._before, strict=True):
            cursors[stream.source] = stream.cursor_after(count - before)
        epoch, start = self.epoch_at(place - 1)
        drawn = dict(self._progress.drawn) if epoch == self._progress.epoch else {}
        for stream, count, before in zip(self.streams, used, self._filled(max(start, self._first)), strict=True):
            if stream.source is not None:
                drawn[stream.source] = drawn.get(stream.source, 0) + count - before
        progress = replace(self._progress, cursors=list(cursors.items()), epoch=epoch, epoch_start=start, drawn=drawn)
        if self._owed is not None and epoch > self._progress.epoch:
            return replace(progress, since=self._progress.since + sum(self._owed), owed=None)
        return progress

    def plan(self, places: Array) -> Plan:
        """Find the rows at these ascending places."""
        streams, before = self._blend(places)
        tables, pools, later = [], {}, []
        for index, rows in groups(streams):
            stream, own = self.streams[index], before[rows] - self._before[index]
            for chosen, pool, within in stream.locate(own):
                tables.append(pool.rows.stretches(*pool.locate(within)))
                tables[-1]["row"] = rows[chosen][tables[-1]["row"]]
                # The stream's last pool goes on after these rows.
                last = len(places) if chosen.stop == len(rows) else int(rows[chosen.stop - 1])
                pools[int(rows[chosen.start])] = (last, pool.shards)
            later.append((len(places), stream.pool_after(int(own[-1])).shards))
        return Plan(by_row(tables), streams, [pools[first] for first in sorted(pools)] + later)


def fresh_cursors(mix: Mix | None, shards: int) -> dict[str | None, Cursor]:
    """The cursors of a run that starts on a split of so many shards."""
    sources: list[str | None] = [*mix.units] if mix else [None]
    pool_shards = max(order.POOL_SHARDS // len(sources), 2)
    return {name: Cursor(key=key, pool_shards=pool_shards, shards=(shards,)) for key, name in enumerate(sources)}
