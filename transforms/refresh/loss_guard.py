"""Count what a refresh loses, file by file, so that growth in one file does not hide a loss in another."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.tables import column
from tokenmill.storage.dataset.loss import check_loss
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.write.partition import PartTally


def guard_against_loss(
    workspace: Workspace,
    ledger: pa.Table,
    tallies: Sequence[PartTally],
    old_bytes: Iterable[Array],
    old_excluded: Iterable[Array],
    max_removed: float,
    parent: Manifest,
) -> None:
    """Raise InputError if changed and removed files lose too many documents or bytes.

    A new file makes up for nothing, unless it is a removed file under another name. A duplicate that takes a lost
    document's place does, and so does a row that is now excluded on purpose. `old_bytes` and `old_excluded` have rows
    of a stale file's index, and its train bytes or its excluded rows in the parent version.
    """
    stale, inputs = plans.read_stale(workspace), plans.read_inputs(workspace)
    # The last row stays zero, and stands for no file.
    now = np.zeros((len(inputs) + 1, 5), np.int64)
    for tally in tallies:
        now[tally.by_file[:, 0]] += tally.by_file[:, 1:]
    # A file that has lost a field fails --where in every row, and nobody chose that.
    pieces = [piece for tally in tallies for piece in tally.pieces if piece.parsed]
    now[list({piece.number for piece in pieces} - {piece.number for piece in pieces if not piece.absent}), 3:] = 0
    documents, _, sizes, excluded, excluded_sizes = now.T
    was_read = np.append(pc.is_null(inputs["rows"]).to_numpy(), True)

    numbers = np.append(plans.file_index(ledger, inputs), -1)
    digests = pc.if_else(was_read[numbers[:-1]], ledger["digest"], "").combine_chunks()
    same_content = numbers[pc.index_in(stale["digest"], digests).fill_null(-1).to_numpy()]
    successors = np.stack([plans.file_index(stale, inputs), same_content])

    newly_excluded = np.maximum(excluded[successors] - _totals(old_excluded, len(stale)), 0)
    for unit, before, after, added in (
        ("documents", column(stale, "train_documents"), documents[successors] + newly_excluded, documents),
        ("text_bytes", _totals(old_bytes, len(stale)), (sizes + excluded_sizes)[successors], sizes),
    ):
        lost = np.maximum(before - after.max(axis=0), 0)
        check_loss(stale, lost, int(added[~was_read].sum()), unit, max_removed, parent)


def _totals(arrays: Iterable[Array], files: int) -> Array:
    totals = np.zeros(files, np.int64)
    for rows in arrays:
        np.add.at(totals, rows[:, 0], rows[:, 1])
    return totals
