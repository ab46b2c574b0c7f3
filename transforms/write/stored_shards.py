"""Carry out what has been settled about the parent's shards: list them again, rewrite them, or move their documents."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam
import numpy as np
import pyarrow as pa

from tokenmill.schemas.listed_file import File
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.part import DocumentRefs
from tokenmill.schemas.removed import removed_documents
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import DOCUMENTS, column, parquet_bytes
from tokenmill.selection.settling import Settled
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import MapPairs, PCollection, transform
from tokenmill.transforms.write.shards import Assigned

_SHARDS_PER_REMOVED_TABLE = 256


class TakenOver(NamedTuple):
    unchanged: PCollection[tuple[str, Shard]]
    rewritten: PCollection[Assigned]
    """The documents that stay in a shard of the same number."""
    moved: PCollection[DocumentRefs]
    """The train documents that fill new shards, if train is laid out anew."""
    removed: PCollection[tuple[int, File]]
    """The tables by which a loader finds its place although documents have left."""


@transform
def TakeOverShards(settled: PCollection[Settled], workspace: Workspace) -> TakenOver:
    outputs = settled | beam.FlatMap(_take_over, workspace).with_outputs(*TakenOver._fields)
    removed = outputs.removed | beam.GroupByKey() | MapPairs(_publish_removed, workspace)
    return TakenOver(outputs.unchanged, outputs.rewritten, outputs.moved, removed)


def _take_over(settled: Settled, workspace: Workspace) -> Iterator[Any]:
    plan, (root, _) = plans.read_plan(workspace), plans.read_holder(workspace)
    split, _, shard = settled.stored
    moves = split == TRAIN and plan.layout != "append"
    if settled.is_unchanged and plan.inherits_files and not moves:
        yield beam.pvalue.TaggedOutput("unchanged", (split, shard))
        return
    table = read_listed_table(root, shard.files.documents, DOCUMENTS, "source", "tokens", "hash")
    if split == TRAIN and plan.keeps_lineage and not settled.stays.all():
        removed = removed_documents(shard.number, table, settled.stays)
        yield beam.pvalue.TaggedOutput("removed", (shard.number // _SHARDS_PER_REMOVED_TABLE, removed))
    rows = np.flatnonzero(settled.stays)
    if len(rows):
        refs = DocumentRefs.of(settled.position, settled.segment(root), rows, column(table, "tokens")[rows])
        if moves:
            yield beam.pvalue.TaggedOutput("moved", refs)
        else:
            yield beam.pvalue.TaggedOutput("rewritten", ((split, shard.number), refs))
    workspace.beat()


def _publish_removed(number: int, tables: Iterable[Any], workspace: Workspace) -> tuple[int, File]:
    table = pa.concat_tables(tables).sort_by([("shard", "ascending"), ("index", "ascending")])
    return number, workspace.publish("ledger/removed-{}.parquet", parquet_bytes(table))
