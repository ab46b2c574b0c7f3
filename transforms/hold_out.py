"""Hold out: choose the held-out documents by their texts alone, and keep every copy of them out of train."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.errors import InputError, counted
from tokenmill.schemas.keys import Array, Purpose, among, groups, seeded_keys
from tokenmill.schemas.part import Part
from tokenmill.schemas.recipe import Recipe, Split
from tokenmill.schemas.tables import HELD_OUT, HELD_OUT_IDS, Fate, column, table_of
from tokenmill.storage.parts import rows_of
from tokenmill.transforms.grouping import PCollection
from tokenmill.transforms.key_limit import DEFAULT_MOST, KeyLimit, Keys, default_size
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

    @cached_property
    def hashes(self) -> Array:
        return np.sort(column(self.table, "hash"))

    @cached_property
    def ids_by_source(self) -> dict[str, pa.Array]:
        sources, ids = self.ids["source"], self.ids["id"].combine_chunks()
        return {name: ids.filter(pc.equal(sources, name).combine_chunks()) for name in sources.unique().to_pylist()}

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
        self._quotas = [(split, [source.name for source in recipe.sources_of(split)]) for split in recipe.held_out()]
        self._seed, self._fanout = recipe.split_seed, fanout

    def expand(self, parts: PCollection) -> PCollection:
        chosen = parts.pipeline | beam.Create([HeldOut()])
        for number, (split, sources) in enumerate(self._quotas):
            name = f"{split.name} {number}"
            earlier = beam.pvalue.AsSingleton(chosen) if number else HeldOut()
            drawing, limits = (split, sources, self._seed, earlier), []
            if not (split.names_files or split.first):
                keys = parts | f"Keys {name}" >> beam.FlatMap(_keys, *drawing)
                limits = beam.pvalue.AsList(keys | f"Limit {name}" >> KeyLimit(split, self._fanout))
            pool = (
                parts
                | f"Nominate {name}" >> beam.FlatMap(_nominate, *drawing, limits)
                | f"Shortlist {name}" >> Shortlist(partial(trim, split=split), self._fanout)
            )
            chosen = chosen | f"Choose {name}" >> beam.Map(choose, split, beam.pvalue.AsList(pool))
        return chosen


def _drawn(part: Part, split: Split, sources: list[str], seed: int, earlier: HeldOut) -> tuple[Array, Array, int]:
    """The rows that a quota may take, their keys if it chooses by key, and the documents that it draws from."""
    if part.origin.source not in sources or part.origin.split != (split.name if split.names_files else None):
        return np.empty(0, np.int64), np.empty(0, np.uint64), 0
    table, fate = rows_of(part)
    hashes, taken = column(table, "hash"), earlier.hashes
    if split.names_files:
        taken = np.sort(column(earlier.table.filter(pc.not_equal(earlier.table["split"], split.name)), "hash"))
    free = (fate == Fate.TRAIN) & ~among(hashes, taken)
    if split.names_files or split.first:
        return np.flatnonzero(free), np.zeros(free.sum(), np.uint64), int(free.sum())
    rows = np.flatnonzero(free & ~column(table, "blank"))
    return rows, seeded_keys(hashes[rows], Purpose.SPLIT, seed), int(free.sum())


def _keys(part: Part, split: Split, sources: list[str], seed: int, earlier: HeldOut) -> Iterator[Keys]:
    rows, keys, documents = _drawn(part, split, sources, seed, earlier)
    if documents:
        sizes = [column(rows_of(part)[0], "text_bytes")[rows].astype(np.uint64)] if split.bytes else []
        yield [np.column_stack([keys, *sizes])], documents


def _nominate(
    part: Part, split: Split, sources: list[str], seed: int, earlier: HeldOut, limits: list[int]
) -> Iterator[Pool]:
    rows, keys, documents = _drawn(part, split, sources, seed, earlier)
    if documents:
        low = np.flatnonzero(keys <= np.uint64(min(limits, default=2**64 - 1)))[: split.first]
        yield [candidates(part, rows[low], split.name, keys[low])], documents


def trim(tables: list[pa.Table], split: Split) -> pa.Table:
    """The candidates that fill the quota, in its order. For the default quota, enough to tell its size later."""
    table = pa.concat_tables(tables).combine_chunks()
    if split.names_files or split.first:
        return table.take(np.lexsort((column(table, "index"), column(table, "position")))[: split.first])
    by = [(name, "ascending") for name in ("key", "hash", "position", "index")]
    order = pc.sort_indices(table, by).to_numpy()
    hashes = column(table, "hash")[order]
    order = order[np.concatenate([[True], hashes[1:] != hashes[:-1]])[: len(order)]]
    if split.bytes:
        return table.take(order[: np.searchsorted(np.cumsum(column(table, "text_bytes")[order]), split.bytes) + 1])
    return table.take(order[: split.docs or DEFAULT_MOST + 1])


def choose(earlier: HeldOut, split: Split, pools: list[Pool]) -> HeldOut:
    (table,), documents = pools[0] if pools else ([CANDIDATES.empty_table()], 0)
    place = f'split "{split.name}"' + (f' of source "{split.source}"' if split.source else "")
    size = int(column(table, "text_bytes").sum())
    if not split.given:
        table = table[: max(min(default_size(documents), len(table) - 1), 0)]
    elif split.names_files and not len(table):
        raise InputError(f"the files named for {place} hold no document.")
    elif len(table) < (split.docs or split.first or 0) or size < (split.bytes or 0):
        wanted = counted(split.bytes, "byte") if split.bytes else counted(split.docs or split.first or 0, "document")
        found = f"{counted(len(table), 'document')} of {counted(size, 'byte')}"
        raise InputError(f"{place} asks for {wanted}, and only {found} can be held out. Ask for less.")
    return HeldOut(pa.concat_tables([earlier.table, table]).combine_chunks())


class MarkHeldOut(beam.PTransform):
    """Parts → Parts in which the held-out documents, their copies and their edits are marked."""

    def __init__(self, held_out: PCollection) -> None:
        super().__init__()
        self._held_out = held_out

    def expand(self, parts: PCollection) -> PCollection:
        return parts | beam.Map(mark, beam.pvalue.AsSingleton(self._held_out))


def mark(part: Part, held_out: HeldOut) -> Part:
    table, fate = rows_of(part)
    copies = among(column(table, "hash"), held_out.hashes)
    # A revived row was judged when it was first read. Dropping it now would lose a text that has other copies.
    if part.origin.source in held_out.ids_by_source and not part.origin.revived:
        copies |= pc.is_in(table["id"], held_out.ids_by_source[part.origin.source]).to_numpy()
    if part.origin.split:  # No row of a file named for a held-out split ever trains.
        copies[:] = True
    fate[copies & (fate == Fate.TRAIN)] = Fate.HELD_OUT_COPY
    fate[held_out.in_part(part)[1]] = Fate.HELD_OUT
    return replace(part, fate=fate)
