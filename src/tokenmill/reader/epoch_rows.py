"""An epoch's rows by index, for PyTorch's samplers and for Grain."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill.reader.batch_maker import BatchMaker
from tokenmill.reader.schedule import Schedule
from tokenmill.reader.shard_arrays import MOST_EXPECTED_SHARDS
from tokenmill.schemas.keys import Array

# Only the sampler knows when its epoch ends. So a process waits for its files' checks once it has served the share of
# an epoch that it would have among this many.
_MOST_PROCESSES = 4096


class EpochRows:
    """One epoch's rows, with a length and an index. Get them from `Loader.rows`.

    A row is a dict of a batch's fields, each without the batch's axis. An index out of range raises an IndexError.
    """

    def __init__(self, schedule: Schedule, maker: BatchMaker, places: range, settings: Mapping[str, Any]) -> None:
        self._schedule, self._maker, self._places, self._settings = schedule, copy.copy(maker), places, settings
        self._maker.arrays = copy.copy(maker.arrays)  # The loader expects other shards.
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
            # A sampler may ask for any row at any time, so only a split that can be fetched whole is cached.
            self._process, shards = os.getpid(), self._maker.shard_count
            self._maker.arrays.expect(range(shards if shards <= MOST_EXPECTED_SHARDS else 0))
        batch = self._maker.unplanned(self._schedule, places)._asdict()
        if self._served > len(self) // _MOST_PROCESSES or self._served + len(places) >= len(self):
            self._maker.arrays.checks.wait()
        self._served += len(places)
        return [{name: values[line] for name, values in batch.items() if values is not None} for line in lines]

    def __repr__(self) -> str:
        """Grain stores this with its checkpoints, and compares it when it resumes."""
        return f"EpochRows({self._places}, {self._settings})"
