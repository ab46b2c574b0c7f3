"""The ledger's table of input files, from the plan and the parts' tallies."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.keys import Array
from tokenmill.schemas.plan import JobSpec
from tokenmill.schemas.tables import FILES, table_of
from tokenmill.storage.input_stream import add_digests
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.write.partition import PartTally

_NONE = 2**62


def file_ledger(
    workspace: Workspace, spec: JobSpec, tallies: Sequence[PartTally], first_number: int, evicted: Iterable[Array]
) -> pa.Table:
    """One row for each file read by this run or taken over, with its stamp.

    `tallies` are in input order. `evicted` has the file number of each document that left an unchanged file.
    """
    inputs = plans.read_inputs(workspace)
    known = pc.is_valid(inputs["rows"]).to_numpy().copy()
    rows, documents, first, last = (
        inputs[name].fill_null(absent).to_numpy().copy()
        for name, absent in (("rows", 0), ("train_documents", 0), ("first_shard", _NONE), ("last_shard", -1))
    )
    digests = inputs["digest"].to_pylist()
    pieces = [piece for tally in tallies for piece in tally.pieces]
    for piece in pieces:
        before = digests[piece.number]
        digests[piece.number] = add_digests(before, piece.digest) if before and piece.digest else piece.digest
    read = np.array([piece.number for piece in pieces], np.int64)
    np.add.at(rows, read, np.array([piece.rows for piece in pieces], np.int64))
    known[read] = True

    if len(inputs) and tallies:
        by_file = np.concatenate([tally.by_file for tally in tallies])
        numbers, counts, tokens = by_file[by_file[:, 1] > 0, :3].T
        ends, size = np.cumsum(tokens), spec.recipe["shard_tokens"]
        starts = ends - tokens
        if spec.recipe["shuffle_seed"] is not None:
            starts[:], ends[:] = 0, tokens.sum()
        np.add.at(documents, numbers, counts)
        np.minimum.at(first, numbers, first_number + starts // size)
        np.maximum.at(last, numbers, first_number + (ends - 1) // size)

    for numbers in evicted:
        np.subtract.at(documents, numbers, 1)

    columns = {
        "digest": digests,
        "rows": rows,
        "train_documents": documents,
        "first_shard": pa.array(first, mask=last < 0),
        "last_shard": pa.array(last, mask=last < 0),
    }
    return table_of(pa.schema([*FILES, ("stamp", pa.string())]), columns, inputs).filter(known)
