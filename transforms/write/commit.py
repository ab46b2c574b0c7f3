"""Commit: assemble the manifest from what workers wrote, check that nothing vanished, and create the version."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any

import apache_beam as beam
import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.formats.batching import bad_row_error
from tokenmill.schemas.errors import InputError, JobError, MissingFileError, counted
from tokenmill.schemas.keys import Array
from tokenmill.schemas.listed_file import File
from tokenmill.schemas.manifest import (
    CONVERSATIONS,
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
from tokenmill.schemas.overlap import SplitOverlap
from tokenmill.schemas.plan import JobSpec
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import GROUPS, HELD_OUT, SKIPPED, column, parquet_bytes, table_of
from tokenmill.stages.registry import in_order
from tokenmill.storage import files
from tokenmill.storage.dataset import history
from tokenmill.storage.dataset.versions import read_listed, shards_of
from tokenmill.storage.urls import join
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.refresh.loss_guard import guard_against_loss
from tokenmill.transforms.select.hold_out import HeldOut
from tokenmill.transforms.select.near_copies import Protected, publish_shingles
from tokenmill.transforms.write.clear import ClearWork
from tokenmill.transforms.write.file_ledger import file_ledger
from tokenmill.transforms.write.near_copy_guard import check_near_copies
from tokenmill.transforms.write.partition import PartTally


@dataclass(frozen=True, kw_only=True)
class Results:
    held_out: Iterable[HeldOut]
    tallies: Iterable[PartTally]
    shards: Iterable[tuple[str, Shard]]
    pages: Iterable[tuple[int, DroppedPage]]
    protected: Iterable[Protected] = ()
    near_copies: Iterable[Counter[bytes]] = ()
    contaminated: Iterable[Counter[bytes]] = ()
    overlap: Iterable[dict[str, SplitOverlap]] = ()
    fields: Iterable[bytes] = ()
    inherited_pages: Iterable[tuple[int, DroppedPage]] = ()
    retired: Iterable[tuple[str, int]] = ()
    evicted: Iterable[Array] = ()
    old_bytes: Iterable[Array] = ()
    old_excluded: Iterable[Array] = ()


@transform
def Commit(results: dict[str, PCollection[Any]], workspace: Workspace, runner: str) -> PCollection[int]:
    """Takes the collections that `Results` names, and gives the number of the version once it is committed."""
    sides = {name: beam.pvalue.AsIter(collection) for name, collection in results.items()}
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
    spec = plans.read_spec(workspace)
    parent = history.parent_of(workspace) if workspace.version > 1 else None
    (held_out,) = results.held_out
    shards = _shards(workspace, parent, results, held_out)
    splits = {name: SplitEntry.of(listed) for name, listed in shards.items()}
    pages = [page for _, page in sorted((*results.inherited_pages, *results.pages), key=itemgetter(0))]

    tallies = sorted(results.tallies, key=attrgetter("position"))
    inputs = file_ledger(workspace, spec, tallies, history.next_shard_number(workspace.root, parent), results.evicted)
    read = int(column(inputs, "rows").sum()) if len(plans.read_inputs(workspace)) else sum(t.rows for t in tallies)
    counts = _counts(read, held_out, splits, pages)
    shingles = parent.ledger.shingles if parent else None
    for protected in results.protected:
        matches = sum((*results.near_copies, *results.contaminated), Counter[bytes]())
        check_near_copies(matches, read, protected, shards, workspace, spec)
        shingles = publish_shingles(protected.to_store, workspace) if protected.to_store else shingles
    _check_usable(workspace, spec, counts, splits, pages)
    if parent:
        guard_against_loss(
            workspace, inputs, tallies, results.old_bytes, results.old_excluded, spec.max_removed, parent
        )

    paged = {name: _paged(workspace, name, split) for name, split in splits.items()}
    features = {
        SHARD_PAGES: any(split.shard_pages for split in paged.values()),
        CONVERSATIONS: bool(spec.tokenizer.chat),
        SPAN_PAIRS: len(marker_pairs(spec.recipe["unscored_span"])) > 1,
        PHASES: bool(spec.recipe["phases"]),
        MIXTURE: any((each["weight"], each["repeats"]) != (None, None) for each in spec.recipe["sources"]),
    }
    skipped = table_of(SKIPPED, {name: [row[at] for row in spec.skipped] for at, name in enumerate(SKIPPED.names)})
    groups = table_of(GROUPS, {"group": held_out.groups})
    exclusions = plans.read_exclusions(workspace).table
    manifest = Manifest(
        required_features=[feature for feature, used in features.items() if used],
        version=workspace.version,
        parent=parent.version if parent else None,
        fingerprint=(digest := fingerprint(shards.items())),
        first_fingerprint=parent.first_fingerprint if parent else digest,
        recipe=spec.recipe,
        revisions=spec.revisions,
        tokenizer=spec.tokenizer,
        counts=counts,
        splits=paged,
        quotas=held_out.quotas,
        free_of_near_copies=spec.recipe["near_copies"] == "drop" and (not parent or parent.free_of_near_copies),
        overlap=next(iter(results.overlap), {}),
        fields_schema=next(iter(results.fields), None),
        ledger=Ledger(
            files=workspace.publish("ledger/files-{}.parquet", parquet_bytes(inputs.drop_columns("stamp"))),
            held_out=workspace.publish(
                "ledger/held_out-{}.parquet", parquet_bytes(table_of(HELD_OUT, {}, held_out.table))
            ),
            held_out_ids=workspace.publish("ledger/held_out_ids-{}.parquet", parquet_bytes(held_out.ids.table)),
            dropped=pages,
            skipped=_publish_any(workspace, "skipped", skipped),
            shingles=shingles,
            held_out_groups=_publish_any(workspace, "held_out_groups", groups),
            exclusions=_publish_any(workspace, "exclusions", exclusions),
        ),
    )
    for file in [] if parent else spec.tokenizer.stored_files:
        data = read_listed(workspace.own("pinned"), file)
        if not files.create(join(workspace.root, file.path), data, workspace.scratch):
            raise history.conflict(workspace)
    history.remember_stamps(workspace.root, inputs)
    history.create_version(workspace, manifest, spec.environment | {"committed": time.time()}, spec.operating)


def _publish_any(workspace: Workspace, name: str, table: pa.Table) -> File | None:
    """Write a table of the ledger, unless it is empty."""
    return workspace.publish(f"ledger/{name}-{{}}.parquet", parquet_bytes(table)) if len(table) else None


def _shards(workspace: Workspace, parent: Manifest | None, results: Results, held: HeldOut) -> dict[str, list[Shard]]:
    inherited = parent.splits if parent else {}
    numbered = {(name, s.number): s for name, split in inherited.items() for s in shards_of(workspace.root, split)}
    for name, number in results.retired:
        del numbered[name, number]
    numbered |= {(name, shard.number): shard for name, shard in results.shards}
    shards: dict[str, list[Shard]] = {name: [] for name in (TRAIN, *held.table["split"].unique().to_pylist())}
    for name, number in sorted(numbered):
        shards[name].append(numbered[name, number])
    return {name: listed for name, listed in shards.items() if listed}


def _counts(read: int, held_out: HeldOut, splits: dict[str, SplitEntry], pages: list[DroppedPage]) -> Counts:
    dropped = sum((Counter(page.dropped) for page in pages), Counter[str]())
    counts = Counts(
        read=read,
        carried=int(np.count_nonzero(column(held_out.table, "state") == "carried")),
        kept=sum(split.documents for split in splits.values()),
        lossy=sum(split.lossy for split in splits.values()),
        nul_stripped=sum(split.nul_stripped for split in splits.values()),
        dropped=in_order(dropped),
    )
    # The readers counted one side of this, and the writers of the shards and the ledger the other.
    if counts.read + counts.carried != counts.kept + dropped.total():
        raise JobError(f"rows were lost or repeated on the way, so nothing was committed: {counts}.")
    return counts


def _check_usable(
    workspace: Workspace, spec: JobSpec, counts: Counts, splits: dict[str, SplitEntry], pages: list[DroppedPage]
) -> None:
    allowed = spec.operating["max_bad_rows"]
    if counts.dropped.get("bad_row", 0) > allowed:
        rejects = [page.rejects for page in pages if page.rejects]
        last = msgspec.json.decode(read_listed(workspace.root, rejects[-1]).splitlines()[-1])
        where = f"line {last['line']}" if last["line"] else f"row {last['row']}"
        raise bad_row_error(f'{last["file"]} in source "{last["source"]}", {where}', last["cause"], allowed)
    if not counts.kept or (spec.needs_train and TRAIN not in splits):
        outcomes = counts.dropped | {name: split.documents for name, split in splits.items()}
        detail = ", ".join(f"{count:,} {name}" for name, count in outcomes.items()) or "the files are empty"
        raise InputError(f"no document is left for train, of {counted(counts.read, 'row')} read ({detail}).")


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
