"""Go through the parent's shards. A train document leaves if its file has changed or gone, if it is taken down, if its
id has come to be held out, or if it holds a text that is newly kept out. A shard that loses nothing is not touched."""

from collections.abc import Iterator
from itertools import starmap
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.errors import DatasetError
from tokenmill.schemas.keys import Array, summed
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.part import DocumentRefs
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import DOCUMENTS, column
from tokenmill.storage.dataset.listed_tables import read_identified, read_listed_table
from tokenmill.storage.dataset.shard_reader import shard_segment
from tokenmill.storage.dataset.versions import check_listed
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import Merge
from tokenmill.transforms.refresh.held_out import parent_held_out
from tokenmill.transforms.select.deduplicate import Bucket, bucketed
from tokenmill.transforms.select.hold_out import HeldOut
from tokenmill.transforms.stored import StoredShard
from tokenmill.transforms.write.dropped import Drops
from tokenmill.transforms.write.shards import Assigned

_COLUMNS = ("source", "file", "id", "hash", "tokens", "text_bytes")


class Scanned(NamedTuple):
    retired: PCollection[tuple[str, int]]
    """The split and number of each shard that loses a document."""
    assigned: PCollection[Assigned]
    """The documents that stay of those shards."""
    spent: PCollection[tuple[str, int]]
    """Each source's train tokens that stay."""
    copies: PCollection[Bucket]
    """The train texts that stay, if there are `buckets` for them."""
    old_bytes: PCollection[Array]
    """Rows of a stale file's index and its train bytes."""
    dropped: PCollection[Drops]
    """The documents that leave for their id or their text."""
    evicted: PCollection[Array]
    """The file numbers of those documents."""


@transform
def ScanShards(
    shards: PCollection[StoredShard],
    workspace: Workspace,
    held_out: PCollection[HeldOut],
    buckets: int | None,
    contaminated: Any,
) -> Scanned:
    """`contaminated` is a side input with the hash of each text that has to leave, and the cause."""
    scan = beam.FlatMap(_scan, workspace, beam.pvalue.AsSingleton(held_out), buckets, contaminated)
    outputs = shards | scan.with_outputs(*Scanned._fields)
    scanned = Scanned(*(outputs[name] for name in Scanned._fields))
    return scanned._replace(spent=scanned.spent | beam.CombinePerKey(sum), old_bytes=scanned.old_bytes | Merge(summed))


def _scan(
    stored_shard: StoredShard,
    workspace: Workspace,
    held_out: HeldOut,
    buckets: int | None,
    contaminated: dict[bytes, str],
) -> Iterator[Any]:
    split, first, shard = stored_shard
    if split == TRAIN:
        outputs = _scan_train(shard, workspace, held_out, buckets, contaminated)
    else:
        before = parent_held_out(workspace)[0]
        stored = (column(before, "split") == split) & (column(before, "state") != "withdrawn")
        leaving = column(held_out.table, "state")[stored][first : first + shard.documents] == "withdrawn"
        outputs = _rewrite(split, shard, leaving, workspace)
    yield from starmap(beam.pvalue.TaggedOutput, outputs)


def _scan_train(
    shard: Shard, workspace: Workspace, held_out: HeldOut, buckets: int | None, contaminated: dict[bytes, str]
) -> Iterator[tuple[str, Any]]:
    stale_files, inputs = plans.read_stale(workspace), plans.read_inputs(workspace)
    exclusions = plans.read_exclusions(workspace)
    if not (
        buckets
        or exclusions
        or contaminated
        or plans.may_hold(stale_files, shard)
        or held_out.ids.by_source.keys() & shard.sources.keys()
    ):
        yield from (("spent", (source, totals.tokens)) for source, totals in shard.sources.items())
        return
    try:
        table = read_identified(workspace.root, shard, *_COLUMNS)
    except DatasetError:
        if plans.may_hold(inputs, shard):
            raise
        # Every file that it had documents of is being read again, so a damaged shard can simply go.
        yield "retired", (TRAIN, shard.number)
        return
    stale_index = plans.file_index(table, stale_files)
    stale = stale_index >= 0
    causes = (
        pa.array(map(contaminated.get, table["hash"].to_pylist()), pa.string())
        if contaminated
        else pa.nulls(len(table))
    )
    reasons = {
        0: stale,
        Status.EXCLUDED: exclusions.matches(table),
        Status.HELD_OUT_COPY: held_out.ids.matches(table),
        Status.CONTAMINATED: causes.is_valid().to_numpy(zero_copy_only=False),
    }
    status = np.select(list(reasons.values()), list(map(int, reasons))).astype(np.uint8)
    evicted = status > 0
    staying = table.filter(~(stale | evicted))
    for source in shard.sources:
        yield "spent", (source, int(column(staying.filter(pc.field("source") == source), "tokens").sum()))
    yield from (("copies", each) for each in (bucketed(column(staying, "hash"), buckets) if buckets else ()))
    yield "old_bytes", summed([np.column_stack([stale_index, column(table, "text_bytes")])[stale]])
    if evicted.any():
        # Parts have positions from zero.
        yield "dropped", Drops(shard.number - 2**40, shard_segment(workspace.root, shard), status, causes)
        yield "evicted", plans.file_index(table.filter(evicted), inputs)
    yield from _rewrite(TRAIN, shard, stale | evicted, workspace)


def _rewrite(split: str, shard: Shard, leaving: Array, workspace: Workspace) -> Iterator[tuple[str, Any]]:
    if leaving.any():
        yield "retired", (split, shard.number)
    if leaving.any() and not leaving.all():
        # A damaged shard must not come back with a fresh checksum.
        for file in shard.files:
            check_listed(workspace.root, file)
        rows, tokens = (
            np.flatnonzero(~leaving),
            column(read_listed_table(workspace.root, shard.files.documents, DOCUMENTS, "tokens"), "tokens"),
        )
        yield (
            "assigned",
            ((split, shard.number), DocumentRefs.of(0, shard_segment(workspace.root, shard), rows, tokens[rows])),
        )
