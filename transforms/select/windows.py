"""A quota's window: the texts with the lowest keys, among which it chooses. Only their keys and sizes travel."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from tokenmill.schemas.errors import InputError
from tokenmill.schemas.keys import Array, Purpose, among, mix, places_of, seeded_keys, summed
from tokenmill.schemas.part import Part
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.splits import Split
from tokenmill.schemas.tables import column
from tokenmill.storage.work.parts import rows_of
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import Merge

# These numbers are part of the format.
DEFAULT_MOST = 50_000
WINDOW_FACTOR, WINDOW_SPARE = 4, 100_000
WINDOW_GROUPS = 300_000


@dataclass(frozen=True)
class Taken:
    """The sorted hashes of the texts and of the groups that earlier quotas hold."""

    hashes: Array
    groups: Array

    def has(self, table: pa.Table) -> Array:
        return among(column(table, "hash"), self.hashes) | np.isin(column(table, "group"), self.groups)


@dataclass(frozen=True)
class Window:
    keys: Array
    """Sorted."""
    source_bytes: Array
    groups: Array
    """The key of each text's group, which without groups is its own."""
    documents: int
    """How many documents the quota draws from."""

    def index(self, keys: Array) -> Array:
        """Each key's place in the window, or the window's length if it is outside."""
        return places_of(keys, self.keys)

    def sizes(self, split: Split) -> Array:
        """What each text adds to the quota."""
        return self.source_bytes if split.bytes else np.ones(len(self.keys), np.int64)


def quota_size(split: Split, documents: int) -> int:
    """In bytes or documents. The default is 1% of the documents."""
    return split.bytes or split.docs or min(-(-documents // 100), DEFAULT_MOST)


def free_rows(part: Part, seed: int, taken: Taken) -> tuple[pa.Table, Array, Array]:
    """A part's table, its rows that would train if no more were held out, and their keys."""
    table, status = rows_of(part)
    rows = np.flatnonzero((status == Status.TRAIN) & ~taken.has(table) & (part.origin.split is None))
    return table, rows, seeded_keys(column(table, "hash")[rows], Purpose.SPLIT, seed)


def group_keys(table: pa.Table, rows: Array, keys: Array, seed: int) -> Array:
    """The keys of these rows' groups. A text without a group is one by itself."""
    groups = column(table, "group")[rows]
    return np.where(groups, mix(mix(mix(np.zeros(1, np.uint64), Purpose.GROUP), seed), groups), keys)


@transform
def FindWindow(parts: PCollection[Part], recipe: Recipe, split: Split, taken: Any, fanout: int) -> PCollection[Window]:
    """The quota's Window, unless it has no source. With groups, it holds the whole of each group that it reaches."""
    sources, groups = recipe.sources_of(split), None
    drawn = (recipe.split_seed, taken, [source.name for source in sources])
    if any(source.group_field for source in sources):
        sizes = parts | beam.FlatMap(_group_sizes, *drawn, split) | "Merge groups" >> Merge(_lowest_groups, fanout)
        groups = beam.pvalue.AsList(sizes | beam.Map(_eligible_groups, split))
    merge = partial(_lowest, split=split if groups is None else None)
    return parts | beam.FlatMap(_texts, *drawn, groups) | "Merge texts" >> Merge(merge, fanout)


def _texts(part: Part, seed: int, taken: Taken, sources: list[str], eligible: Any) -> Iterator[Window]:
    if part.origin.source in sources:
        table, rows, keys = free_rows(part, seed, taken)
        groups, chosen = group_keys(table, rows, keys, seed) if eligible else keys, ~column(table, "blank")[rows]
        if eligible:
            chosen &= np.isin(groups, eligible[0])
        yield Window(keys[chosen], column(table, "source_bytes")[rows][chosen], groups[chosen], len(rows))


def _lowest(windows: list[Window], split: Split | None) -> Window:
    """Merge windows, and keep as many texts as `split` could need. A text of several groups counts in the first."""
    keys, sizes, groups = (
        np.concatenate([getattr(w, name) for w in windows]) for name in ("keys", "source_bytes", "groups")
    )
    order = np.argsort(keys) if split else np.lexsort((groups, keys))
    order = order[np.append(True, keys[order][1:] != keys[order][:-1])[: len(order)]]
    if split:
        wanted = min(WINDOW_FACTOR * (split.bytes or split.docs or DEFAULT_MOST), 2**62)
        needed = int(np.searchsorted(np.cumsum(sizes[order]), wanted)) + 1 if split.bytes else wanted
        order = order[: needed + WINDOW_SPARE]
    return Window(keys[order], sizes[order], groups[order], sum(window.documents for window in windows))


def _group_sizes(part: Part, seed: int, taken: Taken, sources: list[str], split: Split) -> Iterator[Any]:
    if part.origin.source in sources:
        table, rows, keys = free_rows(part, seed, taken)
        sizes = column(table, "source_bytes")[rows] if split.bytes else np.ones(len(rows))
        has_text = ~column(table, "blank")[rows]
        yield np.column_stack([group_keys(table, rows, keys, seed), sizes.astype(np.uint64)])[has_text], len(rows)


def _lowest_groups(found: list[tuple[Array, int]]) -> tuple[Array, int]:
    return summed([groups for groups, _ in found])[:WINDOW_GROUPS], sum(documents for _, documents in found)


def _eligible_groups(found: Any, split: Split) -> Any:
    """The keys of enough groups to fill the quota several times. One that is larger than the whole quota is passed
    over, unless all are."""
    (keys, sizes), wanted = found[0].T, quota_size(split, found[1])
    if len(keys) == 1:
        raise InputError(
            f"all documents of {described(split)} are in one group, so none can be held out. Check --group-field."
        )
    fitting = sizes <= wanted
    if sizes[fitting].sum() < wanted and len(keys):
        smallest = np.sort(sizes)
        fitting = sizes <= smallest[min(int(np.searchsorted(np.cumsum(smallest), wanted)), len(keys) - 1)]
    return keys[fitting][: int(np.searchsorted(np.cumsum(sizes[fitting]), min(WINDOW_FACTOR * wanted, 2**62))) + 2]


def described(split: Split) -> str:
    return f'split "{split.name}"' + (f' of source "{split.source}"' if split.source else "")
