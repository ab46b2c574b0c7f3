"""Hold out: choose the held-out documents by their texts alone, and keep every copy of them out of train."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.errors import InputError, counted
from tokenmill.schemas.ids import HeldOutIds
from tokenmill.schemas.keys import Array, among, groups, places_of
from tokenmill.schemas.manifest import QuotaResult
from tokenmill.schemas.part import Part
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.splits import Split
from tokenmill.schemas.tables import HELD_OUT, HELD_OUT_IDS, column, table_of
from tokenmill.storage.work import plans
from tokenmill.storage.work.parts import rows_of
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import Merge
from tokenmill.transforms.select.quotas import Choice, ChooseKeys
from tokenmill.transforms.select.windows import Taken, described, free_rows, group_keys

# `position` and `index` name a part and a row in it, and are -1 for a document that this run did not read.
CANDIDATES = pa.schema(
    [
        *HELD_OUT,
        *((name, pa.int64()) for name in ("position", "index", "source_bytes")),
        *((name, pa.uint64()) for name in ("key", "group")),
        ("named", pa.bool_()),
    ]
)


@dataclass
class HeldOut:
    """Every document ever held out, in the order of its split. This is a side input, so it must fit in memory."""

    table: pa.Table = field(default_factory=CANDIDATES.empty_table)
    frozen: bool = False
    """Whether an earlier version already stores these documents."""
    ids: HeldOutIds = field(default_factory=HeldOutIds)
    quotas: list[QuotaResult] = field(default_factory=list)
    groups: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    """The hashes of the documents' groups."""

    @cached_property
    def hashes(self) -> Array:
        return np.sort(column(self.table, "hash"))

    @cached_property
    def _by_part(self) -> dict[int, Array]:
        return dict(groups(column(self.table, "position")))

    def in_part(self, part: Part) -> tuple[Array, Array]:
        """The part's held-out documents: their ranks in this table, and their rows in the part."""
        ranks = self._by_part.get(part.origin.position, np.empty(0, np.int64))
        return ranks, column(self.table, "index")[ranks]


def candidates(part: Part, rows: Array, split: str, keys: Array | None = None) -> pa.Table:
    """These rows of a part, as a table of CANDIDATES."""
    table, _ = rows_of(part)
    columns = {
        "split": pa.repeat(split, len(rows)),
        "state": pa.repeat("present", len(rows)),
        "position": np.full(len(rows), part.origin.position),
        "index": rows,
        "key": np.zeros(len(rows), np.uint64) if keys is None else keys,
        "named": np.full(len(rows), keys is None),
    }
    return table_of(
        CANDIDATES, columns, table.select(["hash", "source", "file", "row", "id", "source_bytes", "group"]).take(rows)
    )


@transform
def ChooseHeldOut(
    parts: PCollection[Part], recipe: Recipe, workspace: Workspace, fanout: int
) -> tuple[PCollection[HeldOut], PCollection[Part]]:
    """Fill the recipe's quotas, each from what those before it left. Also gives the parts with their `suspects`."""
    chosen = parts.pipeline | beam.Create([HeldOut()])
    for number, split in enumerate(recipe.held_out()):
        name, sources = f"{split.name} {number}", [source.name for source in recipe.sources_of(split)]
        taken, choices = _taken(HeldOut(), split), []
        if number:
            taken = beam.pvalue.AsSingleton(chosen | f"Taken before {name}" >> beam.Map(_taken, split))
        if not split.is_named:
            choice, parts = parts | f"Keys {name}" >> ChooseKeys(recipe, split, taken, workspace, fanout)
            choices = beam.pvalue.AsList(choice)
        found = (
            parts
            | f"Find {name}" >> beam.FlatMap(_find, split, sources, recipe.split_seed, taken, choices)
            | f"Merge {name}" >> Merge(partial(_in_order, split=split), fanout)
        )
        chosen = chosen | f"Add {name}" >> beam.Map(_add, split, beam.pvalue.AsList(found), choices)
    return chosen, parts


def _taken(earlier: HeldOut, split: Split) -> Taken:
    """What a quota cannot take. Files named for one split may repeat each other."""
    table = earlier.table.filter(pc.field("split") != split.name) if split.names_files else earlier.table
    return Taken(np.sort(column(table, "hash")), _groups_of(table))


def _groups_of(documents: pa.Table) -> Array:
    return np.setdiff1d(column(documents, "group"), np.zeros(1, np.uint64))


def _find(
    part: Part, split: Split, sources: list[str], seed: int, taken: Taken, choices: list[Choice]
) -> Iterator[pa.Table]:
    if part.origin.source not in sources or part.origin.split != (split.name if split.names_files else None):
        return
    if split.is_named:
        table, status = rows_of(part)
        rows = np.flatnonzero((status == Status.TRAIN) & ~taken.has(table))[: split.first]
        yield candidates(part, rows, split.name)
    for choice in choices:
        table, rows, keys = free_rows(part, seed, taken)
        wanted = places_of(keys, choice.keys) < len(choice.keys)
        if choice.groups is not None:
            wanted &= np.isin(group_keys(table, rows, keys, seed), choice.groups)
        chosen = np.flatnonzero(wanted)
        distinct, first = np.unique(keys[chosen], return_index=True)
        yield candidates(part, rows[chosen[first]], split.name, distinct)


def _in_order(tables: list[pa.Table], split: Split) -> pa.Table:
    """The candidates in the order of their split. A quota that chooses by key keeps the first copy of each text."""
    table = pa.concat_tables(tables).combine_chunks()
    table = table.take(np.lexsort((column(table, "index"), column(table, "position"))))
    if split.is_named:
        return table[: split.first]
    return table.take(np.unique(column(table, "key"), return_index=True)[1])


def _add(earlier: HeldOut, split: Split, found: list[pa.Table], choices: list[Choice]) -> HeldOut:
    table = found[0] if found else CANDIDATES.empty_table()
    size = int(column(table, "source_bytes").sum())
    if split.names_files and not len(table):
        raise InputError(f"the files named for {described(split)} hold no document.")
    if len(table) < (split.docs or split.first or 0) or size < (split.bytes or 0):
        wanted = counted(split.bytes, "byte") if split.bytes else counted(split.docs or split.first or 0, "document")
        available = f"{counted(len(table), 'document')} of {counted(size, 'byte')}"
        passed_over = any(choice.result for choice in choices)
        cure = (
            " The others have too many near copies. Ask for less, or give --near-copies keep."
            if passed_over
            else " Ask for less."
        )
        raise InputError(f"{described(split)} asks for {wanted}, and only {available} can be held out.{cure}")
    quotas = [*earlier.quotas, *(choice.result for choice in choices if choice.result)]
    table = pa.concat_tables([earlier.table, table]).combine_chunks()
    return HeldOut(table, quotas=quotas, groups=_groups_of(table))


@transform
def AddIds(held_out: PCollection[HeldOut], parts: PCollection[Part], recipe: Recipe) -> PCollection[HeldOut]:
    """Add the ids that the held-out texts and their copies have in these parts."""
    if not recipe.sources_with_ids:
        return held_out
    found = parts | beam.FlatMap(_ids_of_copies, beam.pvalue.AsSingleton(held_out), recipe.sources_with_ids)
    return held_out | beam.Map(_with_ids, beam.pvalue.AsIter(found))


def _ids_of_copies(part: Part, held_out: HeldOut, sources: list[str]) -> Iterator[pa.Table]:
    if part.origin.source in sources:
        table, _ = rows_of(part)
        copies = table.select(HELD_OUT_IDS.names).filter(among(column(table, "hash"), held_out.hashes)).drop_null()
        if len(copies):
            yield copies


def _with_ids(held_out: HeldOut, found: Iterable[pa.Table]) -> HeldOut:
    return replace(held_out, ids=held_out.ids.adding(*found))


@transform
def MarkExcluded(parts: PCollection[Part], workspace: Workspace) -> PCollection[Part]:
    """Mark the rows that takedowns keep out of every split."""
    return parts | beam.Map(_mark_excluded, workspace)


def _mark_excluded(part: Part, workspace: Workspace) -> Part:
    table, status = rows_of(part)
    status[plans.read_exclusions(workspace).matches(table) & (status == Status.TRAIN)] = Status.EXCLUDED
    return replace(part, status=status)


@transform
def MarkHeldOut(parts: PCollection[Part], held_out: PCollection[HeldOut]) -> PCollection[Part]:
    """Mark the held-out documents, their copies, their edits and the rest of their groups."""
    return parts | beam.Map(_mark, beam.pvalue.AsSingleton(held_out))


def _mark(part: Part, held_out: HeldOut) -> Part:
    table, status = rows_of(part)
    copies = among(column(table, "hash"), held_out.hashes) | held_out.ids.matches(table)
    copies |= np.isin(column(table, "group"), held_out.groups)
    if part.origin.split:  # No row of a file named for a held-out split ever trains.
        copies[:] = True
    status[copies & (status == Status.TRAIN)] = Status.HELD_OUT_COPY
    status[held_out.in_part(part)[1]] = Status.HELD_OUT
    return replace(part, status=status)
