"""Settles a shard of the previous version: decides which documents stay, and whether its table needs new values.

A row that was read again *claims* the stored document that has its tokens (see `cache.py`).
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.changes import MOST_LISTED_ROWS
from tokenmill.schemas.exclusions import Exclusions
from tokenmill.schemas.fields import FIELDS, concat_with_fields, with_fields
from tokenmill.schemas.keys import Array, groups
from tokenmill.schemas.part import Extent, Part, Segment, StoredShard
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.step_columns import Role
from tokenmill.schemas.steps import COLUMNS, fields_of, stored_columns
from tokenmill.schemas.tables import (
    GROUP,
    SOURCE_HASH,
    column,
    overwritten,
    padded,
    parse_parquet,
    strings,
    with_identity,
)
from tokenmill.selection.held_out import HeldOut
from tokenmill.selection.index import ranks_in_ledger
from tokenmill.selection.rows import file_numbers, is_stored, results_of
from tokenmill.selection.tally import Tally, sizes_of
from tokenmill.stages.registry import REASONS, STATUSES
from tokenmill.storage.dataset.shard_reader import shard_segment
from tokenmill.storage.dataset.versions import check_listed, read_listed
from tokenmill.storage.work import plans
from tokenmill.storage.work.parts import rows_of
from tokenmill.storage.work.plans import FileState
from tokenmill.storage.work.segments import save_table
from tokenmill.storage.work.workspace import Workspace

# What a row that was read again tells the shard that stores it. It also has the steps' columns and any kept fields.
CLAIMS = pa.schema(
    [
        ("stored_at", pa.int64()),
        ("status", pa.uint8()),
        ("source", pa.string()),
        ("file", pa.string()),
        ("row", pa.int64()),
        GROUP,
        SOURCE_HASH,
    ]
)
# Why a document leaves if no row has claimed it.
_UNCLAIMED = {
    FileState.REMOVED: "file removed",
    FileState.CHANGED: "file changed",
    FileState.READ_AGAIN: "text changed",
}


@dataclass(frozen=True)
class Settled:
    position: int
    stored: StoredShard
    stays: Array
    """For each document of the shard, whether it stays."""
    table: Extent | None
    """Where the shard's updated table is saved, or None if no value has changed."""

    @property
    def is_unchanged(self) -> bool:
        return self.table is None and bool(self.stays.all())

    def segment(self, root: str) -> Segment:
        """Return where the documents can be read.

        The shard's files are checked first. Otherwise damaged data would be copied and get a valid checksum.
        """
        shard = self.stored.shard
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(lambda file: check_listed(root, file), shard.files))
        segment = shard_segment(root, shard)
        if self.table:
            return msgspec.structs.replace(segment, documents=msgspec.structs.replace(self.table, kind="arrow"))
        return segment


def _claims_schema(recipe: Recipe) -> pa.Schema:
    return pa.schema([*CLAIMS, *fields_of(recipe, Role.MEASURE, Role.RESULT)])


def claims_of(part: Part, recipe: Recipe) -> Iterator[tuple[int, pa.Table]]:
    """Yield the claims of a part's rows, one table for each shard, keyed by the position of that shard's part."""
    table, status = rows_of(part)
    rows = np.flatnonzero(is_stored(part, table))
    if not len(rows):
        return
    schema = _claims_schema(recipe)
    if FIELDS in table.column_names:
        schema = schema.append(table.schema.field(FIELDS))
    claims = padded(schema, {"status": status, **results_of(part, len(table), recipe)}, table)
    for position, own in groups(table["stored_in"].take(rows).to_numpy()):
        yield position, claims.take(rows[own])


def settle(
    part: Part, claimed: Iterable[pa.Table], held_out: HeldOut, schema: pa.Schema, workspace: Workspace
) -> tuple[Settled, Tally]:
    """Decide which of a shard's documents stay, given the claims on them, and count those that leave.

    `schema` is the schema of the shard tables that this run writes.
    """
    assert part.shard
    plan = plans.read_plan(workspace)
    table, status = rows_of(part)
    claims = concat_with_fields([_claims_schema(plan.recipe).empty_table(), *claimed])
    of_steps: dict[str, pa.ChunkedArray] = {}
    had_step_columns = False
    outcome = column(claims, "status")
    if part.shard.split == TRAIN:
        status[column(claims, "stored_at")] = outcome
        stays, updates = status == Status.TRAIN, claims.filter(outcome == Status.TRAIN)
        of_steps = {field.name: table[field.name] for field in fields_of(plan.recipe, Role.MEASURE)}
        of_steps |= results_of(part, len(table), plan.recipe)
        had_step_columns = bool(stored_columns(plans.read_holder(workspace)[1].recipe, *Role))
    else:
        now = held_out.table.take(ranks_in_ledger(workspace, part.shard))
        stays = column(now, "state") != "withdrawn"
        # A held-out document stays as it was stored, unless the user asks for other fields.
        has_fields = (outcome == Status.HELD_OUT) | (outcome >= Status.FIRST_OF_SELECTION)
        updates = claims.filter(has_fields).filter(pc.field("source").isin(strings(plan.with_other_fields)))
        updates = updates.select([name for name in ("stored_at", FIELDS) if name in updates.column_names])
        status[~stays] = np.where(column(now, "excluded")[~stays], STATUSES["excluded"], Status.GONE)

    updated = None
    if stays.any() and (len(updates) or plan.with_other_fields or of_steps or had_step_columns):
        updated = _updated_table(part.shard, of_steps, updates, schema, workspace)
    settled = Settled(part.position, part.shard, stays, updated)
    tally = _tally_leaving(part, table, status, ~stays, workspace)
    if part.shard.split == TRAIN and not (settled.is_unchanged and plan.layout == "append"):
        tally.rewritten_shards = 1
        tally.rewritten_bytes = sum(file.bytes for file in part.shard.shard.files)
    return settled, tally


def _updated_table(
    stored: StoredShard,
    of_steps: dict[str, pa.ChunkedArray],
    updates: pa.Table,
    schema: pa.Schema,
    workspace: Workspace,
) -> Extent | None:
    """Save the shard's table with the steps' columns and the values of the claiming rows, unless it has them."""
    root, _ = plans.read_holder(workspace)
    raw = with_identity(parse_parquet(read_listed(root, stored.shard.files.documents)))
    kept_fields = schema.field(FIELDS).type if FIELDS in schema.names else None
    stored_names = raw[FIELDS].type.names if FIELDS in raw.column_names else []
    has_removed_fields = bool(set(stored_names) - set(kept_fields.names if kept_fields else ()))
    has_removed_columns = any(each.name in raw.column_names and each.name not in schema.names for each in COLUMNS)

    before = padded(schema, {}, with_fields(raw, kept_fields))
    after = padded(schema, of_steps, before)
    updates = with_fields(updates, kept_fields)
    for name in set(updates.column_names) & set(schema.names):
        values = overwritten(after[name], column(updates, "stored_at"), updates[name])
        after = after.set_column(schema.names.index(name), schema.field(name), values)
    if after.equals(before) and not (has_removed_fields or has_removed_columns):
        return None
    return save_table(after, workspace.own(f"index/table-{stored.split}-{stored.shard.number}"), workspace.scratch)


def _tally_leaving(part: Part, table: pa.Table, status: Array, leaves: Array, workspace: Workspace) -> Tally:
    assert part.shard
    plan, split, tally = plans.read_plan(workspace), part.shard.split, Tally()
    if not leaves.any() or plan.subset:
        return tally
    rows, inputs = np.flatnonzero(leaves), plans.read_inputs(workspace)
    numbers = file_numbers(part, table)[rows]
    # Documents are grouped by file and status. The file's name is used, since a held-out document may come from a file
    # that is no longer listed, and so has no number.
    names = pc.binary_join_element_wise(table["source"], table["file"].fill_null(""), "\0").take(rows)
    for key, own in groups(
        names.combine_chunks().dictionary_encode().indices.to_numpy().astype(np.int64) * 256 + status[rows]
    ):
        file, code = int(numbers[own[0]]), key % 256
        state = FileState(inputs["state"][file].as_py()) if file != plans.NO_FILE else FileState.UNCHANGED
        if code in REASONS:
            reason = REASONS[code].name
        elif split != TRAIN:
            reason = "text no longer in the sources"
        else:
            reason = "shard damaged" if part.shard.shard.number in plan.damaged_shards else _UNCLAIMED[state]
        places = table.select(["source", "file", "row"]).take(rows[own])
        leaving = split, reason, places["source"][0].as_py(), places["file"][0].as_py() or ""
        tally.left[leaving] += len(own)
        if reason != "file removed" and len(own) <= MOST_LISTED_ROWS:
            tally.left_rows.setdefault(leaving, []).extend(places["row"].drop_null().to_pylist())
    if split == TRAIN:
        prefixes = plans.read_exclusions(workspace).only(plan.entries).table.filter(pc.field("prefix").is_valid())
        tally.doubtful = sizes_of(
            table, leaves & ((status == STATUSES["too_long"]) | Exclusions(prefixes).matches(table))
        )
    return tally
