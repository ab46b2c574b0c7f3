"""Documents in memory, and as segments of files."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas import ragged
from tokenmill.schemas.errors import DatasetError
from tokenmill.schemas.keys import Array
from tokenmill.schemas.part import Extent, Segment
from tokenmill.schemas.tables import WORD_COUNT, WORD_LENGTHS, column, parse_parquet, with_identity, with_lost_bytes
from tokenmill.storage import files

_IDS = 1 << 16


@dataclass
class Documents:
    """Documents in memory: a table, and three arrays in which the table's `start` and `tokens` find them."""

    table: pa.Table
    tokens: Array
    byte_lengths: Array
    text_mask: Array | None
    by_id: bool = False
    """Whether `byte_lengths` has a value for each 16-bit id instead of one for each token."""

    def __getitem__(self, rows: slice) -> "Documents":
        """Consecutive rows, with their own stretch of each array."""
        table = self.table[rows]
        offsets, first = ragged.offsets_of(column(table, "tokens")), table["start"][0].as_py()
        span = slice(first, first + offsets[-1])
        return Documents(
            table.set_column(0, "start", pa.array(offsets[:-1])),
            self.tokens[span],
            self.byte_lengths if self.by_id else self.byte_lengths[span],
            None if self.text_mask is None else self.text_mask[span],
            self.by_id,
        )


def with_lengths_by_id(documents: Documents, id_lengths: Array) -> Documents:
    """Replace each token's byte length by one length for each id, if the lengths fit a byte and that is smaller."""
    if documents.tokens.itemsize > 2 or len(documents.tokens) <= _IDS or documents.byte_lengths.max() > 255:
        return documents
    table = np.pad(id_lengths.clip(max=255).astype(np.uint8), (0, _IDS - len(id_lengths)))
    return replace(documents, byte_lengths=table, by_id=True)


def append_segment(draft: files.Draft, url: str, documents: Documents) -> Segment:
    """Write documents at the end of a draft that will be published as `url`."""

    def append(data: Array | pa.Buffer, kind: str) -> Extent:
        return Extent(url, draft.size, draft.write(data), kind)

    lengths = documents.byte_lengths
    if lengths.itemsize > 1:
        lengths = lengths.astype(ragged.narrowest(int(lengths.max(initial=0))), copy=False)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, documents.table.schema) as writer:
        writer.write_table(documents.table)
    return Segment(
        documents=append(sink.getvalue(), "arrow"),
        tokens=append(documents.tokens, documents.tokens.dtype.str),
        byte_lengths=append(lengths, lengths.dtype.str),
        text_mask=None if documents.text_mask is None else append(documents.text_mask, "?"),
        by_id=documents.by_id,
    )


def read_table(segment: Segment) -> pa.Table:
    """A segment's table, with rows and lines counted from the start of their file."""
    extent = segment.documents
    # Most steps want a few of a part's columns, and a mapped table reads only those. Arrow needs them aligned.
    if extent.kind == "arrow" and not extent.offset:
        table = load_table(msgspec.structs.replace(extent, kind="u1"))
    else:
        data = files.read(extent.url, extent.offset, extent.offset + extent.size)
        table = parse_parquet(data) if extent.kind == "parquet" else pa.ipc.open_stream(data).read_all()
    for name, first in (("row", segment.first_row), ("line", segment.first_line)):
        if first:
            table = table.set_column(table.schema.get_field_index(name), name, pc.add(table[name], first))
    if segment.word_lengths:
        lengths = np.frombuffer(read_extent(segment.word_lengths), np.uint8)
        offsets = ragged.offsets_of(column(table, WORD_COUNT.name))
        table = table.append_column(WORD_LENGTHS, ragged.as_binary(lengths, offsets))
    return with_identity(with_lost_bytes(table))


def map_extent(extent: Extent) -> Array:
    """A local array, mapped into memory. Unlike numpy.memmap this keeps no file open, of which 256 may be the limit."""

    def mapped() -> pa.Buffer:
        with pa.memory_map(extent.url) as file:
            return file.read_buffer()

    data = files.attempt("read", extent.url, mapped)
    if data.size < extent.offset + extent.size:
        raise DatasetError(f"{extent.url} is damaged: it is shorter than it should be.")
    return np.frombuffer(data[extent.offset : extent.offset + extent.size], extent.kind)


def read_extent(extent: Extent) -> Any:
    """An extent's bytes, which on a disk are mapped and so shared between processes."""
    if files.backend(extent.url).is_disk:
        return map_extent(extent)
    return files.read(extent.url, extent.offset, extent.offset + extent.size)


def save_table(table: pa.Table, url: str, scratch: str) -> Extent:
    """Write a table that is too large to pass through the runner."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    files.write(url, data := sink.getvalue(), scratch, durable=False)
    return Extent(url, 0, data.size, "u1")


def load_table(extent: Extent) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(read_extent(extent))).read_all()
