"""A run is a sequence of legs. In each leg, fixed streams take turns in fixed shares, on one version of each dataset.

A *place* is the index of a row in the whole run. A stream gives the rows of one source or dataset, a pool of shards at
a time, and its cursor says how far it has got.

When the phase, the weights, the data or the documents to skip change, the run starts a new leg from the cursors at
which the last leg ended. A saved state holds all legs so far, so any row of the run can be found again.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from tokenmill.reader import order
from tokenmill.reader.corpus import Corpora, StreamName
from tokenmill.reader.layout import Span
from tokenmill.reader.mixing import Mix
from tokenmill.reader.pools import ENDLESS, Pool, RowCount
from tokenmill.reader.streams import Cursor, Stream
from tokenmill.reader.used import Used
from tokenmill.schemas.keys import Array, groups
from tokenmill.schemas.settings import Count


class Progress(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the rows before some place have used up."""

    cursors: list[tuple[StreamName, Cursor]] = []
    """A cursor for each stream that the run has had."""
    epoch: Count = 0
    """The epoch of the last row used."""
    epoch_start: Count = 0
    drawn: list[tuple[StreamName, int]] = []
    """How many rows of each stream that epoch has had."""


class Leg(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A stretch of a run in which nothing changes. It is part of a loader's saved state."""

    start: Count
    """The place of the leg's first row."""
    progress: Progress
    """The progress at `start`."""
    data: dict[str, Span]
    """For each dataset, all shards of the version that the leg reads."""
    mix: Mix
    turns_start: Count
    """The place at which the streams began to alternate in this mix's shares. It may lie before `start`."""
    owed: list[Count] | None = None
    """The number of rows that each stream must give from `turns_start` to the end of the epoch.

    It is set only if the leg finishes an epoch with `repeats`, and then replaces `mix.units` as the shares.
    """
    skipped: list[str] = []
    """The hashes of the documents that are skipped from this leg on."""

    @property
    def stop(self) -> int | None:
        """The place at which the leg ends if nothing changes before, or None if it has no end."""
        return self.mix.stop if self.owed is None else self.turns_start + sum(self.owed)


class Draw(NamedTuple):
    """Some rows that one stream takes from one pool."""

    rows: Array
    """Ascending indices into the places that were asked for."""
    stream: StreamName
    pool: Pool
    slots: Array
    next_pool: Pool | None
    """The pool that the stream will need next. It is set only in the stream's last draw."""


class Turns:
    """The order of a leg's rows: which stream fills each place, and where the epochs end.

    `used` gives what a stream's lap must leave out of the documents that have come back.
    """

    def __init__(
        self, corpora: Corpora, seed: int | None, leg: Leg, used: Callable[[StreamName, int], Used | None]
    ) -> None:
        self._leg = leg
        cursors = dict(leg.progress.cursors)
        self._streams = [
            Stream(
                corpora[name.dataset],
                name.source,
                seed,
                cursors[name],
                leg.data[name.dataset],
                used(name, cursors[name].lap),
            )
            for name in leg.mix.streams
        ]
        self._units = leg.mix.units if leg.owed is None else leg.owed
        self._filled_at_start = self._filled(leg.start)
        if leg.mix.epoch_rows:
            self._epoch_rows = RowCount((), leg.mix.epoch_rows)
        else:
            self._epoch_rows = RowCount(pool for stream in self._streams for pool in stream.whole_lap)

    def _filled(self, place: int) -> list[int]:
        """Return how many of the places from `turns_start` to this one each stream fills."""
        return order.filled(place - self._leg.turns_start, self._units)

    def epoch_rows(self, limit: int = ENDLESS) -> int:
        """Return the rows of a whole epoch, or `limit` if that is less. A low limit may save reading tables."""
        return max(self._epoch_rows.up_to(limit), 1)

    def _first_end(self, limit: int) -> int:
        """Return the end of the epoch in which the leg starts.

        Counting stops at `limit`, so a result of `limit` or more means only that the epoch does not end before it.
        """
        leg = self._leg
        mix = self._leg.mix
        if leg.owed is not None:
            return leg.turns_start + sum(leg.owed)
        if mix.stop is not None:  # An epoch goes on through all phases.
            return limit
        is_one_lap = len(mix.streams) == 1 and mix.streams[0].source is None and not (mix.start or mix.epoch_rows)
        if is_one_lap:
            return leg.start + self._streams[0].rest.up_to(limit - leg.start)
        start = max(leg.progress.epoch_start, mix.start)
        return max(leg.start, start + self.epoch_rows(limit - start))

    def end_of(self, epoch: int, limit: int = ENDLESS) -> int:
        """Return the place after an epoch's last row if the leg were to go on, or `limit` if that is less."""
        end = self._first_end(limit)
        later_epochs = epoch - self._leg.progress.epoch
        if later_epochs and end < limit:
            end += later_epochs * self.epoch_rows(order.divided_up(limit - end, later_epochs))
        return min(end, limit)

    def epoch_at(self, place: int) -> tuple[int, int]:
        """Return the epoch that holds a place, and the place at which that epoch starts."""
        progress = self._leg.progress
        beyond = place - self._first_end(place + 1)
        if beyond < 0:
            return progress.epoch, progress.epoch_start
        whole_epochs, within = divmod(beyond, self.epoch_rows(beyond + 1))
        return progress.epoch + 1 + whole_epochs, place - within

    def progress_at(self, place: int) -> Progress:
        """Return the progress once all rows before a place are used."""
        leg = self._leg
        if place == leg.start:
            return leg.progress
        epoch, epoch_start = self.epoch_at(place - 1)
        filled = self._filled(place)
        filled_before_epoch = self._filled(max(epoch_start, leg.start))
        cursors = dict(leg.progress.cursors)
        drawn = dict(leg.progress.drawn) if epoch == leg.progress.epoch else {}
        for index, name in enumerate(leg.mix.streams):
            cursors[name] = self._streams[index].cursor_after(filled[index] - self._filled_at_start[index])
            drawn[name] = drawn.get(name, 0) + filled[index] - filled_before_epoch[index]
        return Progress(cursors=list(cursors.items()), epoch=epoch, epoch_start=epoch_start, drawn=list(drawn.items()))

    def draws(self, places: Array) -> Iterator[Draw]:
        """Find the rows at these ascending places."""
        streams, filled_before = order.blend(places - self._leg.turns_start, self._units)
        for index, rows in groups(streams):
            stream = self._streams[index]
            own_places = filled_before[rows] - self._filled_at_start[index]
            for chosen, pool, slots in stream.locate(own_places):
                next_pool = stream.pool_after(int(own_places[-1])) if chosen.stop == len(rows) else None
                yield Draw(rows[chosen], self._leg.mix.streams[index], pool, slots, next_pool)
