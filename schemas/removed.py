"""The table of the train documents that a refresh removed. It holds no text, id or file name."""

import numpy as np
import pyarrow as pa

from tokenmill.schemas.keys import Array, halves
from tokenmill.schemas.tables import WORD_COUNT, column, conversation_rows

REMOVED = pa.schema(
    [
        # The shard's number, and the document's index in that shard before the removal.
        ("shard", pa.int64()),
        ("index", pa.int64()),
        ("source", pa.string()),
        ("tokens", pa.int64()),
        # This is 0 unless the dataset is a word stream.
        ("words", pa.int64()),
        ("conversation", pa.bool_()),
        # By this, a loader knows the document if it comes back.
        ("short_hash", pa.uint64()),
    ]
)


def short_hashes(documents: pa.Table) -> Array:
    """Return the first 64 bits of each `hash` in a shard's table."""
    upper, _ = halves(column(documents, "hash"))
    return upper


def removed_documents(shard_number: int, documents: pa.Table, is_kept: Array) -> pa.Table:
    """Return the rows of a REMOVED table for one shard.

    Args:
        shard_number: The shard's `number`.
        documents: The shard's table in the parent version, as it is stored.
        is_kept: For each of its rows, whether the new version still has the document.
    """
    indices = np.flatnonzero(~is_kept)
    removed = documents.take(indices)
    has_words = WORD_COUNT.name in removed.column_names
    columns = {
        "shard": np.full(len(indices), shard_number),
        "index": indices,
        "source": removed["source"],
        "tokens": removed["tokens"],
        "words": removed[WORD_COUNT.name] if has_words else np.zeros(len(indices), np.int64),
        "conversation": conversation_rows(removed),
        "short_hash": short_hashes(removed),
    }
    return pa.table(columns).cast(REMOVED)
