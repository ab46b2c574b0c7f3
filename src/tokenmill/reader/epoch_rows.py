"""An epoch's rows by index, for PyTorch's samplers and for Grain."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill.reader.batch_maker import BatchMaker
from tokenmill.reader.schedule import Schedule
from tokenmill.reader.steps import Steps
from tokenmill.schemas.keys import Array

# A process must see its files' checks pass before an epoch ends, but only the sampler knows when that is. So it waits
# for them after serving 1/_MOST_PROCESSES of an epoch, its share in the largest expected job.
_MOST_PROCESSES = 4096


class EpochRows:
    """One epoch's rows, with a length and an index. Get them from `Loader.rows`.

    A row is a dict of a batch's fields, each without the batch's axis. An index out of range raises an IndexError.
    """

    def __init__(
        self, schedule: Schedule, steps: Steps, maker: BatchMaker, places: range, settings: Mapping[str, Any]
    ) -> None:
        self._schedule = schedule
        self._steps = steps
        self._maker = maker.independent_copy()
        self._places = places
        self._settings = settings
        self._process: int | None = None
        self._served = 0

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> dict[str, Array]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Array]]:
        """PyTorch's DataLoader calls this for a whole batch, which is much faster than a row at a time."""
        places, lines = np.unique([self._places[index] for index in indices], return_inverse=True)
        if not len(places):
            return []
        if self._process != os.getpid():
            self._process = os.getpid()
            self._maker.expect_any_row()
        batch = self._maker.unplanned(self._schedule, self._steps.without_skipped(places))._asdict()
        if self._served > len(self) // _MOST_PROCESSES or self._served + len(places) >= len(self):
            self._maker.wait_for_checks()
        self._served += len(places)
        return [{name: values[line] for name, values in batch.items() if values is not None} for line in lines]

    def __repr__(self) -> str:
        """Grain stores this with its checkpoints, and compares it when it resumes."""
        return f"EpochRows({self._places}, {self._settings})"
