"""The Beam graph of a refresh: that of a build, for the new and changed files, joined to the parent version."""

from typing import Any

import apache_beam as beam

from tokenmill.pipelines.graph import MakeParts, ProtectHeldOut, WriteFiles
from tokenmill.pipelines.job import Job
from tokenmill.stages.registry import text_stages
from tokenmill.transforms.composite import PCollection
from tokenmill.transforms.documents.apply import ApplyStages
from tokenmill.transforms.documents.read import ReadDocuments, ReadPlan
from tokenmill.transforms.refresh.dropped import RewriteDropped
from tokenmill.transforms.refresh.held_out import KeepHeldOut, excluded_rows
from tokenmill.transforms.refresh.restore import RestoreDuplicates, unusable_copies
from tokenmill.transforms.refresh.shards import ScanShards
from tokenmill.transforms.select.hold_out import AddIds
from tokenmill.transforms.select.near_copies import FindContaminated
from tokenmill.transforms.select.train import SelectTrain
from tokenmill.transforms.stored import ListDropped, ListShards
from tokenmill.transforms.write.commit import Commit


def refresh_graph(pipeline: Any, job: Job) -> PCollection[int]:
    """The result holds the version's number once it is committed."""
    recipe, workspace, buckets = job.recipe, job.workspace, job.hash_buckets
    parts = pipeline | ReadPlan(workspace) | MakeParts(job)
    held_out = parts | KeepHeldOut(workspace, job.drop_carried) | AddIds(parts, recipe)

    # Texts that are newly kept out of train have to be looked for in the files that are not tokenized again.
    results: dict[str, PCollection[Any]] = {}
    contaminated: Any = {}
    if job.added_texts:
        units = pipeline | "Plan unchanged" >> ReadPlan(workspace, "unchanged")
        batches = units | ReadDocuments(job.readers, workspace) | ApplyStages(text_stages(recipe, words=True))
        found, results["contaminated"] = batches | FindContaminated(job.added_texts)
        contaminated = beam.pvalue.AsDict(found)

    shards = pipeline | ListShards(workspace.root, workspace.version - 1)
    pages = pipeline | ListDropped(workspace.root, workspace.version - 1)
    parent = shards | ScanShards(workspace, held_out, buckets if recipe.dedup else None, contaminated)

    # The texts that the parent keeps are not added again. For those that it loses, duplicates are read again.
    existing, restored = [], []
    if recipe.dedup:
        existing = [parent.copies, pages | beam.FlatMap(unusable_copies, workspace, buckets)]
    if recipe.dedup and (job.has_stale or job.added_texts or recipe.sources_with_ids):
        units, rows = pages | RestoreDuplicates(workspace, recipe, buckets, existing, job.digests, job.units)
        restored.append(rows)
        parts = (parts, units | "Read duplicates" >> MakeParts(job)) | beam.Flatten() | beam.Reshuffle()
    inherited_pages, old_excluded = pages | RewriteDropped(workspace, restored)

    parts, protected = parts | ProtectHeldOut(job, held_out)
    selected = parts | SelectTrain(recipe, buckets, existing, parent.spent)
    dropped = [parent.dropped, *([held_out | beam.FlatMap(excluded_rows, workspace)] if job.has_exclusions else [])]
    results |= protected | (selected | WriteFiles(job, held_out, [parent.assigned], dropped))
    results |= {"retired": parent.retired, "evicted": parent.evicted, "old_bytes": parent.old_bytes}
    results |= {"inherited_pages": inherited_pages, "old_excluded": old_excluded}
    return results | Commit(workspace, job.runner)
