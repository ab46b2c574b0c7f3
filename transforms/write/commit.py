"""Commit: assemble the manifest from what workers wrote, check that nothing vanished, and create the version."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from operator import attrgetter, itemgetter
from typing import Any

import apache_beam as beam
import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.schemas.changes import Report
from tokenmill.schemas.errors import JobError, MissingFileError
from tokenmill.schemas.exclusions import Exclusions
from tokenmill.schemas.listed_file import File
from tokenmill.schemas.manifest import (
    CONVERSATIONS,
    ID_PREFIXES,
    MIXTURE,
    PHASES,
    SHARD_PAGES,
    SHARDS_PER_PAGE,
    SPAN_PAIRS,
    Counts,
    DroppedPage,
    Ledger,
    Manifest,
    Shard,
    ShardPage,
    SplitEntry,
    fingerprint,
)
from tokenmill.schemas.markup import marker_pairs
from tokenmill.schemas.overlap import BenchmarkLeaks, SplitOverlap
from tokenmill.schemas.plan import Plan
from tokenmill.schemas.protected import RULE_VERSION
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import GROUPS, HELD_OUT, SKIPPED, column, table_of
from tokenmill.selection.held_out import HeldOut
from tokenmill.stages.registry import in_order
from tokenmill.storage import files
from tokenmill.storage.dataset import history
from tokenmill.storage.dataset.lineage import lineage_after
from tokenmill.storage.dataset.listed_tables import ledger_bytes
from tokenmill.storage.dataset.versions import read_listed
from tokenmill.storage.urls import join
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.review.review import Reviewed
from tokenmill.transforms.select.near_copies import Protected
from tokenmill.transforms.side_inputs import as_iter
from tokenmill.transforms.stored import Page
from tokenmill.transforms.write.clear import ClearWork
from tokenmill.transforms.write.file_ledger import file_ledger
from tokenmill.transforms.write.protected import publish_protected


@dataclass(frozen=True, kw_only=True)
class Results:
    """The side inputs of the commit. Most have a single element, or none if their step did not run."""

    reviewed: Iterable[Reviewed]
    held_out: Iterable[HeldOut]
    shards: Iterable[tuple[str, Shard]]
    in_train: Iterable[pa.Table]
    new_pages: Iterable[Page]
    old_pages: Iterable[Page] = ()
    removed: Iterable[tuple[int, File]] = ()
    exclusions: Iterable[Exclusions] = ()
    protected: Iterable[Protected] = ()
    benchmarks: Iterable[dict[str, BenchmarkLeaks]] = ()
    overlap: Iterable[dict[str, SplitOverlap]] = ()
    fields: Iterable[bytes] = ()


@transform
def Commit(results: dict[str, PCollection[Any]], workspace: Workspace, runner: str) -> PCollection[int]:
    """Takes the collections that `Results` names, and gives the number of the version once it is committed."""
    sides = {each.name: as_iter(results[each.name]) for each in fields(Results) if each.name in results}
    committed = results["shards"].pipeline | beam.Impulse() | beam.FlatMap(_commit, workspace, **sides)
    return committed | ClearWork(workspace, runner)


def _commit(_: object, workspace: Workspace, **results: Any) -> Iterator[int]:
    try:
        commit(workspace, Results(**results))
    except MissingFileError:
        # A repeat of this step finds the workspace cleared.
        if not history.committed(workspace):
            raise
    yield workspace.version


def commit(workspace: Workspace, results: Results) -> None:
    plan = plans.read_plan(workspace)
    (reviewed,), (held_out,) = results.reviewed, results.held_out
    parent = plans.read_holder(workspace)[1] if plan.parent else None
    # A subset is a dataset of its own, so its parent is no earlier version of it.
    earlier = parent if plan.inherits_files else None
    exclusions = next(iter(results.exclusions), Exclusions())
    shards = _by_split(results.shards, held_out)
    splits = {name: _paged(workspace, name, SplitEntry.of(listed)) for name, listed in shards.items()}
    inputs = file_ledger(reviewed.files, results.in_train)
    ledger = _publish_ledger(workspace, results, inputs, exclusions, shards)
    read = int(column(inputs, "rows").sum()) if len(reviewed.files) else reviewed.rows
    digest = fingerprint(shards.items())
    subsets = parent.subsets if parent else []
    lineage = []
    if earlier and plan.keeps_lineage:
        lineage = lineage_after(
            workspace.root, earlier, [file for _, file in sorted(results.removed, key=itemgetter(0))]
        )

    manifest = Manifest(
        required_features=_features(plan, splits, exclusions),
        version=workspace.version,
        parent=earlier.version if earlier else None,
        fingerprint=digest,
        first_fingerprint=earlier.first_fingerprint if earlier else digest,
        recipe=plan.recipe.deciding(),
        revisions=plan.revisions,
        tokenizer=plan.tokenizer,
        counts=_counts(read, held_out, splits, ledger.dropped, reviewed.report),
        splits=splits,
        ledger=ledger,
        quotas=held_out.quotas,
        free_of_near_copies=plan.is_free_of_near_copies,
        near_copy_rule=parent.near_copy_rule if parent and not plan.options.reads_sources else RULE_VERSION,
        benchmarks=next(iter(results.benchmarks), {}),
        overlap=next(iter(results.overlap), {}),
        fields_schema=next(iter(results.fields), None),
        lineage=lineage,
        index=plan.index,
        subsets=[*subsets, plan.subset] if plan.subset else subsets,
        next_shard=max(plan.first_shard, *(shard.number + 1 for shard in shards.get(TRAIN, ())), 0),
        lengths=reviewed.report.lengths,
        remarks=reviewed.report.remarks,
    )
    for file in plan.tokenizer.stored_files:
        if not earlier or file not in earlier.tokenizer.stored_files:
            data = read_listed(plan.tokenizer_root, file)
            if not files.create(join(workspace.root, file.path), data, workspace.scratch):
                raise history.conflict(workspace)
    if plan.options.reads_sources:
        history.remember_stamps(workspace.root, inputs)
    record = msgspec.structs.replace(plan.record, report=reviewed.report)
    history.create_version(workspace, manifest, record, plan.recipe.operating())


def _features(plan: Plan, splits: dict[str, SplitEntry], exclusions: Exclusions) -> list[str]:
    """Return what a reader must know of, if it is not to misread this version."""
    recipe = plan.recipe
    is_used = {
        SHARD_PAGES: any(split.shard_pages for split in splits.values()),
        CONVERSATIONS: bool(plan.tokenizer.chat),
        SPAN_PAIRS: len(marker_pairs(recipe.unscored_span)) > 1,
        MIXTURE: any((source.weight, source.repeats) != (None, None) for source in recipe.sources),
        PHASES: bool(recipe.phases),
        ID_PREFIXES: bool(exclusions.prefixes),
    }
    return [feature for feature, used in is_used.items() if used]


def _publish_ledger(
    workspace: Workspace, results: Results, inputs: pa.Table, exclusions: Exclusions, shards: dict[str, list[Shard]]
) -> Ledger:
    plan, (held_out,) = plans.read_plan(workspace), results.held_out

    def publish(name: str, table: pa.Table) -> File:
        return workspace.publish(f"ledger/{name}-{{}}.parquet", ledger_bytes(table))

    def publish_any(name: str, table: pa.Table) -> File | None:
        return publish(name, table) if len(table) else None

    skipped = pa.Table.from_pylist([dict(zip(SKIPPED.names, row, strict=True)) for row in plan.skipped], SKIPPED)
    pages = [*sorted(results.old_pages, key=itemgetter(0)), *sorted(results.new_pages, key=itemgetter(0))]
    dropped = [page for _, page in pages]
    protected = next(iter(results.protected), None)
    return Ledger(
        files=publish("files", inputs.drop_columns("stamp")),
        held_out=publish("held_out", table_of(HELD_OUT, {}, held_out.table)),
        held_out_ids=publish("held_out_ids", held_out.ids.table),
        dropped=dropped,
        skipped=publish_any("skipped", skipped),
        protected=publish_protected(protected, shards, dropped, workspace) if protected else None,
        held_out_groups=publish_any("held_out_groups", table_of(GROUPS, {"group": held_out.groups})),
        exclusions=publish_any("exclusions", exclusions.table),
    )


def _by_split(shards: Iterable[tuple[str, Shard]], held_out: HeldOut) -> dict[str, list[Shard]]:
    """Return the shards of each split that has any, with train first."""
    listed: dict[str, list[Shard]] = {name: [] for name in (TRAIN, *held_out.table["split"].unique().to_pylist())}
    for name, shard in shards:
        listed[name].append(shard)
    return {name: sorted(own, key=attrgetter("number")) for name, own in listed.items() if own}


def _counts(
    read: int, held_out: HeldOut, splits: dict[str, SplitEntry], pages: list[DroppedPage], report: Report
) -> Counts:
    dropped = sum((Counter(page.dropped) for page in pages), Counter[str]())
    counts = Counts(
        read=read,
        carried=int(np.count_nonzero(column(held_out.table, "state") == "carried")),
        kept=sum(split.documents for split in splits.values()),
        lossy=sum(split.lossy for split in splits.values()),
        nul_stripped=sum(split.nul_stripped for split in splits.values()),
        dropped=in_order(dropped),
    )
    # The rows read were counted by the readers, and the rows kept or dropped by the writers of the shards and the
    # ledger. The two counts must agree.
    if counts.read + counts.carried != counts.kept + dropped.total() or counts.dropped != report.dropped:
        raise JobError(f"rows were lost or repeated on the way, so nothing was committed: {counts}.")
    return counts


def _paged(workspace: Workspace, name: str, split: SplitEntry) -> SplitEntry:
    if len(split.shards) <= SHARDS_PER_PAGE:
        return split
    pages = [
        ShardPage(
            shards=len(listed),
            documents=sum(shard.documents for shard in listed),
            tokens=sum(shard.tokens for shard in listed),
            file=workspace.publish(f"{name}/shards-{{}}.json", msgspec.json.encode(listed)),
        )
        for listed in (split.shards[at : at + SHARDS_PER_PAGE] for at in range(0, len(split.shards), SHARDS_PER_PAGE))
    ]
    return msgspec.structs.replace(split, shards=[], shard_pages=pages)
