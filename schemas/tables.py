"""The Arrow schemas of a dataset's tables, and conversions to and from them."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokenmill.schemas.fields import FIELDS
from tokenmill.schemas.keys import HASH, Array, groups, hash_sum
from tokenmill.schemas.manifest import Summary, Totals

HASH_TYPE = pa.binary(16)


ORIGIN = [("source", pa.string()), ("file", pa.string()), ("row", pa.int64())]

DOCUMENTS = pa.schema(
    [
        ("start", pa.int64()),
        ("tokens", pa.int64()),
        ("text_bytes", pa.int64()),
        ("exact", pa.bool_()),
        ("hash", HASH_TYPE),
        *ORIGIN,
        ("id", pa.string()),
        ("scored_tokens", pa.int64()),
        ("scored_bytes", pa.int64()),
        ("straddling_tokens", pa.int64()),
        ("nul_stripped", pa.bool_()),
        ("lost_bytes", pa.int64()),
    ]
)

# In a dataset with conversations, a shard's table has one more column. It is the hash of a conversation's messages,
# and the `hash` of any other document. While a job runs, and in the ledger, this is the `hash`: see `by_identity`.
IDENTITY = pa.field("identity", HASH_TYPE)
TEXT_HASH = pa.field("text_hash", HASH_TYPE)
# In a word stream, a shard's table has the number of each document's words. While a job runs, it has their lengths.
WORD_COUNT = pa.field("word_count", pa.int64())
WORD_LENGTHS = pa.field("word_lengths", pa.large_binary())

VOCABULARY = pa.schema(
    [("id", pa.uint32()), ("bytes", pa.binary()), ("special", pa.bool_()), ("unknown", pa.bool_()), ("gap", pa.bool_())]
)

FILES = pa.schema(
    [
        ("source", pa.string()),
        ("file", pa.string()),
        ("split", pa.string()),
        ("size", pa.int64()),
        ("digest", pa.string()),
        ("rows", pa.int64()),
        ("train_documents", pa.int64()),
        ("first_shard", pa.int64()),
        ("last_shard", pa.int64()),
    ]
)

# Files and folders in a source's folder that its listing passed over.
SKIPPED = pa.schema([("source", pa.string()), ("file", pa.string()), ("reason", pa.string())])

DROPPED = pa.schema(
    [
        *ORIGIN,
        ("hash", HASH_TYPE),
        ("reason", pa.string()),
        ("line", pa.int64()),
        ("cause", pa.string()),
        ("excerpt", pa.string()),
        # Empty for a row that has no id, and null where release 0.1 did not record it.
        ("id", pa.string()),
    ]
)

# Takedowns. For each `entry` that a user gave: one row of what it names, and one for each row that was `found` by it.
# A `hash` counts in every source, and so does an `id` that has no `source`.
EXCLUSIONS = pa.schema(
    [("entry", pa.string()), ("found", pa.bool_()), ("hash", HASH_TYPE), ("source", pa.string()), ("id", pa.string())]
)

# One row for each document ever held out, in its split's order. `state` is present, carried or withdrawn.
# `source`, `file`, `row` and `id` say where it was last seen.
HELD_OUT = pa.schema(
    [("split", pa.string()), ("hash", HASH_TYPE), *ORIGIN, ("id", pa.string()), ("state", pa.string())]
)

# Every id under which a held-out text has ever been read, a dropped copy's too.
HELD_OUT_IDS = pa.schema([("source", pa.string()), ("id", pa.string())])

# The hash of each group that a held-out document belongs to.
GROUPS = pa.schema([("group", pa.uint64())])

STAMPS = pa.schema([("source", pa.string()), ("file", pa.string()), ("stamp", pa.string()), ("digest", pa.string())])


def column(table: pa.Table, name: str) -> Array:
    """A column as NumPy. A null hash reads as zeros."""
    values = table[name]
    # combine_chunks copies even a single one.
    values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    if values.type != HASH_TYPE:
        array: Array = values.to_numpy(zero_copy_only=False)
        return array
    if values.null_count:
        values = values.fill_null(bytes(16))
    return np.frombuffer(values.buffers()[1] or b"", HASH, len(values), values.offset * 16)


def arrow(values: object, kind: pa.DataType) -> pa.Array:
    if isinstance(values, np.ndarray) and values.dtype == HASH:
        return pa.Array.from_buffers(HASH_TYPE, len(values), [None, pa.py_buffer(values.tobytes())])
    return values.cast(kind) if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, kind)


def table_of(schema: pa.Schema, columns: Mapping[str, object], base: pa.Table | None = None) -> pa.Table:
    """A table with this schema, whose columns come from `columns` or else from `base`."""
    given = dict(zip(base.column_names, base.columns, strict=True)) if base is not None else {}
    given |= columns
    return pa.Table.from_arrays([arrow(given[field.name], field.type) for field in schema], schema=schema)


def parquet_bytes(table: pa.Table, *, plain: bool = False) -> bytes:
    """`plain` is for a table of hashes, on which compression would be wasted."""
    sink = pa.BufferOutputStream()
    pq.write_table(table.combine_chunks(), sink, compression="none" if plain else "zstd", use_dictionary=not plain)
    return bytes(sink.getvalue())


def parse_parquet(data: bytes, columns: list[str] | None = None) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data)).read(columns, use_threads=False)


def with_lost_bytes(documents: pa.Table) -> pa.Table:
    """A table of documents with its `lost_bytes` column, which is null for those that the first release wrote."""
    if "lost_bytes" in documents.column_names:
        return documents
    return documents.append_column(DOCUMENTS.field("lost_bytes"), pa.nulls(len(documents), pa.int64()))


def by_identity(documents: pa.Table) -> pa.Table:
    """A shard's table with the `hash` that decides splits and duplicates. A conversation's other is its `text_hash`."""
    names = {IDENTITY.name: "hash", "hash": TEXT_HASH.name}
    return documents.rename_columns(names) if IDENTITY.name in documents.column_names else documents


def as_stored(documents: pa.Table) -> pa.Table:
    """A table from parts, with the columns that a shard stores."""
    names, columns, extra = documents.column_names, dict[str, object](), []
    if TEXT_HASH.name in names:
        columns |= {"hash": documents[TEXT_HASH.name], IDENTITY.name: documents["hash"]}
        extra.append(IDENTITY)
    if WORD_LENGTHS.name in names:
        columns[WORD_COUNT.name] = pc.binary_length(documents[WORD_LENGTHS.name])
        extra.append(WORD_COUNT)
    extra += [documents.schema.field(FIELDS)] if FIELDS in names else []
    return table_of(pa.schema([*DOCUMENTS, *extra]), columns, documents)


def conversation_rows(documents: pa.Table) -> Array:
    """Tell which documents of a shard's table are conversations.

    A conversation's `identity` is the hash of its messages, and so differs from the `hash` of its rendered text.
    """
    if IDENTITY.name not in documents.column_names:
        return np.zeros(len(documents), bool)
    differ: Array = column(documents, IDENTITY.name) != column(documents, "hash")
    return differ


def summarize(documents: pa.Table) -> Summary:
    summed = ("tokens", "text_bytes", "scored_tokens", "scored_bytes", "straddling_tokens", "nul_stripped")
    values = {name: column(documents, name) for name in summed} | {"lossy": ~column(documents, "exact")}
    values["lossy_measured"] = values["lossy"] & documents["lost_bytes"].is_valid().to_numpy()
    values["lost_bytes"] = documents["lost_bytes"].fill_null(0).to_numpy()
    sources = documents["source"].combine_chunks().dictionary_encode()
    summary = Summary(hash_sum=hash_sum(column(documents, "hash")))
    for index, rows in groups(sources.indices.to_numpy()):
        totals = Totals(documents=len(rows), **{name: int(array[rows].sum()) for name, array in values.items()})
        summary.sources[sources.dictionary[index].as_py()] = totals
        summary.add(totals)
    return summary
