"""Turns the index of the parent, the version that a run starts from, into parts for the selection.

A version's index has a row for every row of its sources. Stored documents are in the shards' tables, and dropped rows
are in the pages of the ledger, the dataset's record of what it left out.

A part is a reference to a table of rows. Each shard and each page becomes one part, so the selection treats their rows
like rows that were just read.
"""

from functools import lru_cache

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.errors import DatasetError
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import DroppedPage, Shard
from tokenmill.schemas.part import Extent, Kind, Part, StoredShard
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.step_columns import Role
from tokenmill.schemas.steps import fields_of, new_measures
from tokenmill.schemas.tables import DROPPED, HASH_TYPE, HELD_OUT, column, padded, strings
from tokenmill.selection.stored_measures import measure_stored
from tokenmill.stages.registry import RECONSIDERED, STATUSES
from tokenmill.storage import files
from tokenmill.storage.dataset.listed_tables import read_identified, read_listed_table
from tokenmill.storage.work import plans
from tokenmill.storage.work.plans import FileState
from tokenmill.storage.work.segments import save_table
from tokenmill.storage.work.workspace import Workspace
from tokenmill.tokenization.pinning import PinnedTokenizer

# `earlier` is the status that a row had in the parent. `status` is the status with which it enters this selection.
# `first_id` is the id that a held-out document had when it was stored, and `id` is the id of the row that has its text
# now.
INDEX = pa.schema(
    [
        *DROPPED,
        ("hash", HASH_TYPE),
        ("first_id", pa.string()),
        ("file_number", pa.int64()),
        ("words", pa.int64()),
        ("scored_tokens", pa.int64()),
        ("earlier", pa.uint8()),
        ("status", pa.uint8()),
    ]
)
_SHARD_COLUMNS = ("source", "file", "row", "id", "tokens", "text_bytes", "exact", "scored_tokens")


@lru_cache(1)
def stored_held_out(workspace: Workspace) -> pa.Table:
    """Return every document that the parent or the donor has ever held out, and then their rows' new texts."""
    root, manifest = plans.read_holder(workspace)
    reworded = [msgspec.structs.asdict(row) | {"state": "withdrawn"} for row in plans.read_plan(workspace).reworded]
    stored = read_listed_table(root, manifest.ledger.held_out, HELD_OUT)
    return pa.concat_tables([stored, pa.Table.from_pylist(reworded, HELD_OUT)])


def ranks_in_ledger(workspace: Workspace, stored: StoredShard) -> Array:
    """Return the row of `stored_held_out` for each document of a held-out shard."""
    ledger = stored_held_out(workspace)
    in_split = (column(ledger, "split") == stored.split) & (column(ledger, "state") != "withdrawn")
    return np.flatnonzero(in_split)[stored.first : stored.first + stored.shard.documents]


def shard_part(workspace: Workspace, number: int, stored: StoredShard) -> Part:
    """Make a part of the documents in one of the parent's shards."""
    root, parent = plans.read_holder(workspace)
    plan = plans.read_plan(workspace)
    table = read_identified(root, stored.shard, *_SHARD_COLUMNS, added=fields_of(plan.recipe, Role.MEASURE))
    columns: dict[str, object] = {}
    status = np.full(len(table), Status.TRAIN, np.uint8)
    earlier, words = status.copy(), None
    if stored.split != TRAIN:
        # The shard says where a held-out document was first read, and the ledger where it is now.
        now = stored_held_out(workspace).take(ranks_in_ledger(workspace, stored))
        columns = {name: now[name] for name in ("source", "file", "row", "id", "source_hash")}
        columns["first_id"] = table["id"]
        earlier[:] = Status.HELD_OUT
        status[column(now, "state") == "carried"] = Status.GONE
    elif plan.subset:
        for measure in new_measures(parent.recipe, plan.recipe):
            columns[measure.name] = measure_stored(measure, stored.shard, workspace)
    elif plan.searches_stored:
        words, columns["words"] = _save_words(workspace, number, stored.shard)
    index = _save(workspace, f"shard-{number}", padded(_schema(workspace), columns, table), earlier, status)
    return Part(kind=Kind.SHARD, number=number, shard=stored, index=index, words=words)


def page_part(workspace: Workspace, number: int, page: DroppedPage) -> Part:
    """Make a part of a page of the parent's dropped rows.

    If a row's reason may no longer apply, as with a full budget, the row starts as train and is judged again.
    """
    root, _ = plans.read_holder(workspace)
    added = fields_of(plans.read_plan(workspace).recipe, Role.MEASURE, Role.DETAIL)
    table = read_listed_table(root, page.file, DROPPED, added=added)
    reasons = pc.index_in(table["reason"], strings(STATUSES))
    if reasons.null_count:
        raise DatasetError(f"{root} has rows that were dropped for a reason that is not known. Upgrade tokenmill.")
    earlier = np.array(list(STATUSES.values()), np.uint8)[reasons.to_numpy()]
    status = earlier.copy()
    if plans.read_plan(workspace).reconsiders:
        status[np.isin(earlier, RECONSIDERED)] = Status.TRAIN
    columns = {
        "id": pc.if_else(pc.equal(table["id"], ""), None, table["id"]),
        "tokens": table["tokens"].fill_null(0),
        "exact": table["exact"].fill_null(True),
    }
    index = _save(workspace, f"page-{number}", padded(_schema(workspace), columns, table), earlier, status)
    return Part(kind=Kind.PAGE, number=number, page=page, index=index)


def _schema(workspace: Workspace) -> pa.Schema:
    return pa.schema([*INDEX, *fields_of(plans.read_plan(workspace).recipe, Role.MEASURE, Role.DETAIL)])


def _save(workspace: Workspace, name: str, table: pa.Table, earlier: Array, status: Array) -> Extent:
    """Write a part's table to the workspace. Only the rows of unchanged files take part in the selection."""
    numbers = plans.file_numbers(workspace, table)
    status[~plans.files_in_state(workspace, FileState.UNCHANGED)[numbers]] = Status.GONE
    columns = {"file_number": numbers, "earlier": earlier, "status": status, "group": table["group"].fill_null(0)}
    workspace.beat()
    return save_table(padded(table.schema, columns, table), workspace.own(f"index/{name}"), workspace.scratch)


def _save_words(workspace: Workspace, number: int, shard: Shard) -> tuple[Extent, Array]:
    """Write the words that a shard's tokens spell. Returns where they are, and how many each document has."""
    # Numba takes a while to import, and most runs do without these words.
    from tokenmill.overlap.stored import shard_words

    root, parent = plans.read_holder(workspace)
    codec = PinnedTokenizer.of(root, parent).load()
    url, counts = workspace.own(f"index/words-{number}"), []
    with files.publishing(url, workspace.scratch, durable=False) as draft:
        for _, words in shard_words(root, shard, plans.read_plan(workspace).recipe, codec):
            draft.write(words.hashes)
            counts.append(np.diff(words.offsets))
        extent = Extent(url, 0, draft.size, "<u4")
    return extent, np.concatenate(counts)
