"""The Beam graph of a build and of a refresh. A build is a refresh with nothing to take over."""

from dataclasses import dataclass

import apache_beam as beam

from tokenmill.pipelines.job import Job
from tokenmill.transforms import AttachByteLengths, CleanText, InsertBoundaries, Tokenize
from tokenmill.transforms.budgets import FillBudgets
from tokenmill.transforms.commit import CommitManifest
from tokenmill.transforms.deduplicate import Deduplicate
from tokenmill.transforms.dropped import RecordDrops
from tokenmill.transforms.grouping import PCollection
from tokenmill.transforms.held_out_ids import BarIds
from tokenmill.transforms.hold_out import ChooseHeldOut, MarkHeldOut
from tokenmill.transforms.inherit import KeepHeldOut, ListDropped, RewriteDropped, RewriteShards, SpentTokens
from tokenmill.transforms.parts import NumberRows, SkipFinished, WriteParts
from tokenmill.transforms.read import ReadDocuments, ReadPlan
from tokenmill.transforms.revive import ExistingCopies, ReviveDuplicates
from tokenmill.transforms.settle import DropUnusable, Settle
from tokenmill.transforms.shards import AssignShards, ListShards, WriteShards
from tokenmill.transforms.shuffle import Shuffle, levels_for


@dataclass
class _Parent:
    """The collections that a refresh draws from its parent version."""

    shards: PCollection
    pages: PCollection
    copies: tuple[PCollection, ...] = ()
    revived: PCollection | None = None


def build_graph(pipeline: beam.Pipeline, job: Job) -> PCollection:
    """Returns a collection that holds the version's number once it is committed."""
    workspace, parent = job.workspace, None
    units = pipeline | "Plan" >> ReadPlan(workspace)
    if workspace.version > 1:
        parent = _Parent(
            pipeline | "Parent" >> beam.Create([workspace.version - 1]) | "Parent shards" >> ListShards(workspace.root),
            pipeline | "Parent drops" >> ListDropped(workspace),
        )
        if job.recipe.dedup:
            parent.copies = (parent.shards, parent.pages) | "Parent texts" >> ExistingCopies(workspace, _buckets(job))
        if job.recipe.dedup and job.has_stale:
            revive = ReviveDuplicates(workspace, _buckets(job), parent.copies, job.settings, job.units)
            again, parent.revived = parent.pages | "Revive duplicates" >> revive
            units = (units, again) | "All units" >> beam.Flatten()
    units, finished = units | "Skip finished" >> SkipFinished(workspace)
    parts = to_parts(units | "Read" >> ReadDocuments(job.readers, workspace, spread=job.spread), job)
    return to_version((parts, finished), job, parent)


def to_parts(batches: PCollection, job: Job) -> PCollection:
    """RawBatches → Parts. Runners fuse these stages, so a batch passes through them by reference."""
    recipe, tokenizer = job.recipe, job.tokenizer
    return (
        batches
        | "Clean" >> CleanText(recipe.nul)
        | "Tokenize" >> Tokenize(tokenizer)
        | "Count bytes" >> AttachByteLengths(tokenizer, recipe.unscored_span)
        | "Insert BOS" >> InsertBoundaries(tokenizer, eos=recipe.eos)
        | "Write parts" >> WriteParts(job.workspace)
    )


def to_version(written: tuple[PCollection, ...], job: Job, parent: _Parent | None = None) -> PCollection:
    """Parts → a committed version. From here on only keys and counts travel; the tokens stay in storage."""
    recipe, workspace = job.recipe, job.workspace
    parts = written | "Number rows" >> NumberRows()

    keep = KeepHeldOut(workspace, drop_carried=job.drop_carried)
    held_out = parts | "Choose held out" >> (keep if parent else ChooseHeldOut(recipe, fanout=job.units // 1000))
    if with_ids := [source.name for source in recipe.sources if source.id_field]:
        held_out = parts | "Bar ids" >> BarIds(held_out, with_ids)
    parts = parts | "Hold out" >> MarkHeldOut(held_out)
    if recipe.dedup:
        parts = parts | "Deduplicate" >> Deduplicate(_buckets(job), parent.copies if parent else ())
    parts = parts | "Drop unusable" >> DropUnusable(recipe.lossy, eos=recipe.eos)
    if budgets := {source.name: source.token_budget for source in recipe.sources if source.token_budget is not None}:
        spent = parent.shards | "Spent tokens" >> SpentTokens(workspace) if parent else None
        parts = parts | "Fill budgets" >> FillBudgets(budgets, recipe.sample_seed, spent)
    settled = parts | "Settle" >> Settle(held_out, recipe.shuffle_seed)

    train = settled["train"]
    if recipe.shuffle_seed is not None:
        train = train | "Shuffle" >> Shuffle(workspace, levels_for(job.weight // 2), eos=recipe.eos)
    placed = (train, settled["held_out"]) | "Assign shards" >> AssignShards(recipe.shard_tokens, job.first_shard)

    results = {"held_out": held_out, "tallies": settled["tallies"]}
    if parent:
        staying, results["retired"] = parent.shards | "Rewrite shards" >> RewriteShards(workspace, held_out)
        results["inherited_pages"] = parent.pages | "Rewrite drops" >> RewriteDropped(workspace, parent.revived)
        placed = (*placed, staying)
    results["shards"] = placed | "Write shards" >> WriteShards(workspace, eos=recipe.eos)
    results["pages"] = settled["dropped"] | "Record drops" >> RecordDrops(workspace)
    return results | "Commit" >> CommitManifest(workspace)


def _buckets(job: Job) -> int:
    """Enough hash ranges that one holds a few million documents at most, even if they are short."""
    return 4 + (job.weight >> 28) + (job.parent_documents >> 20)
