"""Makes the batches at some places of a schedule, for a loader and for its rows by index."""

from collections.abc import Collection
from typing import Any

import numpy as np

from tokenmill.reader.batches import Assembler, Batch, Step, steps_of
from tokenmill.reader.dataset import Dataset
from tokenmill.reader.packing import Packing
from tokenmill.reader.schedule import Plan, Schedule
from tokenmill.reader.shard_arrays import CacheOptions, open_arrays
from tokenmill.reader.word_batches import WordAssembler
from tokenmill.schemas.keys import Array

# Batches are planned about this many rows at a time, since a few cost as much as many.
_PLANNED_ROWS = 8192


class BatchMaker:
    """Makes batches of a schedule's rows. It plans many at a time, and has the shards that they need fetched ahead."""

    def __init__(
        self,
        dataset: Dataset,
        split: str,
        length: int,
        packing: Packing,
        fields: Collection[str],
        cache_dir: str | None,
        cache_bytes: int | None,
    ) -> None:
        self._length, self._sources = length, sorted(dataset[split].entry.sources)
        self.shard_count = dataset[split].entry.shard_count
        self._assembler = (
            WordAssembler(dataset, split, length, fields)
            if packing == "words"
            else Assembler(dataset, split, length, fields, packed=packing != "concatenate")
        )
        self.arrays = open_arrays(dataset, split, self._assembler.arrays, CacheOptions(cache_dir, cache_bytes))
        self.forget()

    def forget(self) -> None:
        """Drop the planned batches."""
        self.positions: dict[int, int] = {}
        """For each planned batch's position, its index."""
        self._steps: list[Step] = []
        self._pools: list[tuple[int, Array]] = []
        """For each pool, the last of these batches that needs it, and its shards."""
        self._expected_until = -1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"positions": {}, "_steps": []}

    def steps_to_plan(self, batch_size: int) -> int:
        """The plans start small and grow, so that the first batch waits for no more shards than its own."""
        return min(max(4 * len(self._steps), 1), -(-_PLANNED_ROWS // batch_size))

    def plan(self, schedule: Schedule, places: Array, positions: list[int]) -> None:
        """Plan a batch for each line of `places`, to be asked for by its position."""
        self._steps, plan = self._steps_of(schedule, places)
        self.positions = {position: index for index, position in enumerate(positions)}
        self._pools, self._expected_until = [(last // places.shape[1], shards) for last, shards in plan.pools], -1

    def planned(self, position: int) -> Batch:
        """Return the batch of one of the `positions`."""
        index = self.positions[position]
        if index > self._expected_until and (pools := [pool for pool in self._pools if pool[0] >= index]):
            self.arrays.expect(shard for _, shards in pools for shard in shards.tolist())
            self._expected_until = min(last for last, _ in pools)
        return self._assemble(self._steps[index])

    def unplanned(self, schedule: Schedule, places: Array) -> Batch:
        """Return the batch of these ascending places. Several threads may call this at once."""
        (step,), _ = self._steps_of(schedule, places[None])
        return self._assemble(step)

    def _assemble(self, step: Step) -> Batch:
        self.arrays.checks.raise_if_failed()
        try:
            return self._assembler.assemble(step, self.arrays)
        except (IndexError, ValueError):
            # Arrays that do not fit each other are damaged, and their checks name the file.
            self.arrays.checks.wait()
            raise

    def _steps_of(self, schedule: Schedule, places: Array) -> tuple[list[Step], Plan]:
        plan, sources = schedule.plan(places[places >= 0]), None  # Filler rows, which are -1, come last.
        if names := [stream.source for stream in schedule.streams if stream.source is not None]:
            sources = np.zeros_like(places)
            sources[places >= 0] = np.array([self._sources.index(name) for name in names])[plan.streams]
        return steps_of(plan.stretches, places, sources, self._length), plan
