"""Load the parent's index as parts, and find the stored documents of the files that are read again."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam

from tokenmill.schemas.part import Extent, Part, StoredShard
from tokenmill.schemas.splits import TRAIN
from tokenmill.selection.cache import save_stored, stored_documents
from tokenmill.selection.index import page_part, shard_part
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import MapPairs, PCollection, transform
from tokenmill.transforms.stored import stored_shards


@transform
def LoadIndex(pipeline: Any, workspace: Workspace) -> PCollection[Part]:
    """Give a part for each of the parent's shards, and for each page of its dropped rows."""
    return pipeline | beam.Impulse() | beam.FlatMap(_listed, workspace) | beam.Reshuffle() | MapPairs(_load, workspace)


def _listed(_: object, workspace: Workspace) -> Iterator[tuple[int, Any]]:
    root, parent = plans.read_holder(workspace)
    unreadable = set(plans.read_plan(workspace).unreadable_shards)
    for number, stored in enumerate(stored_shards(None, root, parent.version)):
        if stored.split != TRAIN or stored.shard.number not in unreadable:
            yield number, stored
    yield from enumerate(parent.ledger.dropped)


def _load(number: int, listed: Any, workspace: Workspace) -> Part:
    if isinstance(listed, StoredShard):
        return shard_part(workspace, number, listed)
    return page_part(workspace, number, listed)


@transform
def FindStored(index: PCollection[Part], workspace: Workspace) -> PCollection[tuple[int, Extent]]:
    """Save the tables by which a row that is read again finds its stored tokens."""
    return index | beam.FlatMap(_stored, workspace) | beam.GroupByKey() | MapPairs(save_stored, workspace)


def _stored(part: Part, workspace: Workspace) -> Iterator[tuple[int, Any]]:
    if not part.shard:
        return
    if part.shard.split != TRAIN or part.shard.shard.number not in plans.read_plan(workspace).damaged_shards:
        yield from stored_documents(part, workspace)
