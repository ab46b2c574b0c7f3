"""Writing one shard from the chunks of documents that it holds."""

import hashlib
import io
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tokenmill.schemas import ragged
from tokenmill.schemas.document_sizes import packed_rows_of
from tokenmill.schemas.fields import FIELDS, with_fields
from tokenmill.schemas.keys import Array
from tokenmill.schemas.listed_file import File
from tokenmill.schemas.manifest import Shard, ShardFiles, Summary
from tokenmill.schemas.part import DocumentRefs
from tokenmill.schemas.tables import WORD_COUNT, WORD_LENGTHS, column, padded, summarize
from tokenmill.storage.files import Draft
from tokenmill.storage.urls import join
from tokenmill.storage.work.gathering import Gather
from tokenmill.storage.work.workspace import Workspace

_ROW_GROUP = 1 << 16
_BYTES = np.empty(0, np.uint8)


def npy_header(dtype: np.dtype[np.generic], count: int) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype.str, "fortran_order": False, "shape": (count,)})
    return header.getvalue()


def as_stored(documents: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return a table of gathered documents with the columns that a shard stores."""
    if FIELDS in schema.names:
        documents = with_fields(documents, schema.field(FIELDS).type)
    columns = {}
    if WORD_LENGTHS.name in documents.column_names:
        columns[WORD_COUNT.name] = pc.binary_length(documents[WORD_LENGTHS.name])
    return padded(schema, columns, documents)


def write_shard(
    workspace: Workspace,
    split: str,
    number: int,
    chunks: Sequence[DocumentRefs],
    eos: bool,
    schema: pa.Schema,
) -> Shard:
    """Write a shard whose table has this schema. Memory holds one chunk at a time, whatever the size of the shard."""
    wide = (refs for refs in chunks if any(segment.byte_lengths.kind != "|u1" for segment in refs.segments))
    longest = max((int(Gather(refs, eos).array("byte_lengths").max()) for refs in wide), default=0)
    dtypes = {
        "tokens": np.dtype(chunks[0].segments[0].tokens.kind),
        "byte_lengths": ragged.narrowest(longest),
        "text_mask": np.dtype(bool),
    }
    has_words = WORD_COUNT.name in schema.names
    size_columns = ["source", "tokens", "word_count"] if has_words else ["source", "tokens"]
    summary, hashes = Summary(), hashlib.sha256()
    pending: list[pa.Table] = []
    word_lengths: list[Array] = []
    document_sizes: list[pa.Table] = []
    with ExitStack() as stack:
        names = [*dtypes, "documents"]
        if has_words:
            names.append(WORD_LENGTHS.name)
        drafts = {name: stack.enter_context(Draft(workspace.scratch, hashlib.sha256)) for name in names}
        # Hashing and writing release the GIL, so a few shards can still keep many cores busy.
        threads = stack.enter_context(ThreadPoolExecutor(len(dtypes)))
        for name, dtype in dtypes.items():
            drafts[name].write(npy_header(dtype, sum(refs.size for refs in chunks)))

        def append(name: str, gather: Gather) -> None:
            for piece in gather.pieces(name):
                drafts[name].write(piece.astype(dtypes[name], copy=False))

        tables, start = io.BytesIO(), 0
        writer = pq.ParquetWriter(tables, schema, compression="zstd", use_dictionary=["source", "file"])
        # With short documents, encoding their table takes as long as all the rest, so it goes on meanwhile.
        with writer, ThreadPoolExecutor(1) as encoder:
            encoded: Future[None] = encoder.submit(lambda: None)
            for refs in chunks:
                gather = Gather(refs, eos)
                appended = [threads.submit(append, name, gather) for name in dtypes]
                rows = as_stored(gather.table, schema)
                if has_words:
                    word_lengths += (ragged.flat(each, _BYTES) for each in gather.table[WORD_LENGTHS.name].chunks)
                pending.append(rows.set_column(0, "start", pc.add(rows["start"], start)))
                start += refs.size
                if sum(map(len, pending)) >= _ROW_GROUP or refs is chunks[-1]:
                    table, pending = pa.concat_tables(pending).combine_chunks(), []
                    encoded.result()
                    encoded = encoder.submit(writer.write_table, table)
                    summary.include(summarize(table))
                    document_sizes.append(table.select(size_columns))
                    hashes.update(column(table, "hash").tobytes())
                for future in appended:
                    future.result()
                workspace.beat(shard_tokens=refs.size)
            encoded.result()
        drafts["documents"].write(tables.getbuffer())
        if has_words:  # The file's header holds their number, which is known only now.
            drafts[WORD_LENGTHS.name].write(npy_header(_BYTES.dtype, sum(map(len, word_lengths))))
            for lengths in word_lengths:
                drafts[WORD_LENGTHS.name].write(lengths)

        content = hashlib.sha256(" ".join(draft.checksum for draft in drafts.values()).encode()).hexdigest()
        stem, listed = f"{split}/{number:06d}-{workspace.content_name(content)}", {}
        for name, draft in drafts.items():
            path = f"{stem}.{name}.{'parquet' if name == 'documents' else 'npy'}"
            draft.publish(join(workspace.root, path))
            listed[name] = File(path, draft.size, draft.checksum)
    files = ShardFiles(**listed)
    return Shard(
        number=number,
        hashes_sha256=hashes.hexdigest(),
        files=files,
        packed_rows=packed_rows_of(pa.concat_tables(document_sizes)),
        **msgspec.structs.asdict(summary),
    )
