"""The Beam graph of a build and of a refresh. A build is a refresh with nothing to take over."""

from operator import attrgetter

import apache_beam as beam

from tokenmill.pipelines.job import Job
from tokenmill.transforms import AttachByteLengths, CleanText, InsertBoundaries, Tokenize
from tokenmill.transforms.commit import CommitManifest
from tokenmill.transforms.dropped import RecordDrops
from tokenmill.transforms.grouping import Deal, PCollection
from tokenmill.transforms.held_out_ids import BarIds
from tokenmill.transforms.hold_out import ChooseHeldOut, MarkHeldOut
from tokenmill.transforms.inherit import KeepHeldOut, ListDropped, RewriteDropped, ScanShards
from tokenmill.transforms.parts import NumberRows, SkipFinished, WriteParts
from tokenmill.transforms.read import ReadDocuments, ReadPlan
from tokenmill.transforms.revive import ReviveDuplicates, unusable_copies
from tokenmill.transforms.select_train import SelectTrain
from tokenmill.transforms.settle import Settle
from tokenmill.transforms.shards import AssignShards, ListShards, WriteShards
from tokenmill.transforms.shuffle import Shuffle, levels_for


def build_graph(pipeline: beam.Pipeline, job: Job) -> PCollection:
    """Returns a collection that holds the version's number once it is committed."""
    parts = pipeline | "Plan" >> ReadPlan(job.workspace) | "Tokenize units" >> _tokenize_units(job)
    return to_version(parts, job) if job.workspace.version == 1 else _to_next_version(parts, job)


@beam.ptransform_fn  # type: ignore[untyped-decorator]
def _tokenize_units(units: PCollection, job: Job) -> PCollection:
    units, finished = units | "Skip finished" >> SkipFinished(job.workspace)
    parts = to_parts(units | "Read" >> ReadDocuments(job.readers, job.workspace, spread=job.spread), job)
    return (parts, finished) | "Number rows" >> NumberRows()


def to_parts(batches: PCollection, job: Job) -> PCollection:
    """RawBatches → Parts. Runners fuse these stages, so a batch passes through them by reference."""
    recipe, tokenizer = job.recipe, job.tokenizer
    return (
        batches
        | "Clean" >> CleanText(recipe.nul)
        | "Tokenize" >> Tokenize(tokenizer, recipe.max_document_bytes)
        | "Count bytes" >> AttachByteLengths(tokenizer, recipe.unscored_span)
        | "Insert BOS" >> InsertBoundaries(tokenizer, eos=recipe.eos)
        | "Write parts" >> WriteParts(job.workspace)
    )


def to_version(parts: PCollection | tuple[PCollection, ...], job: Job) -> PCollection:
    """Parts → a committed first version. From here on only keys and counts travel; the tokens stay in storage."""
    if isinstance(parts, tuple):
        parts = parts | "Number rows" >> NumberRows()
    held_out = _with_ids(parts | "Choose held out" >> ChooseHeldOut(job.recipe, fanout=job.units // 1000), parts, job)
    parts = parts | "Hold out" >> MarkHeldOut(held_out) | "Select train" >> SelectTrain(job.recipe, _buckets(job))
    return _write(parts, held_out, job, {})


def _to_next_version(parts: PCollection, job: Job) -> PCollection:
    pipeline, recipe, workspace = parts.pipeline, job.recipe, job.workspace
    shards = pipeline | "Parent" >> beam.Create([workspace.version - 1]) | "Parent shards" >> ListShards(workspace.root)
    pages = pipeline | "Parent drops" >> ListDropped(workspace)
    held_out = _with_ids(parts | "Keep held out" >> KeepHeldOut(workspace, drop_carried=job.drop_carried), parts, job)
    parent = shards | "Scan shards" >> ScanShards(workspace, held_out, _buckets(job) if recipe.dedup else None)

    copies: tuple[PCollection, ...] = ()
    revived, with_ids = None, [source.name for source in recipe.sources if source.id_field]
    if recipe.dedup:
        copies = parent["copies"], pages | "Unusable texts" >> beam.FlatMap(unusable_copies, workspace, _buckets(job))
    if recipe.dedup and (job.has_stale or with_ids):
        revive = ReviveDuplicates(workspace, _buckets(job), copies, job.settings, job.units, with_ids)
        units, revived = pages | "Revive duplicates" >> revive
        again = units | "Tokenize duplicates" >> _tokenize_units(job)
        parts = (parts, again) | "All parts" >> Deal(attrgetter("origin.position"))
    parent["inherited_pages"], parent["old_excluded"] = pages | "Rewrite drops" >> RewriteDropped(workspace, revived)

    spent = parent["spent"] | "Spent tokens" >> beam.CombinePerKey(sum)
    select = SelectTrain(recipe, _buckets(job), copies, spent)
    del parent["copies"], parent["spent"]
    return _write(parts | "Hold out" >> MarkHeldOut(held_out) | "Select train" >> select, held_out, job, parent)


def _with_ids(held_out: PCollection, parts: PCollection, job: Job) -> PCollection:
    with_ids = [source.name for source in job.recipe.sources if source.id_field]
    return parts | "Bar ids" >> BarIds(held_out, with_ids) if with_ids else held_out


def _write(parts: PCollection, held_out: PCollection, job: Job, parent: dict[str, PCollection]) -> PCollection:
    recipe, workspace = job.recipe, job.workspace
    settled = parts | "Settle" >> Settle(held_out, recipe.shuffle_seed)
    train, dropped = settled["train"], settled["dropped"]
    if recipe.shuffle_seed is not None:
        train = train | "Shuffle" >> Shuffle(workspace, levels_for(job.weight // 2), eos=recipe.eos)
    placed = (train, settled["held_out"]) | "Assign shards" >> AssignShards(recipe.shard_tokens, job.first_shard)
    if parent:
        placed = (*placed, parent.pop("placed"))
        dropped = (dropped, parent.pop("dropped")) | "All drops" >> Deal(attrgetter("position"))
    results = parent | {"held_out": held_out, "tallies": settled["tallies"]}
    results["shards"] = placed | "Write shards" >> WriteShards(workspace, eos=recipe.eos)
    results["pages"] = dropped | "Record drops" >> RecordDrops(workspace)
    return results | "Commit" >> CommitManifest(workspace)


def _buckets(job: Job) -> int:
    """Enough hash ranges that one holds a few million documents at most, even if they are short."""
    return 4 + (job.weight >> 28) + (job.parent_documents >> 20)
