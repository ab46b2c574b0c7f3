"""What a version records about the versions before it, so that a loader's state outlives them.

A refresh only removes documents from train's shards, and adds shards with higher numbers. So the size and the position
of each removed document are enough to work out where every other document lay in an earlier version. Nothing else is
kept of a removed document: no text, hash, id or file name.
"""

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.schemas.keys import Array
from tokenmill.schemas.listed_file import File, Hex
from tokenmill.schemas.settings import Count, Positive

REMOVED = pa.schema(
    [
        # The shard's number, and the document's index in that shard before the removal.
        ("shard", pa.int64()),
        ("index", pa.int64()),
        ("source", pa.string()),
        ("tokens", pa.int64()),
        # This is 0 unless the dataset is a word stream.
        ("words", pa.int64()),
    ]
)


class Ancestor(msgspec.Struct, frozen=True, kw_only=True):
    """An earlier version whose train split can be worked out from this version's."""

    version: Positive
    fingerprint: Hex
    shards: Count
    """How many shards its train split had."""
    removed: list[File] = []
    """Tables of the train documents that the next version removed."""


def removed_documents(shard_number: int, documents: pa.Table, is_kept: Array) -> pa.Table:
    """Return the rows of a REMOVED table for one shard.

    Args:
        shard_number: The shard's `number`.
        documents: The shard's table in the parent version. It needs `source`, `tokens` and any `word_count`.
        is_kept: For each of its rows, whether the new version still has the document.
    """
    indices = np.flatnonzero(~is_kept)
    removed = documents.take(indices)
    words = removed["word_count"] if "word_count" in removed.column_names else np.zeros(len(indices), np.int64)
    columns = [np.full(len(indices), shard_number), indices, removed["source"], removed["tokens"], words]
    return pa.table(columns, names=REMOVED.names).cast(REMOVED)
