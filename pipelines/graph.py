"""The Beam graph of a build.

plan ─► read ─► clean ─► filter ─► find words ─► tokenize ─► count bytes ─► add boundaries ─► write parts
                                                                                 keys and counts only │
commit ◄─ write shards ◄─ assign shards ◄─ shuffle ◄─ budgets ◄─ deduplicate ◄─ near copies ◄─ hold out

`refresh_graph.py` joins the same steps to what a refresh takes over from its parent version.
"""

from collections.abc import Sequence
from typing import Any

import apache_beam as beam

from tokenmill.pipelines.job import Job
from tokenmill.schemas.part import DocumentRefs, Part
from tokenmill.schemas.plan import Unit
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.documents.apply import ApplyStages
from tokenmill.transforms.documents.fields import CheckOptionalFields, FindFieldsType
from tokenmill.transforms.documents.read import ReadDocuments, ReadPlan
from tokenmill.transforms.refresh.carried import TokenizeCarried
from tokenmill.transforms.refresh.held_out import KeepHeldOut
from tokenmill.transforms.select.hold_out import AddIds, ChooseHeldOut, HeldOut, MarkExcluded, MarkHeldOut
from tokenmill.transforms.select.near_copies import MarkNearCopies, MeasureOverlap, ProtectTexts
from tokenmill.transforms.select.shuffle import Shuffle, levels_for
from tokenmill.transforms.select.train import SelectTrain
from tokenmill.transforms.write.commit import Commit
from tokenmill.transforms.write.dropped import Drops, RecordDrops
from tokenmill.transforms.write.partition import PartitionRows
from tokenmill.transforms.write.parts import NumberRows, SkipFinished, WriteParts
from tokenmill.transforms.write.shards import Assigned, AssignShards, WriteShards


def build_graph(pipeline: Any, job: Job) -> PCollection[int]:
    """The result holds the version's number once it is committed."""
    return pipeline | ReadPlan(job.workspace) | MakeParts(job) | MakeFirstVersion(job)


@transform
def MakeParts(units: PCollection[Unit], job: Job) -> PCollection[Part]:
    """The top row of the diagram. Parts that an earlier run finished are taken up."""
    units, finished = units | SkipFinished(job.workspace)
    batches = units | ReadDocuments(job.readers, job.workspace, job.spread)
    parts = (batches | ApplyStages(job.stages) | WriteParts(job.workspace), finished) | NumberRows()
    return parts | CheckOptionalFields(job.checked_sources) if job.checked_sources else parts


@transform
def MakeFirstVersion(parts: PCollection[Part], job: Job) -> PCollection[int]:
    """The bottom row. Only keys and counts travel here, and the tokens stay in storage."""
    recipe, workspace = job.recipe, job.workspace
    carried = []
    if recipe.validation_from:
        chosen = parts | KeepHeldOut(workspace, drop_carried=False)
        carried.append(chosen | TokenizeCarried(recipe, workspace, job.stages))
    else:
        chosen, parts = parts | ChooseHeldOut(recipe, workspace, fanout=job.units // 1000)
    held_out = chosen | AddIds(parts, recipe)
    parts, results = parts | ProtectHeldOut(job, held_out)
    selected = parts | SelectTrain(recipe, job.hash_buckets)
    if results:
        results["overlap"] = selected | MeasureOverlap(results["protected"])
    results |= selected | WriteFiles(job, held_out, more_held_out=carried)
    return results | Commit(workspace, job.runner)


@transform
def ProtectHeldOut(
    parts: PCollection[Part], job: Job, held_out: PCollection[HeldOut]
) -> tuple[PCollection[Part], dict[str, PCollection[Any]]]:
    """Mark takedowns, the held-out documents, their copies and near copies. Also gives what `Commit` takes of that."""
    if job.has_exclusions:
        parts = parts | MarkExcluded(job.workspace)
    marked = parts | MarkHeldOut(held_out)
    if not job.known_texts:
        return marked, {}
    protected = parts | ProtectTexts(held_out, job.recipe, job.workspace, job.known_texts)
    marked, counts = marked | MarkNearCopies(protected)
    return marked, {"protected": protected, "near_copies": counts}


@transform
def WriteFiles(
    parts: PCollection[Part],
    job: Job,
    held_out: PCollection[HeldOut],
    more_assigned: Sequence[PCollection[Assigned]] = (),
    more_drops: Sequence[PCollection[Drops]] = (),
    more_held_out: Sequence[PCollection[tuple[str, DocumentRefs]]] = (),
) -> dict[str, PCollection[Any]]:
    """Write the shards and the ledger of dropped rows, and give what `Commit` takes."""
    recipe, workspace = job.recipe, job.workspace
    train, held, drops, tallies = parts | PartitionRows(held_out, recipe.shuffle_seed)
    if recipe.shuffle_seed is not None:
        train = train | Shuffle(workspace, levels_for(job.weight // 2), recipe.eos)
    documents: tuple[PCollection[Any], ...] = (train, held, *more_held_out)
    assigned = documents | AssignShards(recipe.shard_tokens, job.first_shard)
    if more_drops:
        drops = (drops, *more_drops) | beam.Flatten() | beam.Reshuffle()
    typed = {"fields": parts | FindFieldsType(job.fields)} if job.fields else {}
    return typed | {
        "shards": (*assigned, *more_assigned) | WriteShards(workspace, recipe.eos, **typed),
        "pages": drops | RecordDrops(workspace),
        "held_out": held_out,
        "tallies": tallies,
    }
