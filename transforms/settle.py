"""Settle: apply the last reasons for a drop, and send each row of a part to where its fate puts it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from tokenmill.schemas.errors import InputError
from tokenmill.schemas.keys import Array, Purpose, seeded_keys
from tokenmill.schemas.part import Part, Run
from tokenmill.schemas.plan import PieceTally
from tokenmill.schemas.tables import Fate, column
from tokenmill.storage.parts import rows_of
from tokenmill.transforms.deduplicate import first_rows
from tokenmill.transforms.dropped import Drops
from tokenmill.transforms.grouping import GroupByKey, PCollection
from tokenmill.transforms.hold_out import HeldOut


class DropUnusable(beam.PTransform):
    """Parts → Parts in which train documents without tokens, and lossy ones if asked, are marked."""

    def __init__(self, lossy: str = "keep", *, eos: bool = False) -> None:
        super().__init__()
        self._lossy, self._eos = lossy, eos

    def expand(self, parts: PCollection) -> PCollection:
        return parts | beam.Map(drop_unusable, self._lossy, self._eos)


def drop_unusable(part: Part, lossy: str, eos: bool) -> Part:
    table, fate = rows_of(part)
    tokenless, inexact = column(table, "tokens") == 1 + eos, ~column(table, "exact")
    for row in np.flatnonzero(tokenless & (fate == Fate.HELD_OUT))[:1]:
        raise InputError(
            f"{_place(table, row)} is held out, and this tokenizer gives it no token. Dropping it would make the "
            "held-out texts depend on the tokenizer: remove it from the source, or choose another --split-seed."
        )
    fate[tokenless & (fate == Fate.TRAIN)] = Fate.NO_TOKENS
    if lossy == "drop":
        fate[inexact & (fate == Fate.TRAIN)] = Fate.LOSSY
    elif lossy == "fail":
        for row in np.flatnonzero(inexact & (fate <= Fate.HELD_OUT))[:1]:
            raise InputError(
                f"{_place(table, row)} is lossy: its tokens do not spell its text. `tokenmill check-tokenizer` "
                "shows what is lost. To go on, give --lossy keep or --lossy drop."
            )
    return replace(part, fate=fate)


def _place(table: pa.Table, row: int) -> str:
    (record,) = table.select(["source", "file", "row", "hash"]).slice(row, 1).to_pylist()
    if record["file"] is None:
        return f"the text with hash {record['hash'].hex()}"
    return f'row {record["row"]} of {record["file"]} in source "{record["source"]}"'


# A row that is dropped for one of these reasons is sound, and is left out on purpose. A refresh counts it as no loss.
EXCLUDED = (Fate.HELD_OUT_COPY, Fate.DUPLICATE, Fate.LOSSY, Fate.OVER_BUDGET)


@dataclass(frozen=True)
class PartTally:
    """What the commit needs to know of a part, or of all the parts of a unit."""

    position: int
    rows: int
    pieces: list[PieceTally]
    by_file: Array
    """For each file, in order: its number; its train documents, tokens and bytes; its excluded rows and their bytes."""


class Settle(beam.PTransform):
    """Parts → `train` Runs, `held_out` (split, Run), `dropped` Drops and `tallies`."""

    def __init__(self, held_out: PCollection, shuffle_seed: int | None = None) -> None:
        super().__init__()
        self._held_out, self._seed = held_out, shuffle_seed

    def expand(self, parts: PCollection) -> Any:
        settle = beam.FlatMap(_settle, beam.pvalue.AsSingleton(self._held_out), self._seed)
        outputs = parts | settle.with_outputs("train", "held_out", "dropped", main="tallies")
        tallies = outputs.tallies | GroupByKey() | beam.Map(unit_tally)
        return {name: outputs[name] for name in ("train", "held_out", "dropped")} | {"tallies": tallies}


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


def _settle(part: Part, held_out: HeldOut, shuffle_seed: int | None) -> Iterator[object]:
    table, fate = rows_of(part)
    position, tokens, hashes = part.origin.position, column(table, "tokens"), column(table, "hash")

    train = np.flatnonzero(fate == Fate.TRAIN)
    if len(train):
        keys = None if shuffle_seed is None else seeded_keys(hashes[train], Purpose.SHUFFLE, shuffle_seed)
        yield beam.pvalue.TaggedOutput("train", Run.of(position, part.segment, train, tokens[train], keys))

    ranks, rows = held_out.in_part(part)
    if len(ranks) and not held_out.frozen:
        splits = held_out.table["split"].take(ranks).to_numpy()
        for name in dict.fromkeys(splits):
            chosen = splits == name
            run = Run.of(position, part.segment, rows[chosen], tokens[rows[chosen]], ranks[chosen])
            yield beam.pvalue.TaggedOutput("held_out", (name, run))

    if (fate >= Fate.BAD_ROW).any():
        yield beam.pvalue.TaggedOutput("dropped", Drops(position, part.segment, fate))

    # Of many rows that have become one error page, all but one are lost, although they are dropped as duplicates.
    excluded = np.isin(fate, EXCLUDED) & (fate != Fate.DUPLICATE)
    if (duplicates := fate == Fate.DUPLICATE).any():
        excluded[first_rows(hashes, duplicates)] = True
    trains, sizes = fate == Fate.TRAIN, column(table, "text_bytes")
    rows = np.column_stack(
        [part.file_numbers(table), trains, tokens * trains, sizes * trains, excluded, sizes * excluded]
    )
    yield part.origin.unit, PartTally(position, len(table), part.origin.tallies or [], _sum_by_file(rows))
