"""Numbers a run's steps, whatever the batch size and the ranks were at the time, and passes over skipped ones."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tokenmill.reader.order import divided_up
from tokenmill.reader.pools import ENDLESS
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.keys import Array
from tokenmill.schemas.settings import Count, Positive

LoopEnd = Callable[[int], int]
"""Returns the place at which the current loop ends, or the given limit if that is less."""


class Pace(NamedTuple):
    """From this step and place on, each step takes the next rows for all ranks. It is part of a saved state."""

    step: Count
    place: Count
    batch_size: Positive
    world_size: Positive

    @property
    def step_rows(self) -> int:
        return self.batch_size * self.world_size

    def place_of(self, step: int) -> int:
        return self.place + (step - self.step) * self.step_rows

    def steps_before(self, place: int) -> int:
        """Return how many steps of the run start before a place."""
        return self.step + divided_up(place - self.place, self.step_rows)


class Skip(NamedTuple):
    """Consecutive steps that are skipped. Their rows stay skipped if the ranks change. It is part of a saved state."""

    first_step: Count
    stop_step: Count
    start: Count
    stop: Count


class Steps:
    """A run's paces so far, and its skips."""

    def __init__(self, paces: Sequence[Pace], skips: Sequence[Skip] = ()) -> None:
        self.paces = list(paces)
        self.skips = sorted(skips, key=lambda skip: skip.start)

    @property
    def pace(self) -> Pace:
        return self.paces[-1]

    def set_pace(self, pace: Pace) -> None:
        """Go on at this pace, and note it unless the last one gives the same steps."""
        if not self.paces or pace != self.pace._replace(step=pace.step, place=self.pace.place_of(pace.step)):
            self.paces.append(pace)

    def pace_of(self, step: int) -> tuple[Pace, int | None]:
        """Return the pace that holds for a step, and the place at which the next pace starts, if there is one."""
        index = bisect_right(self.paces, step, key=lambda pace: pace.step) - 1
        return self.paces[index], self.paces[index + 1].place if index + 1 < len(self.paces) else None

    def places_of(self, step: int, loop_end: LoopEnd, loop_rows: Callable[[], int] | None) -> tuple[Pace, range]:
        """Return the pace at a step, and the places of all ranks' rows without the filler rows.

        Args:
            step: A step that is behind or still to come.
            loop_end: Gives the end of the current loop.
            loop_rows: Gives the rows of each later loop. It is None if the run has only one.
        """
        pace, end = self.pace_of(step)
        if pace.place_of(step + 1) >= ENDLESS:
            raise UsageError(f"step {step:,} lies beyond the end of any run.")
        if end is None:
            end = loop_end(pace.place_of(step + 1))
            if loop_rows and pace.place_of(step) >= end:
                # The step lies in a later loop, and each of those starts with a step of its own.
                rows = loop_rows()
                loops, within = divmod(step - pace.steps_before(end), divided_up(rows, pace.step_rows))
                pace = pace._replace(step=step - within, place=end + loops * rows)
                end = pace.place + rows
        return pace, range(pace.place_of(step), min(pace.place_of(step + 1), end))

    def skip(self, steps: Iterable[int], place_of: Callable[[int], int]) -> None:
        """Skip these ascending steps, unless they are skipped already. `place_of` gives a step's first place."""
        runs: list[list[int]] = []
        for step in steps:
            if any(skip.first_step <= step < skip.stop_step for skip in self.skips):
                continue
            if runs and runs[-1][1] == step:
                runs[-1][1] = step + 1
            else:
                runs.append([step, step + 1])
        self.skips += [Skip(first, stop, place_of(first), place_of(stop)) for first, stop in runs]
        self.skips.sort(key=lambda skip: skip.start)

    def _skipped_places(self) -> list[range]:
        merged: list[range] = []
        for skip in self.skips:
            if merged and skip.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, skip.stop))
            else:
                merged.append(range(skip.start, skip.stop))
        return merged

    def _gaps(self, place: int, loop_end: LoopEnd) -> list[range]:
        """Return the loop's steps that have only skipped rows, counted from the step that starts at a place."""
        step_rows = self.pace.step_rows
        gaps = []
        for skipped in self._skipped_places():
            if skipped.stop <= place:
                continue
            first = max(divided_up(skipped.start - place, step_rows), 0)
            end = loop_end(skipped.stop + 1)
            # The loop's last step may be short.
            stop = divided_up(end - place, step_rows) if end <= skipped.stop else (skipped.stop - place) // step_rows
            if first < stop:
                gaps.append(range(first, stop))
        return gaps

    def starts_of(self, place: int, batches: Sequence[int], loop_end: LoopEnd) -> list[int]:
        """Return the first places of some batches, which count from the step that starts at `place`."""
        steps = batches
        for gap in self._gaps(place, loop_end):
            steps = [step + len(gap) if step >= gap.start else step for step in steps]
        step_rows = self.pace.step_rows
        return [place + step * step_rows for step in steps]

    def batches_left(self, place: int, end: int) -> int:
        """Return how many batches there are from a place to the end of the loop."""
        steps = max(divided_up(end - place, self.pace.step_rows), 0)
        return steps - sum(map(len, self._gaps(place, lambda limit: min(end, limit))))

    def without_skipped(self, places: Array) -> Array:
        """Return the places, with -1 for each that is skipped."""
        for skipped in self._skipped_places():
            places = np.where((skipped.start <= places) & (places < skipped.stop), -1, places)
        return places
