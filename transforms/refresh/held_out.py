"""Keep the held-out splits frozen but for takedowns, and follow their documents as input files change.

A build with `validation_from` takes its splits over from the donor in the same way, as if all files had changed.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache, partial

import apache_beam as beam
import numpy as np
import pyarrow as pa

from tokenmill.schemas.ids import HeldOutIds
from tokenmill.schemas.keys import Array, among
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.part import Part
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.tables import GROUPS, HELD_OUT, HELD_OUT_IDS, column, table_of
from tokenmill.storage.dataset.history import parent_of
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.dataset.loss import check_not_emptied
from tokenmill.storage.dataset.versions import read_manifest
from tokenmill.storage.work import plans
from tokenmill.storage.work.parts import rows_of
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import Merge
from tokenmill.transforms.select.hold_out import CANDIDATES, HeldOut, candidates
from tokenmill.transforms.write.dropped import Drops


@transform
def KeepHeldOut(parts: PCollection[Part], workspace: Workspace, drop_carried: bool) -> PCollection[HeldOut]:
    """The parent's held-out documents. One whose file has changed or gone is looked for among the rows read now, and
    is carried if it is not there."""
    found = parts | beam.FlatMap(_find, workspace) | Merge(partial(_first_copies, workspace=workspace))
    return parts.pipeline | beam.Impulse() | beam.Map(_relocate, workspace, beam.pvalue.AsList(found), drop_carried)


@lru_cache(1)
def holder_of(workspace: Workspace) -> tuple[str, Manifest]:
    """The dataset and version whose held-out splits are kept: the parent, or the donor of a first version."""
    if donor := plans.read_spec(workspace).donor:
        return donor[0], read_manifest(*donor)
    return workspace.root, parent_of(workspace)


@lru_cache(1)
def parent_held_out(workspace: Workspace) -> tuple[pa.Table, Array, Array]:
    """The parent's held-out documents; which of them have no row in an unchanged file; and their sorted hashes."""
    root, holder = holder_of(workspace)
    table = read_listed_table(root, holder.ledger.held_out, HELD_OUT)
    state, moved = column(table, "state"), plans.is_stale(workspace, table) | (workspace.version == 1)
    sought = (state == "carried") | ((state == "present") & moved)
    return table, sought, np.sort(column(table, "hash")[sought])


def _find(part: Part, workspace: Workspace) -> Iterator[pa.Table]:
    table, status = rows_of(part)
    rows = np.flatnonzero((status == Status.TRAIN) & among(column(table, "hash"), parent_held_out(workspace)[2]))
    if len(rows):
        yield candidates(part, rows, "", _distances(table.take(rows), workspace) if workspace.version == 1 else None)


def _places(table: pa.Table) -> Iterator[tuple[object, ...]]:
    return zip(*table.select(["hash", "source", "file", "row"]).to_pydict().values(), strict=True)


@lru_cache(1)
def _donors_places(workspace: Workspace) -> set[tuple[object, ...]]:
    return {each for place in _places(parent_held_out(workspace)[0]) for each in (place, place[:2])}


def _distances(rows: pa.Table, workspace: Workspace) -> Array:
    """0 for the row that the donor holds out, 1 for a copy in its source, else 2. Scores by source then compare."""
    known = _donors_places(workspace)
    return np.array([2 - (place in known) - (place[:2] in known) for place in _places(rows)], np.uint64)


def _first_copies(tables: list[pa.Table], workspace: Workspace) -> pa.Table:
    """The first rows with each text: as many as there are documents with that text to be found."""
    table = pa.concat_tables(tables).sort_by([(name, "ascending") for name in ("hash", "key", "position", "index")])
    hashes, wanted = column(table, "hash"), parent_held_out(workspace)[2]
    earlier_copies = np.arange(len(hashes)) - np.searchsorted(hashes, hashes)
    return table.filter(earlier_copies < np.searchsorted(wanted, hashes, "right") - np.searchsorted(wanted, hashes))


def _relocate(_: object, workspace: Workspace, found: list[pa.Table], drop_carried: bool) -> HeldOut:
    (root, parent), (table, sought, _) = holder_of(workspace), parent_held_out(workspace)
    rows_by_hash = defaultdict(list)
    for row in reversed(found[0].to_pylist() if found else []):
        rows_by_hash[row["hash"]].append(row)
    documents = [document | {"position": -1, "index": -1} for document in table.to_pylist()]
    for document in (documents[index] for index in np.flatnonzero(sought)):
        document["state"] = "withdrawn" if drop_carried else "carried"
        if rows := rows_by_hash[document["hash"]]:
            row = rows.pop()
            document |= {name: value for name, value in row.items() if name != "split"}
    was_stored, table = column(table, "state") != "withdrawn", pa.Table.from_pylist(documents, CANDIDATES)
    # Only a takedown may empty a split.
    excluded = plans.read_exclusions(workspace).matches(table) & was_stored
    check_not_emptied(parent, table.filter((column(table, "state") != "withdrawn") | excluded))
    table = withdrawn(table, excluded)
    ids = HeldOutIds(read_listed_table(root, parent.ledger.held_out_ids, HELD_OUT_IDS))
    file = parent.ledger.held_out_groups
    groups = column(read_listed_table(root, file, GROUPS) if file else GROUPS.empty_table(), "group")
    if workspace.version == 1:
        own = table["group"].drop_null().to_numpy()
        groups = np.union1d(groups, own[own > 0])
    return HeldOut(table, frozen=workspace.version > 1, ids=ids, quotas=parent.quotas, groups=groups)


def withdrawn(documents: pa.Table, leaving: Array) -> pa.Table:
    """A table of CANDIDATES in which these documents are in no split, and stand for no row of a part."""
    changes: dict[str, str | int] = {"state": "withdrawn", "position": -1, "index": -1}
    columns = {name: np.where(leaving, value, column(documents, name)) for name, value in changes.items()}
    return table_of(CANDIDATES, columns, documents)


def excluded_rows(held_out: HeldOut, workspace: Workspace) -> Iterator[Drops]:
    """For the ledger: the rows in unchanged files whose held-out documents are taken down."""
    table, sought, _ = parent_held_out(workspace)
    leaving = (column(table, "state") == "present") & ~sought & (column(held_out.table, "state") == "withdrawn")
    if count := int(leaving.sum()):
        # Before those of the shards, whose positions start at -2**40.
        yield Drops(-(2**41), table.filter(leaving), np.full(count, Status.EXCLUDED, np.uint8))
