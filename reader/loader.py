"""Loaders. All ranks share one order of rows, and each step divides the next rows among them."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np

from tokenmill.reader import order
from tokenmill.reader.batches import Assembler, Batch
from tokenmill.reader.dataset import Dataset, SplitReader
from tokenmill.reader.rows import Packs, Rows, Stretch, WholePacks, Windows, WordPacks
from tokenmill.reader.word_batches import WordAssembler
from tokenmill.schemas.errors import UsageError, counted, listed, suggestion
from tokenmill.schemas.keys import Array, groups
from tokenmill.schemas.recipe import TRAIN, VALIDATION
from tokenmill.schemas.stored_recipe import differences

Packing = Literal["concatenate", "documents", "whole", "words"]
# The order is worked out for about this many rows at a time, since a few cost as much as many.
_PLANNED_ROWS = 8192
_NO_PLAN: tuple[int, Array] = (0, np.empty((0, 0, 0)))


def _whole(name: str, value: Any, least: int, below: int = 2**63) -> int:
    if not isinstance(value, int | np.integer) or not least <= operator.index(value) < below:
        limit = f"from {least} to {below - 1}" if below < 2**63 else f"of at least {least}"
        raise UsageError(f"{name} must be a whole number {limit}, not {value!r}.")
    return int(value)


class Loader:
    """Batches for training. A loop over it goes on from where the last loop, or a loaded state, left off.

    Args:
        dataset: The dataset to read.
        split: The split's name.
        sequence_length: Tokens in a row.
        batch_size: Rows in each rank's batch.
        packing: "concatenate" cuts rows from the documents end to end. "documents" packs whole documents into rows
            and pads the rest; it cuts only those that are longer than a row. "whole" cuts no conversation or, in a
            split without any, no document. "words" is "documents" for a word stream, and its rows count words. The
            default is "whole" if the split has conversations, and else "concatenate".
        skip_long: With "whole", leave out the documents that are longer than a row. Otherwise they are an error.
        seed: Decides the order of rows. None keeps the stored order.
        epochs: With "per_loop", each loop is one epoch, in a new order. With a number, one loop runs through that
            many, and a further loop raises a UsageError. With None, the loop never ends.
        weights: Each source's share of the rows. Each source then repeats at its own rate, and an epoch is as many
            rows as those sources have in all.
        rank: This process's index, from 0.
        world_size: How many processes share the rows.

    Raises:
        DatasetError: The dataset has no such split.
        UsageError: An argument is out of range, or the split is empty.
    """

    _finds_sources = False

    def __init__(
        self,
        dataset: Dataset,
        split: str = TRAIN,
        *,
        sequence_length: int,
        batch_size: int,
        packing: Packing | None = None,
        skip_long: bool = False,
        seed: int | None = 0,
        epochs: int | Literal["per_loop"] | None = "per_loop",
        weights: Mapping[str, float] | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.dataset, self.split = dataset, dataset[split]
        conversations = self.split.entry.sources.keys() & dataset.manifest.conversation_sources
        if packing is None:
            packing = "whole" if conversations else "concatenate"
        kinds: dict[str, Callable[[SplitReader, int, str | None], Rows]] = {
            "concatenate": Windows,
            "documents": Packs,
            "whole": partial(WholePacks, uncut=conversations or set(self.split.entry.sources)),
            "words": WordPacks,
        }
        if packing not in kinds:
            raise UsageError(f'packing must be "concatenate", "documents", "whole" or "words", not {packing!r}.')
        self.sources = sorted(self.split.entry.sources)
        """The names that a batch's `source_ids` stand for."""
        length = self._length = _whole("sequence_length", sequence_length, 2 if packing == "words" else 1)
        self._assembler = (
            WordAssembler(dataset, split, length)
            if packing == "words"
            else Assembler(dataset, split, length, packed=packing != "concatenate", find_sources=self._finds_sources)
        )
        self._batch_size, self._world_size = _whole("batch_size", batch_size, 1), _whole("world_size", world_size, 1)
        self._rank = _whole("rank", rank, 0, self._world_size)
        self._seed = None if seed is None else _whole("seed", seed, 0)
        self._per_loop = epochs == "per_loop"
        epochs = None if epochs is None else _whole("epochs", 1 if self._per_loop else epochs, 1)
        if not self.split.entry.tokens:
            raise UsageError(f'split "{split}" is empty, so there is nothing to load.')
        shares = None if weights is None else self._shares(weights)
        self._units = list(shares.values()) if shares else [1]
        self._source_ids = np.array([self.sources.index(name) for name in shares]) if shares else None
        names: list[str | None] = [*shares] if shares else [None]
        self._streams = [kinds[packing](self.split, length, name) for name in names]
        self.skipped_documents = self._check_left_out(skip_long)
        """How many documents `skip_long` leaves out."""
        self.rows_per_epoch = sum(int(stream.counts.sum()) for stream in self._streams)
        """Over all ranks."""
        self._end = None if epochs is None else epochs * self.rows_per_epoch
        self._settings = {
            "order": order.ORDER,
            "fingerprint": dataset.manifest.fingerprint,
            "split": split,
            "sequence_length": length,
            "packing": packing,
            "seed": self._seed,
            "weights": shares,
        }
        self._version, self._position = dataset.manifest.version, 0
        # A loaded state may have no batch left. The first loop then ends at once, as the interrupted one would have.
        self._resuming = False
        self._planned = _NO_PLAN

    def _check_left_out(self, allowed: bool) -> int:
        sizes = [size for stream in self._streams for size in stream.left_out]
        if sizes and not (allowed and all(stream.counts.any() for stream in self._streams)):
            skipping = "" if allowed or self._finds_sources else " leave them out with skip_long=True,"
            raise UsageError(
                f'split "{self.split.name}" has {counted(len(sizes), "document")} of more than {self._length:,} tokens,'
                f' and packing="whole" cuts none. Raise sequence_length to {max(sizes):,},{skipping} or cut them with '
                'packing="documents".'
            )
        return len(sizes)

    def _shares(self, weights: Mapping[str, float]) -> dict[str, int]:
        for name, weight in weights.items():
            if name not in self.sources:
                hint = suggestion(str(name), self.sources) or f" It has {listed(self.sources)}."
                raise UsageError(f'split "{self.split.name}" has no source "{name}".{hint}')
            if not isinstance(weight, int | float | np.number) or not 0 <= float(weight) < math.inf:
                raise UsageError(f'the weight of "{name}" must be a number of at least 0, not {weight!r}.')
        if absent := [name for name in self.sources if name not in weights]:
            raise UsageError(f"weights does not name {listed(absent)}. Give a weight of 0 to leave a source out.")
        names = [name for name in self.sources if weights[name]]
        if not names:
            raise UsageError("every weight is 0, so there is nothing to load.")
        return dict(zip(names, order.weight_units([float(weights[name]) for name in names]), strict=True))

    @property
    def steps(self) -> int | None:
        """How many batches are left for this loop, which is the same on every rank. None if there is no end."""
        return None if self._end is None else max(-((self._position - self._end) // self._step_rows), 0)

    @property
    def epoch(self) -> int:
        """The epoch that the loader is in, from 0. A run of N loops has `range(loader.epoch, N)` left."""
        if self._per_loop and self._end is not None:
            return self._end // self.rows_per_epoch - 1
        return self._rows_used // self.rows_per_epoch

    @property
    def _rows_used(self) -> int:
        return self._position if self._end is None else min(self._position, self._end)

    @property
    def _step_rows(self) -> int:
        return self._batch_size * self._world_size

    def __iter__(self) -> Iterator[Batch]:
        return self.track(self._upcoming())

    def _upcoming(self) -> Iterator[Batch]:
        while self.steps != 0:
            yield self.batch(0)

    def track(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Keep the loader's position while worker processes make its batches.

        Args:
            batches: An iterable that starts the workers, and yields their `share`s of the batches in turn.

        Yields:
            The same batches. Each counts as used, and the epoch ends after the last, as in a loop over the loader.

        Raises:
            UsageError: The loader was given `epochs`, and has used them all.
        """
        if self.steps == 0 and not self._resuming:
            self.next_epoch()
        for batch in batches:
            self.advance()
            yield batch
        self._resuming = False
        if self._per_loop:
            self.next_epoch()

    def next_epoch(self) -> None:
        """Go to the start of the next epoch, as the end of a loop does. Raises UsageError if `epochs` was given."""
        if not self._per_loop:
            raise UsageError(
                "this loader was given `epochs`, so it serves one loop, which runs through them all. Leave `epochs` "
                "out to get a new epoch from each loop."
            )
        self._go_to((self.epoch + 1) * self.rows_per_epoch, self.epoch + 1)

    def _go_to(self, position: int, epoch: int) -> None:
        self._position, self._resuming, self._planned = position, False, _NO_PLAN
        if self._per_loop:
            self._end = (epoch + 1) * self.rows_per_epoch

    def share(self, worker: int, workers: int) -> Iterator[Batch]:
        """Return one worker process's part of the remaining batches, without advancing the loader.

        Args:
            worker: The worker's index, from 0.
            workers: How many workers this rank has.

        Returns:
            Every `workers`th batch, starting with the `worker`th.

        Raises:
            UsageError: No batch is left, or `worker` is out of range.
        """
        worker = _whole("worker", worker, 0, _whole("workers", workers, 1))
        if self.steps == 0 and not self._resuming:
            cure = "Call next_epoch() after each epoch" if self._per_loop else "Raise epochs"
            raise UsageError(f"this loader has no batch left to share. {cure}.")
        steps = itertools.count(worker, workers) if self.steps is None else range(worker, self.steps, workers)
        position = self._position
        return (self._batch_at(position + step * self._step_rows) for step in steps)

    def batch(self, ahead: int) -> Batch:
        """Return this rank's batch `ahead` steps from now, without advancing. Past the end it is all filler rows."""
        return self._batch_at(self._position + _whole("ahead", ahead, 0) * self._step_rows)

    def advance(self, steps: int = 1) -> None:
        """Move on by `steps` batches. Call it after using batches from `batch` or `share`."""
        self._position += _whole("steps", steps, 0) * self._step_rows
        self._resuming &= not steps

    def state_dict(self) -> dict[str, Any]:
        """Return the position as plain JSON values, for a checkpoint. It is equal on all ranks after equal steps."""
        settings = dict(self._settings)
        return {"rows": self._rows_used, "epoch": self.epoch, "version": self._version, "settings": settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume with the row after the last one that was used.

        Args:
            state: What `state_dict` returned. The batch size, ranks, workers and `epochs` may have changed since.

        Raises:
            UsageError: The state is from another dataset, version or order of rows, or lies beyond `epochs`.
        """
        if not isinstance(state, Mapping) or not {"rows", "version", "settings"} <= state.keys():
            raise UsageError("this is not a loader's state. Pass what its state_dict() returned.")
        if found := list(differences(state["settings"], self._settings)):
            other_data = any(line.startswith("fingerprint") for line in found)
            cure = f"Open the dataset with version={state['version']}" if other_data else "Use the same settings"
            raise UsageError(f"the state is from another order of rows: {listed(found, 5)}. {cure}, or start afresh.")
        rows = _whole("the state's rows", state["rows"], 0)
        if not self._per_loop and self._end is not None and rows > self._end:
            raise UsageError(f"the state is {rows:,} rows in, and this loader ends at {self._end:,}. Raise epochs.")
        # Between two epochs, only "epoch" tells whether the loop had ended. A state without it is still in that loop.
        earliest = max(rows - 1, 0) // self.rows_per_epoch
        epoch = _whole("the state's epoch", state.get("epoch", earliest), earliest, rows // self.rows_per_epoch + 1)
        self._go_to(rows, epoch)
        self._resuming = True

    def _batch_at(self, position: int) -> Batch:
        first, plan = self._planned
        step, skew = divmod(position - first, self._step_rows)
        if skew or not 0 <= step < len(plan):
            step, plan = 0, self._plan(position)
            self._planned = position, plan
        rows: list[tuple[list[Stretch], int]] = [
            self._streams[stream].stretches(shard, index) if place >= 0 else ([], 0)
            for place, stream, shard, index in plan[step].tolist()
        ]
        sources = None if self._source_ids is None else self._source_ids[plan[step, :, 1]]
        return self._assembler.assemble(rows, plan[step, :, 0].copy(), sources)

    def _plan(self, position: int) -> Array:
        """For this rank's rows of the next steps: the place, the stream, the shard and the index in it."""
        steps = np.arange(-(-_PLANNED_ROWS // self._batch_size))[:, None] * self._step_rows
        places = (position + steps + self._rank * self._batch_size + np.arange(self._batch_size)).ravel()
        real = np.arange(len(places)) if self._end is None else np.flatnonzero(places < self._end)
        plan = np.zeros((len(places), 4), np.int64)
        plan[:, 0] = -1
        streams, before = order.blend(places[real], self._units)
        plan[real, 0], plan[real, 1] = places[real], streams
        pool_shards = max(order.POOL_SHARDS // len(self._streams), 2)
        for stream, chosen in groups(streams):
            seeds = None if self._seed is None else (self._seed, stream)
            found = order.locate(before[chosen], self._streams[stream].counts, seeds, pool_shards)
            plan[real[chosen], 2], plan[real[chosen], 3] = found
        return plan.reshape(-1, self._batch_size, 4)


class EvalLoader(Loader):
    """Batches for evaluation. Each loop yields every label of a split once, in `len(loader)` steps on every rank.

    Args:
        dataset: The dataset to read.
        split: The split's name.
        sequence_length: Tokens in a row.
        batch_size: Rows in each rank's batch. Filler rows complete the last step.
        packing: As for `Loader`.
        rank: This process's index, from 0.
        world_size: How many processes share the rows.
        max_steps: The most steps that the caller will take. It is only checked, and never shortens the pass.

    Raises:
        DatasetError: The dataset has no such split.
        UsageError: An argument is out of range, the split is empty, or it needs more than `max_steps`.
    """

    _finds_sources = True

    def __init__(
        self,
        dataset: Dataset,
        split: str = VALIDATION,
        *,
        sequence_length: int,
        batch_size: int,
        packing: Packing | None = None,
        rank: int = 0,
        world_size: int = 1,
        max_steps: int | None = None,
    ) -> None:
        super().__init__(
            dataset,
            split,
            sequence_length=sequence_length,
            batch_size=batch_size,
            packing=packing,
            seed=None,
            epochs=1,
            rank=rank,
            world_size=world_size,
        )
        if max_steps is not None and _whole("max_steps", max_steps, 0) < len(self):
            raise UsageError(
                f'max_steps={max_steps} would leave part of split "{split}" unscored. Its {self.rows_per_epoch:,} rows '
                f"need {len(self)} steps, in batches of {batch_size} on {world_size} ranks."
            )

    def __len__(self) -> int:
        return -(-self.rows_per_epoch // self._step_rows)

    def __iter__(self) -> Iterator[Batch]:
        return self.share(0, 1)

    def documents_in(self, rows: Array) -> Array:
        """Find the document of each input of a batch.

        Args:
            rows: The batch's `rows`.

        Returns:
            Indices into the split, in the shape of the batch's `segment_ids`. Those on padding mean nothing.
        """
        (stream,), rows, length = self._streams, np.asarray(rows), self._length
        found, real = np.zeros((len(rows), length + 1), np.int64), np.flatnonzero(rows >= 0)
        for at, *place in zip(real, *order.locate(rows[real], stream.counts, None, order.POOL_SHARDS), strict=True):
            column = 0
            for shard, start, size in stream.stretches(*map(int, place))[0]:
                within = stream.offsets(shard).searchsorted(np.arange(start, start + size), "right") - 1
                found[at, column : column + size] = self.split.before(shard, "documents") + within
                column += size
        return found[:, :-1]

    def advance(self, steps: int = 1) -> None:
        """An evaluation keeps no position."""
