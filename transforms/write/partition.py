"""Partition: send each row of a part to train, to its held-out split or to the ledger, and count them by file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import apache_beam as beam
import msgspec
import numpy as np

from tokenmill.schemas.keys import Array, Purpose, seeded_keys
from tokenmill.schemas.part import DocumentRefs, Part
from tokenmill.schemas.plan import PieceTally
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.tables import column
from tokenmill.stages.registry import DELIBERATE
from tokenmill.storage.work.parts import rows_of
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.select.deduplicate import first_rows
from tokenmill.transforms.select.hold_out import HeldOut
from tokenmill.transforms.write.dropped import Drops


@dataclass(frozen=True)
class PartTally:
    """What the commit needs to know of a part, or of all the parts of a unit."""

    position: int
    rows: int
    pieces: list[PieceTally]
    by_file: Array
    """For each file: its number; its train documents, tokens and bytes; its rows and bytes dropped on purpose."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle is slow with a struct for each of many files."""
        return _unpack, (self.position, self.rows, msgspec.msgpack.encode(self.pieces), self.by_file)


def _unpack(position: int, rows: int, pieces: bytes, by_file: Array) -> PartTally:
    return PartTally(position, rows, msgspec.msgpack.decode(pieces, type=list[PieceTally]), by_file)


@transform
def PartitionRows(
    parts: PCollection[Part], held_out: PCollection[HeldOut], shuffle_seed: int | None
) -> tuple[
    PCollection[DocumentRefs], PCollection[tuple[str, DocumentRefs]], PCollection[Drops], PCollection[PartTally]
]:
    """Gives the train documents, the newly held-out ones by split, the dropped rows, and each unit's counts."""
    partition = beam.FlatMap(_partition, beam.pvalue.AsSingleton(held_out), shuffle_seed)
    outputs = parts | partition.with_outputs("train", "held_out", "dropped", main="tallies")
    return outputs.train, outputs.held_out, outputs.dropped, outputs.tallies | beam.GroupByKey() | beam.Map(unit_tally)


def unit_tally(group: tuple[int, Iterable[PartTally]]) -> PartTally:
    """One worker commits. It has room for a tally of each unit, whose number is bounded, but not of each part."""
    parts = sorted(group[1], key=attrgetter("position"))
    pieces = [piece for part in parts for piece in part.pieces]
    by_file = _sum_by_file(np.concatenate([part.by_file for part in parts]))
    return PartTally(parts[0].position, sum(part.rows for part in parts), pieces, by_file)


def _sum_by_file(rows: Array) -> Array:
    """Add up consecutive rows that have the same file number in their first column."""
    firsts = np.flatnonzero(np.diff(rows[:, 0], prepend=-1))
    return np.column_stack([rows[firsts, 0], np.add.reduceat(rows[:, 1:], firsts)])


def _partition(part: Part, held_out: HeldOut, shuffle_seed: int | None) -> Iterator[Any]:
    table, status = rows_of(part)
    position, tokens, hashes = part.origin.position, column(table, "tokens"), column(table, "hash")

    train = np.flatnonzero(status == Status.TRAIN)
    if len(train):
        keys = None if shuffle_seed is None else seeded_keys(hashes[train], Purpose.SHUFFLE, shuffle_seed)
        yield beam.pvalue.TaggedOutput("train", DocumentRefs.of(position, part.segment, train, tokens[train], keys))

    ranks, rows = held_out.in_part(part)
    if len(ranks) and not held_out.frozen:
        splits = held_out.table["split"].take(ranks).to_numpy()
        for name in dict.fromkeys(splits):
            chosen = splits == name
            refs = DocumentRefs.of(position, part.segment, rows[chosen], tokens[rows[chosen]], ranks[chosen])
            yield beam.pvalue.TaggedOutput("held_out", (name, refs))

    if (status >= Status.BAD_ROW).any():
        yield beam.pvalue.TaggedOutput("dropped", Drops(position, part.segment, status, part.causes))

    # Of many rows that have become one error page, all but one are lost, although they are dropped as duplicates.
    excluded = np.isin(status, list(DELIBERATE)) & (status != Status.DUPLICATE)
    if (duplicates := status == Status.DUPLICATE).any():
        excluded[first_rows(hashes, duplicates)] = True
    trains, sizes = status == Status.TRAIN, column(table, "text_bytes")
    rows = np.column_stack(
        [part.file_numbers(table), trains, tokens * trains, sizes * trains, excluded, sizes * excluded]
    )
    yield part.origin.unit, PartTally(position, len(table), part.origin.tallies or [], _sum_by_file(rows))
