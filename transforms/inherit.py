"""What a refresh takes over from its parent version: all but the rows of files that have changed or gone."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import starmap
from operator import itemgetter
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.errors import DatasetError, InputError
from tokenmill.schemas.keys import Array, among, summed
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
from tokenmill.transforms.deduplicate import bucketed
from tokenmill.transforms.dropped import Drops, write_page
from tokenmill.transforms.grouping import Deal, Join, PCollection
from tokenmill.transforms.hold_out import CANDIDATES, HeldOut, Pool, candidates
from tokenmill.transforms.settle import EXCLUDED
from tokenmill.transforms.shards import Listed
from tokenmill.transforms.shortlist import Rows, Shortlist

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
    table = pa.Table.from_pylist(documents, CANDIDATES)
    check_not_emptied(parent_of(workspace), table.filter(pc.field("state") != "withdrawn"))
    ids = read_listed_table(workspace.root, parent_of(workspace).ledger.held_out_ids, HELD_OUT_IDS)
    return HeldOut(table, frozen=True, ids=ids)


def check_not_emptied(parent: Manifest, staying: pa.Table) -> None:
    """Refuse a refresh that leaves a held-out split with none of its documents."""
    for split in sorted(parent.splits.keys() - {TRAIN, *staying["split"].unique().to_pylist()}):
        raise InputError(
            f'--drop-carried would remove all {parent.splits[split].documents:,} documents of split "{split}", since '
            "none of their texts is in the sources any more. Check the sources. If they must all go, build anew."
        )


class ScanShards(beam.PTransform):
    """The parent's Listed shards → what stays of them and what leaves. A shard that loses nothing is not touched.

    A train document leaves if its file has changed or gone, or if its id has come to be held out. The outputs are:

    - `retired`: (split, number) of each shard that loses a document, and `placed`: the runs that stay of those;
    - `spent`: (source, train tokens that stay), and with `buckets`, `copies`: the bucketed hashes that stay;
    - `old_bytes`: rows of a stale file's index and its train bytes;
    - `dropped` and `evicted`: the Drops and the file numbers of the documents that leave for their id.
    """

    def __init__(self, workspace: Workspace, held_out: PCollection, buckets: int | None) -> None:
        super().__init__()
        self._workspace, self._held_out, self._buckets = workspace, held_out, buckets

    def expand(self, shards: PCollection) -> dict[str, PCollection]:
        names = ("retired", "placed", "spent", "copies", "old_bytes", "dropped", "evicted")
        scan = beam.FlatMap(_scan, self._workspace, beam.pvalue.AsSingleton(self._held_out), self._buckets)
        outputs = shards | scan.with_outputs(*names)
        old_bytes = outputs.old_bytes | Shortlist(summed) | beam.FlatMap(_arrays)
        return {name: outputs[name] for name in names} | {"old_bytes": old_bytes}


def _arrays(merged: Rows) -> list[Array]:
    return merged[0]


def _scan(listed: Listed, workspace: Workspace, held_out: HeldOut, buckets: int | None) -> Iterator[object]:
    split, first, shard = listed
    if split == TRAIN:
        outputs = _scan_train(shard, workspace, held_out, buckets)
    else:
        before = _adrift(workspace)[0]
        stored = (column(before, "split") == split) & (column(before, "state") != "withdrawn")
        leaving = column(held_out.table, "state")[stored][first : first + shard.documents] == "withdrawn"
        outputs = _rewrite(split, shard, leaving, workspace)
    yield from starmap(beam.pvalue.TaggedOutput, outputs)


def _scan_train(
    shard: Shard, workspace: Workspace, held_out: HeldOut, buckets: int | None
) -> Iterator[tuple[str, object]]:
    stale_files, inputs = plans.read_stale(workspace), plans.read_inputs(workspace)
    if not (buckets or plans.may_hold(stale_files, shard) or held_out.ids_by_source.keys() & shard.sources.keys()):
        yield from (("spent", (source, totals.tokens)) for source, totals in shard.sources.items())
        return
    try:
        table = shard_table(workspace, shard, "id", "hash", "tokens", "text_bytes")
    except DatasetError:
        if plans.may_hold(inputs, shard):
            raise
        # Every file that it had documents of is being read again, so a damaged shard can simply go.
        yield "retired", (TRAIN, shard.number)
        return
    stale_index = plans.file_index(table, stale_files)
    stale = stale_index >= 0
    evicted = held_out.has_id_of(table) & ~stale
    staying = table.filter(~(stale | evicted))
    for source in shard.sources:
        yield "spent", (source, int(column(staying.filter(pc.field("source") == source), "tokens").sum()))
    yield from (("copies", each) for each in (bucketed(column(staying, "hash"), buckets) if buckets else ()))
    yield "old_bytes", ([summed([np.column_stack([stale_index, column(table, "text_bytes")])[stale]])], 0)
    if evicted.any():
        fate = np.where(evicted, Fate.HELD_OUT_COPY, Fate.TRAIN).astype(np.uint8)
        # Parts have positions from zero.
        yield "dropped", Drops(shard.number - 2**40, shard_segment(workspace.root, shard), fate)
        yield "evicted", plans.file_index(table.filter(evicted), inputs)
    yield from _rewrite(TRAIN, shard, stale | evicted, workspace)


def _rewrite(split: str, shard: Shard, leaving: Array, workspace: Workspace) -> Iterator[tuple[str, object]]:
    if leaving.any():
        yield "retired", (split, shard.number)
    if leaving.any() and not leaving.all():
        # A damaged shard must not come back with a fresh checksum.
        for file in shard.files:
            check_listed(workspace.root, file)
        rows, tokens = np.flatnonzero(~leaving), column(shard_table(workspace, shard, "tokens"), "tokens")
        yield "placed", ((split, shard.number), Run.of(0, shard_segment(workspace.root, shard), rows, tokens[rows]))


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
    """The parent's Pages, and (page number, indices) of rows that are read again → Pages without the rows that left,
    and rows of a stale file's index and the number of its rows that were excluded on purpose."""

    def __init__(self, workspace: Workspace, revived: PCollection | None = None) -> None:
        super().__init__()
        self._workspace, self._revived = workspace, revived

    def expand(self, pages: PCollection) -> tuple[PCollection, PCollection]:
        named = {"page": pages} | ({} if self._revived is None else {"revived": self._revived})
        outputs = named | Join() | beam.FlatMap(_rewrite_page, self._workspace).with_outputs("excluded", main="pages")
        return outputs.pages, outputs.excluded


def _rewrite_page(joined: tuple[int, dict[str, list[Any]]], workspace: Workspace) -> Iterator[object]:
    number, (page,), revived = joined[0], joined[1]["page"], joined[1].get("revived", [])
    if len(plans.read_stale(workspace)) or revived:
        table = page_table(workspace, page)
        stale_index = plans.file_index(table, plans.read_stale(workspace))
        leaving = stale_index >= 0
        excluded = leaving & has_reason(table, *EXCLUDED)
        yield beam.pvalue.TaggedOutput(
            "excluded", np.column_stack(np.unique(stale_index[excluded], return_counts=True))
        )
        for rows in revived:
            leaving[rows] = True
        if leaving.all():
            return
        if leaving.any():
            page = write_page(workspace, table.filter(~leaving))
    yield number, page


def has_reason(page: pa.Table, *fates: Fate) -> Array:
    found: Array = pc.is_in(page["reason"], pa.array([fate.name.lower() for fate in fates])).to_numpy()
    return found
