"""Loaders. All ranks share one order of rows, and each step divides the next rows among them."""

import itertools
import operator
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from tokenmill.reader import order, states
from tokenmill.reader.batch_maker import BatchMaker
from tokenmill.reader.batches import Batch
from tokenmill.reader.dataset import Dataset
from tokenmill.reader.epoch_rows import EpochRows
from tokenmill.reader.mixing import Weights, mix_of, repeated
from tokenmill.reader.packing import Packing, RowCutter, default_packing, wanted_fields
from tokenmill.reader.schedule import Progress, Schedule, fresh_cursors
from tokenmill.reader.streams import ENDLESS
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.settings import plain
from tokenmill.schemas.splits import TRAIN


def whole_number(name: str, value: Any, least: int, below: int = 2**63) -> int:
    """Return an argument as an int, or raise a UsageError that names it."""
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
            rows as those sources have in all. By default, train has the recipe's weights or repeats. None has neither.
        fields: The names of the batch's fields that are needed. Fewer are faster.
        rank: This process's index, from 0.
        world_size: How many processes share the rows.
        cache_dir: For a remote dataset: the local folder in which a machine's processes share its files.
        cache_bytes: How large that folder may grow. With 0, each row is read by range.

    Raises:
        DatasetError: The dataset has no such split.
        UsageError: An argument is out of range, or the split is empty.
    """

    _can_skip = True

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
        weights: Weights = "recipe",
        fields: Collection[str] | None = None,
        rank: int = 0,
        world_size: int = 1,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
    ) -> None:
        self.dataset, self.split = dataset, dataset[split]
        self.sources = sorted(self.split.entry.sources)
        """The names that a batch's `source_ids` stand for."""
        packing = default_packing(dataset, self.split) if packing is None else packing
        length = whole_number("sequence_length", sequence_length, 2 if packing == "words" else 1)
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._step_rows = self._batch_size * whole_number("world_size", world_size, 1)
        self._rank = whole_number("rank", rank, 0, world_size)
        self._seed = None if seed is None else whole_number("seed", seed, 0)
        self._per_loop = epochs == "per_loop"
        self._last_epoch = None if epochs is None else whole_number("epochs", 1 if self._per_loop else epochs, 1) - 1
        """The epoch after which this loop ends."""
        if not self.split.entry.tokens:
            raise UsageError(f'split "{split}" is empty, so there is nothing to load.')
        self._cut = RowCutter(dataset, split, length, packing)
        self._mix = mix_of(dataset, self.split, weights, self._cut)
        cache_dir = None if cache_dir is None else os.path.abspath(os.path.expanduser(cache_dir))
        cache_bytes = None if cache_bytes is None else whole_number("cache_bytes", cache_bytes, 0)
        fields = wanted_fields(fields, dataset, self.split, has_sources=bool(self._mix) or packing == "words")
        self._maker = BatchMaker(dataset, split, length, packing, fields, cache_dir, cache_bytes)
        start = Progress(cursors=list(fresh_cursors(self._mix, self.split.entry.shard_count).items()))
        self.skipped_documents = self._cut.check_left_out(dict(start.cursors), skip_long, self._can_skip)
        """How many documents `skip_long` leaves out."""
        self._schedule = self._from_start = Schedule(self._cut, self._seed, self._mix, 0, start)
        self._settings = {
            "order": order.ORDER,
            "fingerprint": dataset.manifest.fingerprint,
            "split": split,
            "sequence_length": length,
            "packing": packing,
            "seed": self._seed,
            "weights": self._mix and self._mix.units,
        }
        self._position = 0
        self._epoch_end = 0
        # A loaded state may have no batch left. The first loop then ends at once, as the interrupted one would have.
        self._resuming = False

    @property
    def rows_per_epoch(self) -> int:
        """Over all ranks. For packed rows, asking for this or for `steps` reads the table of every shard."""
        return self._schedule.epoch_rows()

    @property
    def steps(self) -> int | None:
        """How many batches are left for this loop, which is the same on every rank. None if there is no end."""
        return None if self._last_epoch is None else max(-((self._position - self._end()) // self._step_rows), 0)

    @property
    def epoch(self) -> int:
        """The epoch that the loader is in, from 0. A run of N loops has `range(loader.epoch, N)` left."""
        if self._per_loop and self._last_epoch is not None:
            return self._last_epoch
        return self._schedule.epoch_at(self._end(self._position))[0]

    def _end(self, limit: int = ENDLESS) -> int:
        """The place at which this loop ends, or `limit` if that is less."""
        return limit if self._last_epoch is None else self._schedule.end_of(self._last_epoch, limit)

    def _has_rows_at(self, position: int) -> bool:
        return position in self._maker.positions or self._end(position + 1) > position

    def __iter__(self) -> Iterator[Batch]:
        return self.track(self._upcoming())

    def _upcoming(self) -> Iterator[Batch]:
        while self._has_rows_at(self._position):
            yield self._batch_at(self._position)

    def track(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Keep the loader's position while worker processes make its batches.

        Args:
            batches: An iterable that starts the workers, and yields their `share`s of the batches in turn.

        Yields:
            The same batches. Each counts as used, and the epoch ends after the last, as in a loop over the loader.

        Raises:
            UsageError: The loader was given `epochs`, and has used them all.
        """
        if not (self._resuming or self._has_rows_at(self._position)):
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
        self._position, self._last_epoch, self._resuming = self._end(), self.epoch + 1, False
        self._maker.forget()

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
        worker = whole_number("worker", worker, 0, whole_number("workers", workers, 1))
        if not (self._resuming or self._has_rows_at(self._position)):
            cure = "Call next_epoch() after each epoch" if self._per_loop else "Raise epochs"
            raise UsageError(f"this loader has no batch left to share. {cure}.")
        positions = itertools.count(self._position + worker * self._step_rows, workers * self._step_rows)
        return (self._batch_at(position, workers) for position in itertools.takewhile(self._has_rows_at, positions))

    def batch(self, ahead: int) -> Batch:
        """Return this rank's batch `ahead` steps from now, without advancing. Past the end it is all filler rows."""
        return self._batch_at(self._position + whole_number("ahead", ahead, 0) * self._step_rows)

    def advance(self, steps: int = 1) -> None:
        """Move on by `steps` batches. Call it after using batches from `batch` or `share`."""
        self._position += whole_number("steps", steps, 0) * self._step_rows
        self._resuming &= not steps

    def rows(self, epoch: int = 0) -> EpochRows:
        """Return all ranks' rows of an epoch as a sequence, for a sampler to draw from. No state affects it."""
        first = self._from_start.end_of(whole_number("epoch", epoch, 0) - 1)
        places = range(first, self._from_start.end_of(epoch))
        return EpochRows(self._from_start, self._maker, places, self._settings)

    def state_dict(self) -> dict[str, Any]:
        """Return the position as plain JSON values, for a checkpoint. It is equal on all ranks after equal steps."""
        rows, version = self._end(self._position), self.dataset.manifest.version
        progress = self._schedule.progress_at(rows)
        state = states.State(rows=rows, epoch=self.epoch, version=version, settings=self._settings, progress=progress)
        return dict(plain(state.sealed()))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume with the rows that have not been used.

        Args:
            state: What `state_dict` returned. The batch size, ranks, workers, `epochs` and `weights` may have changed
                since, and a refresh may have added files.

        Raises:
            UsageError: The state is from other data or another order of rows, or lies beyond `epochs`.
        """
        saved = states.parse_state(state, self._settings)
        progress, mix = states.saved_progress(saved, self.dataset, self.split, self._cut), self._mix
        if self._per_loop and (saved.epoch or 0) > progress.epoch:
            progress = states.after_the_loop(progress, saved.rows, self._seed, self._cut)
        if not mix and None not in dict(progress.cursors):
            # Sources that have had streams of their own keep them, since each has come another way.
            mix = repeated(self.split, dict.fromkeys(self.sources, 1), self._cut)
        if saved.settings != self._settings:
            progress = states.carried_over(progress, saved.rows, self.split, mix, self._seed, self._cut)
        schedule = Schedule(self._cut, self._seed, mix, saved.rows, progress)
        if self._per_loop:
            self._last_epoch = progress.epoch
        elif self._last_epoch is not None and (end := schedule.end_of(self._last_epoch, saved.rows)) < saved.rows:
            raise UsageError(f"the state is {saved.rows:,} rows in, and this loader ends at {end:,}. Raise epochs.")
        self._schedule, self._position, self._resuming = schedule, saved.rows, True
        self._maker.forget()

    def _batch_at(self, position: int, stride: int = 1) -> Batch:
        """This rank's batch of the step that starts at `position`. The caller takes every `stride`th step."""
        if position not in self._maker.positions:
            positions = position + np.arange(self._maker.steps_to_plan(self._batch_size)) * stride * self._step_rows
            places = positions[:, None] + self._rank * self._batch_size + np.arange(self._batch_size)
            end = self._end(int(places[-1, -1]) + 1)
            places[places >= end] = -1
            if position >= end:
                return self._maker.unplanned(self._schedule, places[0])
            self._maker.plan(self._schedule, places[positions < end], positions[positions < end].tolist())
            following = int(positions[-1]) + stride * self._step_rows
            self._epoch_end = self._schedule.end_of(self._schedule.epoch_at(position)[0], following + 1)
        batch = self._maker.planned(position)
        if position + stride * self._step_rows >= self._epoch_end:
            self._maker.arrays.checks.wait()
        return batch
