"""The Beam graph of a refresh: that of a build, for the new and changed files, joined to the parent version."""

from typing import Any

import apache_beam as beam

from tokenmill.pipelines.graph import MakeParts, WriteFiles
from tokenmill.pipelines.job import Job
from tokenmill.transforms.composite import PCollection
from tokenmill.transforms.documents.read import ReadPlan
from tokenmill.transforms.refresh.dropped import RewriteDropped
from tokenmill.transforms.refresh.held_out import KeepHeldOut
from tokenmill.transforms.refresh.restore import RestoreDuplicates, unusable_copies
from tokenmill.transforms.refresh.shards import ScanShards
from tokenmill.transforms.select.hold_out import AddIds, MarkHeldOut
from tokenmill.transforms.select.train import SelectTrain
from tokenmill.transforms.stored import ListDropped, ListShards
from tokenmill.transforms.write.commit import Commit


def refresh_graph(pipeline: Any, job: Job) -> PCollection[int]:
    """The result holds the version's number once it is committed."""
    recipe, workspace, buckets = job.recipe, job.workspace, job.hash_buckets
    parts = pipeline | ReadPlan(workspace) | MakeParts(job)
    held_out = parts | KeepHeldOut(workspace, job.drop_carried) | AddIds(parts, recipe)

    shards = pipeline | ListShards(workspace.root, workspace.version - 1)
    pages = pipeline | ListDropped(workspace.root, workspace.version - 1)
    parent = shards | ScanShards(workspace, held_out, buckets if recipe.dedup else None)

    # The texts that the parent keeps are not added again. For those that it loses, duplicates are read again.
    existing, restored = [], []
    if recipe.dedup:
        existing = [parent.copies, pages | beam.FlatMap(unusable_copies, workspace, buckets)]
    if recipe.dedup and (job.has_stale or recipe.sources_with_ids):
        units, rows = pages | RestoreDuplicates(workspace, recipe, buckets, existing, job.digests, job.units)
        restored.append(rows)
        parts = (parts, units | "Read duplicates" >> MakeParts(job)) | beam.Flatten() | beam.Reshuffle()
    inherited_pages, old_excluded = pages | RewriteDropped(workspace, restored)

    selected = parts | MarkHeldOut(held_out) | SelectTrain(recipe, buckets, existing, parent.spent)
    results = selected | WriteFiles(job, held_out, [parent.assigned], [parent.dropped])
    results |= {"retired": parent.retired, "evicted": parent.evicted, "old_bytes": parent.old_bytes}
    return (results | {"inherited_pages": inherited_pages, "old_excluded": old_excluded}) | Commit(workspace)
