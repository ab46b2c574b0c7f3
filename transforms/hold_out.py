"""Hold out: choose the held-out documents by their texts alone, and keep every copy of them out of train."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.errors import InputError, counted
from tokenmill.schemas.keys import Array, among, groups
from tokenmill.schemas.manifest import QuotaResult
from tokenmill.schemas.part import Part
from tokenmill.schemas.recipe import Recipe, Split
from tokenmill.schemas.tables import HELD_OUT, HELD_OUT_IDS, Fate, column, table_of
from tokenmill.storage.parts import rows_of
from tokenmill.transforms.grouping import PCollection
from tokenmill.transforms.quotas import Choice, ChooseKeys, described, free_rows
from tokenmill.transforms.shortlist import Shortlist

# `position` and `index` name a part and a row in it, and are -1 for a document that this run did not read.
CANDIDATES = pa.schema(
    [*HELD_OUT, ("position", pa.int64()), ("index", pa.int64()), ("key", pa.uint64()), ("text_bytes", pa.int64())]
)


@dataclass
class HeldOut:
    """Every document ever held out, in the order of its split. This is a side input, so it must fit in memory."""

    table: pa.Table = field(default_factory=CANDIDATES.empty_table)
    frozen: bool = False
    """Whether an earlier version already stores these documents."""
    ids: pa.Table = field(default_factory=HELD_OUT_IDS.empty_table)
    quotas: list[QuotaResult] = field(default_factory=list)

    @cached_property
    def hashes(self) -> Array:
        return np.sort(column(self.table, "hash"))

    @cached_property
    def ids_by_source(self) -> dict[str, pa.Array]:
        sources, ids = self.ids["source"], self.ids["id"].combine_chunks()
        return {name: ids.filter(pc.equal(sources, name).combine_chunks()) for name in sources.unique().to_pylist()}

    def has_id_of(self, table: pa.Table) -> Array:
        """Which rows have an id under which their source has had a held-out text."""
        found = np.zeros(len(table), bool)
        for source in self.ids_by_source.keys() & set(table["source"].unique().to_pylist()):
            has_id = pc.is_in(table["id"], self.ids_by_source[source])
            found |= pc.and_(pc.equal(table["source"], source), has_id).to_numpy()
        return found

    @cached_property
    def _by_part(self) -> dict[int, Array]:
        return dict(groups(column(self.table, "position")))

    def in_part(self, part: Part) -> tuple[Array, Array]:
        """The part's held-out documents: their ranks in this table, and their rows in the part."""
        ranks = self._by_part.get(part.origin.position, np.empty(0, np.int64))
        return ranks, column(self.table, "index")[ranks]


def candidates(part: Part, rows: Array, split: str, keys: Array | None = None) -> pa.Table:
    table, _ = rows_of(part)
    columns = {
        "split": pa.repeat(split, len(rows)),
        "state": pa.repeat("present", len(rows)),
        "position": np.full(len(rows), part.origin.position),
        "index": rows,
        "key": np.zeros(len(rows), np.uint64) if keys is None else keys,
    }
    return table_of(CANDIDATES, columns, table.select(["hash", "source", "file", "row", "id", "text_bytes"]).take(rows))


Pool = tuple[list[pa.Table], int]
"""Candidates, and the number of documents that they were drawn from."""


class ChooseHeldOut(beam.PTransform):
    """Parts → one HeldOut. Each quota chooses among what the quotas before it left."""

    def __init__(self, recipe: Recipe, fanout: int = 1) -> None:
        super().__init__()
        self._recipe, self._fanout = recipe, fanout

    def expand(self, parts: PCollection) -> PCollection:
        recipe, chosen = self._recipe, parts.pipeline | beam.Create([HeldOut()])
        for number, split in enumerate(recipe.held_out()):
            name, sources = f"{split.name} {number}", [source.name for source in recipe.sources_of(split)]
            held, choices = HeldOut().hashes, []
            if number:
                held = beam.pvalue.AsSingleton(chosen | f"Held before {name}" >> beam.Map(_unavailable, split))
            if not (split.names_files or split.first):
                choices = beam.pvalue.AsList(parts | f"Keys {name}" >> ChooseKeys(recipe, split, held, self._fanout))
            pool = (
                parts
                | f"Nominate {name}" >> beam.FlatMap(_nominate, split, sources, recipe.split_seed, held, choices)
                | f"Shortlist {name}" >> Shortlist(partial(_in_order, split=split), self._fanout)
            )
            chosen = chosen | f"Choose {name}" >> beam.Map(_choose, split, beam.pvalue.AsList(pool), choices)
        return chosen


def _unavailable(earlier: HeldOut, split: Split) -> Any:
    """The sorted hashes of the texts that a quota cannot take. Files named for one split may repeat each other."""
    table = earlier.table.filter(pc.field("split") != split.name) if split.names_files else earlier.table
    return np.sort(column(table, "hash"))


def _nominate(
    part: Part, split: Split, sources: list[str], seed: int, held: Any, choices: list[Choice]
) -> Iterator[Pool]:
    if part.origin.source not in sources or part.origin.split != (split.name if split.names_files else None):
        return
    if split.names_files or split.first:
        table, fate = rows_of(part)
        rows = np.flatnonzero((fate == Fate.TRAIN) & ~among(column(table, "hash"), held))[: split.first]
        yield [candidates(part, rows, split.name)], 0
    for choice in choices:
        _, rows, keys = free_rows(part, seed, held)
        chosen = np.flatnonzero(np.isin(keys, choice.keys))
        distinct, first = np.unique(keys[chosen], return_index=True)
        yield [candidates(part, rows[chosen[first]], split.name, distinct)], 0


def _in_order(tables: list[pa.Table], split: Split) -> pa.Table:
    """The candidates in the order of their split. A quota that chooses by key keeps the first copy of each text."""
    table = pa.concat_tables(tables).combine_chunks()
    table = table.take(np.lexsort((column(table, "index"), column(table, "position"))))
    if split.names_files or split.first:
        return table[: split.first]
    return table.take(np.unique(column(table, "key"), return_index=True)[1])


def _choose(earlier: HeldOut, split: Split, pools: list[Pool], choices: list[Choice]) -> HeldOut:
    table = pools[0][0][0] if pools else CANDIDATES.empty_table()
    size = int(column(table, "text_bytes").sum())
    if split.names_files and not len(table):
        raise InputError(f"the files named for {described(split)} hold no document.")
    if len(table) < (split.docs or split.first or 0) or size < (split.bytes or 0):
        wanted = counted(split.bytes, "byte") if split.bytes else counted(split.docs or split.first or 0, "document")
        found = f"{counted(len(table), 'document')} of {counted(size, 'byte')}"
        raise InputError(f"{described(split)} asks for {wanted}, and only {found} can be held out. Ask for less.")
    quotas = [*earlier.quotas, *(choice.result for choice in choices if choice.result)]
    return HeldOut(pa.concat_tables([earlier.table, table]).combine_chunks(), quotas=quotas)


class MarkHeldOut(beam.PTransform):
    """Parts → Parts in which the held-out documents, their copies and their edits are marked."""

    def __init__(self, held_out: PCollection) -> None:
        super().__init__()
        self._held_out = held_out

    def expand(self, parts: PCollection) -> PCollection:
        return parts | beam.Map(mark, beam.pvalue.AsSingleton(self._held_out))


def mark(part: Part, held_out: HeldOut) -> Part:
    table, fate = rows_of(part)
    copies = among(column(table, "hash"), held_out.hashes) | held_out.has_id_of(table)
    if part.origin.split:  # No row of a file named for a held-out split ever trains.
        copies[:] = True
    fate[copies & (fate == Fate.TRAIN)] = Fate.HELD_OUT_COPY
    fate[held_out.in_part(part)[1]] = Fate.HELD_OUT
    return replace(part, fate=fate)
