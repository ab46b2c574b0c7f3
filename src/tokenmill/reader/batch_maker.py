"""Makes the batches at some places of a schedule, for a loader and for its rows by index."""

import copy
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenmill.reader.batch_plans import BatchPlan, plan_batches
from tokenmill.reader.batches import Assembler, Batch, BatchFormat
from tokenmill.reader.corpus import Corpora, source_names
from tokenmill.reader.order import divided_up
from tokenmill.reader.pieces import readable_stretches
from tokenmill.reader.pools import ENDLESS, Pool
from tokenmill.reader.schedule import Located, Schedule
from tokenmill.reader.shard_arrays import MOST_EXPECTED_SHARDS, CacheOptions, open_arrays
from tokenmill.reader.stretches import by_row
from tokenmill.reader.word_batches import WordAssembler
from tokenmill.schemas.keys import Array

# Batches are planned about this many rows at a time, since planning a few rows costs as much as planning many.
_PLANNED_ROWS = 8192


class _Part(NamedTuple):
    """The rows that one dataset gives to a batch."""

    dataset: str
    lines: Array
    """Which of the batch's rows they are."""
    plan: BatchPlan


class _Need(NamedTuple):
    """Shards that planned batches read."""

    last_batch: int
    dataset: str
    shards: list[int]


class BatchMaker:
    """Makes batches of a schedule's rows. It plans many at a time, and has the shards that they need fetched ahead."""

    def __init__(self, corpora: Corpora, fields: Collection[str], cache: CacheOptions) -> None:
        self._corpora = corpora
        self._length = next(iter(corpora.values())).length
        self._source_ids = {stream: index for index, stream in enumerate(source_names(corpora))}
        has_wide_lengths = any(corpus.split.sizes.has_wide_lengths for corpus in corpora.values())
        form = BatchFormat(self._length, fields, has_wide_lengths)
        self._assemblers = {name: self._assembler_for(name, form) for name in corpora}
        self._arrays = {
            name: open_arrays(corpus.dataset, corpus.split.name, self._assemblers[name].arrays, cache)
            for name, corpus in corpora.items()
        }
        self.forget()

    def _assembler_for(self, name: str, form: BatchFormat) -> Assembler | WordAssembler:
        corpus = self._corpora[name]
        ids = {str(stream.source): index for stream, index in self._source_ids.items() if stream.dataset == name}
        if corpus.packing == "words":
            return WordAssembler(corpus.dataset, corpus.split.name, form, ids)
        return Assembler(corpus.dataset, corpus.split.name, form, ids, packed=corpus.packing != "concatenate")

    def forget(self) -> None:
        """Drop the planned batches."""
        self.positions: dict[int, int] = {}
        """For each planned batch's position, its index."""
        self._batches: list[list[_Part]] = []
        self._needs: list[_Need] = []
        self._expected_until = -1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"positions": {}, "_batches": []}

    def independent_copy(self) -> "BatchMaker":
        """Return a maker that fetches shards of its own."""
        maker = copy.copy(self)
        maker._arrays = {name: copy.copy(arrays) for name, arrays in self._arrays.items()}
        return maker

    def expect_any_row(self) -> None:
        """Prepare for rows in any order. Only a split that can be fetched whole is then cached."""
        for name, arrays in self._arrays.items():
            count = self._corpora[name].split.entry.shard_count
            arrays.expect(range(count) if count <= MOST_EXPECTED_SHARDS else ())

    def wait_for_checks(self) -> None:
        """Raise a DatasetError unless every file that this process has read matches its checksum."""
        for arrays in self._arrays.values():
            arrays.checks.wait()

    def batches_to_plan(self, batch_size: int) -> int:
        """The plans start small and grow, so that the first batch waits for no more shards than its own."""
        return min(max(4 * len(self._batches), 1), divided_up(_PLANNED_ROWS, batch_size))

    def plan(self, schedule: Schedule, places: Array, positions: Sequence[int]) -> None:
        """Plan a batch for each line of `places`, to be asked for by its position. A filler row's place is -1."""
        rows = np.flatnonzero(places >= 0)
        found = list(schedule.locate(places.ravel()[rows]))
        self._batches = self._parts_of(found, places, rows)
        self.positions = {position: index for index, position in enumerate(positions)}
        self._expected_until = -1
        # The pools come in the order in which they are needed, and then the ones that follow them.
        draws = sorted((located.draw for located in found), key=lambda draw: draw.rows[0])
        self._needs = []
        for draw in draws:
            last_batch = ENDLESS if draw.next_pool else int(rows[draw.rows[-1]]) // places.shape[1]
            self._needs.append(_Need(last_batch, draw.stream.dataset, _current_shards(draw.pool)))
        for draw in draws:
            if draw.next_pool:
                self._needs.append(_Need(ENDLESS, draw.stream.dataset, _current_shards(draw.next_pool)))

    def planned(self, position: int) -> Batch:
        """Return the batch of one of the `positions`."""
        index = self.positions[position]
        if index > self._expected_until:
            needs = [need for need in self._needs if need.last_batch >= index]
            for name in {need.dataset for need in needs}:
                self._arrays[name].expect(shard for need in needs if need.dataset == name for shard in need.shards)
            self._expected_until = min((need.last_batch for need in needs), default=ENDLESS)
        return self._assemble(self._batches[index])

    def unplanned(self, schedule: Schedule, places: Array) -> Batch:
        """Return the batch of these ascending places. Several threads may call this at once."""
        rows = np.flatnonzero(places >= 0)
        (parts,) = self._parts_of(list(schedule.locate(places[rows])), places[None], rows)
        return self._assemble(parts)

    def _parts_of(self, found: Sequence[Located], places: Array, rows: Array) -> list[list[_Part]]:
        """Divide each batch among the datasets. `rows` are the flat indices of the places that were located."""
        names = list(self._corpora)
        # Filler rows go to the first dataset.
        owners = np.zeros(places.size, np.int64)
        sources = np.full(places.size, -1)
        tables: dict[str, list[Array]] = {name: [] for name in names}
        for draw, stretches, _, skipped in found:
            owners[rows[draw.rows]] = names.index(draw.stream.dataset)
            sources[rows[draw.rows]] = self._source_ids.get(draw.stream, -1)
            edition = self._corpora[draw.stream.dataset].editions.whole.edition
            readable = readable_stretches(draw.pool.rows, stretches, edition, skipped, draw.pool.used)
            tables[draw.stream.dataset].append(readable)
        joint = {located.draw.stream.dataset for located in found if located.draw.stream.source is None}
        batch_count, batch_size = places.shape
        batches: list[list[_Part]] = [[] for _ in range(batch_count)]
        for index, name in enumerate(names):
            is_own = owners == index
            own = np.flatnonzero(is_own)
            stretches = by_row(tables[name])
            stretches["row"] = (np.cumsum(is_own) - 1)[rows[stretches["row"]]]
            starts = own.searchsorted(np.arange(batch_count + 1) * batch_size)
            own_sources = None if name in joint else sources[own]
            plans = plan_batches(stretches, places.ravel()[own], own_sources, starts, self._length)
            for parts, plan, is_own_line in zip(batches, plans, is_own.reshape(places.shape), strict=True):
                if len(plan.places):
                    parts.append(_Part(name, is_own_line, plan))
        return batches

    def _assemble(self, parts: Sequence[_Part]) -> Batch:
        if len(parts) == 1:
            return self._assemble_part(parts[0])
        batches = [self._assemble_part(part) for part in parts]
        batch_size = len(parts[0].lines)
        fields: list[Array | None] = []
        for arrays in zip(*batches, strict=True):
            if arrays[0] is None:
                fields.append(None)
                continue
            merged = np.empty((batch_size, *arrays[0].shape[1:]), arrays[0].dtype)
            for part, values in zip(parts, arrays, strict=True):
                merged[part.lines] = values
            fields.append(merged)
        return Batch._make(fields)

    def _assemble_part(self, part: _Part) -> Batch:
        arrays = self._arrays[part.dataset]
        arrays.checks.raise_if_failed()
        try:
            return self._assemblers[part.dataset].assemble(part.plan, arrays)
        except (IndexError, ValueError):
            # Arrays that do not fit each other are damaged, and their checks name the file.
            arrays.checks.wait()
            raise


def _current_shards(pool: Pool) -> list[int]:
    shards = pool.rows.layout.current[pool.shards]
    found: list[int] = shards[shards >= 0].tolist()
    return found
