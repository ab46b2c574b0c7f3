"""What a refresh takes over from its parent version: all but the rows of files that have changed or gone."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from tokenmill.schemas.keys import Array, among
from tokenmill.schemas.manifest import DroppedPage, Manifest, Shard
from tokenmill.schemas.part import Part, Run
from tokenmill.schemas.recipe import TRAIN
from tokenmill.schemas.tables import DOCUMENTS, DROPPED, HELD_OUT, HELD_OUT_IDS, Fate, column
from tokenmill.storage import plans
from tokenmill.storage.listed_tables import read_listed_table
from tokenmill.storage.parts import rows_of
from tokenmill.storage.shard_reader import shard_segment
from tokenmill.storage.versions import check_listed, read_manifest
from tokenmill.storage.workspace import Workspace
from tokenmill.transforms.dropped import write_page
from tokenmill.transforms.grouping import Deal, Join, PCollection
from tokenmill.transforms.hold_out import CANDIDATES, HeldOut, Pool, candidates
from tokenmill.transforms.shards import Listed
from tokenmill.transforms.shortlist import Shortlist

Page = tuple[int, DroppedPage]


@lru_cache(1)
def parent_of(workspace: Workspace) -> Manifest:
    return read_manifest(workspace.root, workspace.version - 1)


def shard_table(workspace: Workspace, shard: Shard, *columns: str) -> pa.Table:
    return read_listed_table(workspace.root, shard.files.documents, DOCUMENTS, "source", "file", *columns)


def page_table(workspace: Workspace, page: DroppedPage) -> pa.Table:
    return read_listed_table(workspace.root, page.file, DROPPED)


class KeepHeldOut(beam.PTransform):
    """Parts → the parent's HeldOut, frozen.

    A document whose file changed or went is looked for among the rows read now, and is carried if it is not there.
    """

    def __init__(self, workspace: Workspace, *, drop_carried: bool = False) -> None:
        super().__init__()
        self._workspace, self._drop_carried = workspace, drop_carried

    def expand(self, parts: PCollection) -> PCollection:
        found = (
            parts
            | beam.FlatMap(_find_adrift, self._workspace)
            | Shortlist(partial(_first_copies, workspace=self._workspace))
        )
        anchor = beam.Map(_anchor, self._workspace, beam.pvalue.AsList(found), self._drop_carried)
        return parts.pipeline | beam.Impulse() | anchor


@lru_cache(1)
def _adrift(workspace: Workspace) -> tuple[pa.Table, Array, Array]:
    """The parent's held-out documents; which of them have no row in an unchanged file; and their sorted hashes."""
    table = read_listed_table(workspace.root, parent_of(workspace).ledger.held_out, HELD_OUT)
    state = column(table, "state")
    adrift = (state == "carried") | ((state == "present") & plans.is_stale(workspace, table))
    return table, adrift, np.sort(column(table, "hash")[adrift])


def _find_adrift(part: Part, workspace: Workspace) -> Iterator[Pool]:
    table, fate = rows_of(part)
    rows = np.flatnonzero((fate == Fate.TRAIN) & among(column(table, "hash"), _adrift(workspace)[2]))
    if len(rows):
        yield [candidates(part, rows, "")], len(rows)


def _first_copies(tables: list[pa.Table], workspace: Workspace) -> pa.Table:
    """The first rows with each text: as many as documents with that text are adrift."""
    table = pa.concat_tables(tables).sort_by([("hash", "ascending"), ("position", "ascending"), ("index", "ascending")])
    hashes, wanted = column(table, "hash"), _adrift(workspace)[2]
    earlier_copies = np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
    return table.filter(earlier_copies < np.searchsorted(wanted, hashes, "right") - np.searchsorted(wanted, hashes))


def _anchor(_: object, workspace: Workspace, found: list[Pool], drop_carried: bool) -> HeldOut:
    table, adrift, _ = _adrift(workspace)
    rows_by_hash = defaultdict(list)
    for row in reversed(found[0][0][0].to_pylist() if found else []):
        rows_by_hash[row["hash"]].append(row)
    documents = [document | {"position": -1, "index": -1} for document in table.to_pylist()]
    for document in (documents[index] for index in np.flatnonzero(adrift)):
        document["state"] = "withdrawn" if drop_carried else "carried"
        if rows := rows_by_hash[document["hash"]]:
            row = rows.pop()
            document |= {name: row[name] for name in ("source", "file", "row", "id", "state", "position", "index")}
    ids = read_listed_table(workspace.root, parent_of(workspace).ledger.held_out_ids, HELD_OUT_IDS)
    return HeldOut(pa.Table.from_pylist(documents, CANDIDATES), frozen=True, ids=ids)


class RewriteShards(beam.PTransform):
    """The parent's Listed shards → the Placed runs that stay of those that lose documents, and (split, number) of
    each such shard. Other shards are not touched."""

    def __init__(self, workspace: Workspace, held_out: PCollection) -> None:
        super().__init__()
        self._workspace, self._held_out = workspace, held_out

    def expand(self, shards: PCollection) -> tuple[PCollection, PCollection]:
        survivors = beam.FlatMap(_survivors, self._workspace, beam.pvalue.AsSingleton(self._held_out))
        outputs = shards | survivors.with_outputs("retired", main="placed")
        return outputs.placed, outputs.retired


def _survivors(listed: Listed, workspace: Workspace, held_out: HeldOut) -> Iterator[object]:
    split, first, shard = listed
    if split != TRAIN:
        before = _adrift(workspace)[0]
        stored = (column(before, "split") == split) & (column(before, "state") != "withdrawn")
        leaving = column(held_out.table, "state")[stored][first : first + shard.documents] == "withdrawn"
    elif plans.may_hold(plans.read_stale(workspace), shard):
        leaving = plans.is_stale(workspace, shard_table(workspace, shard))
    else:
        return
    if not leaving.any():
        return
    yield beam.pvalue.TaggedOutput("retired", (split, shard.number))
    if not leaving.all():
        # A damaged shard must not come back with a fresh checksum.
        for file in shard.files:
            check_listed(workspace.root, file)
        rows, tokens = np.flatnonzero(~leaving), column(shard_table(workspace, shard, "tokens"), "tokens")
        segment = shard_segment(workspace.root, shard)
        yield (split, shard.number), Run.of(0, segment, rows, tokens[rows])


class SpentTokens(beam.PTransform):
    """The parent's Listed shards → (source, the train tokens that stay)."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace

    def expand(self, shards: PCollection) -> PCollection:
        return shards | beam.FlatMap(_spent, self._workspace) | beam.CombinePerKey(sum)


def _spent(listed: Listed, workspace: Workspace) -> Iterator[tuple[str, int]]:
    split, _, shard = listed
    if split == TRAIN:
        spent = Counter({source: totals.tokens for source, totals in shard.sources.items()})
        if plans.may_hold(plans.read_stale(workspace), shard):
            table = shard_table(workspace, shard, "tokens")
            for leaving in table.filter(plans.is_stale(workspace, table)).to_pylist():
                spent[leaving["source"]] -= leaving["tokens"]
        yield from spent.items()


class ListDropped(beam.PTransform):
    """The pipeline → the parent's Pages of dropped rows, dealt to all workers."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace

    def expand(self, begin: PCollection) -> PCollection:
        return begin | beam.Impulse() | beam.FlatMap(_pages, self._workspace) | Deal(itemgetter(0))


def _pages(_: object, workspace: Workspace) -> Iterable[Page]:
    """Numbered from below zero, so that they come before the new ones."""
    pages = parent_of(workspace).ledger.dropped
    return enumerate(pages, -len(pages))


class RewriteDropped(beam.PTransform):
    """The parent's Pages, and (page number, index) of rows that are read again → Pages without the rows that left."""

    def __init__(self, workspace: Workspace, revived: PCollection | None = None) -> None:
        super().__init__()
        self._workspace, self._revived = workspace, revived

    def expand(self, pages: PCollection) -> PCollection:
        named = {"page": pages} | ({} if self._revived is None else {"revived": self._revived})
        return named | Join() | beam.FlatMap(_rewrite_page, self._workspace)


def _rewrite_page(joined: tuple[int, dict[str, list[Any]]], workspace: Workspace) -> Iterator[Page]:
    number, (page,) = joined[0], joined[1]["page"]
    if len(plans.read_stale(workspace)):
        table = page_table(workspace, page)
        leaving = plans.is_stale(workspace, table)
        leaving[joined[1].get("revived", [])] = True
        if leaving.all():
            return
        if leaving.any():
            page = write_page(workspace, table.filter(~leaving))
    yield number, page
