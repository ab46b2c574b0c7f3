"""What an Arrow record batch takes once unpacked, from its header. pyarrow tells that only by unpacking it."""

import io
import struct
from collections.abc import Collection, Iterator
from enum import IntEnum
from itertools import islice
from typing import IO, Any, NamedTuple

import pyarrow as pa

# The kinds of message.
_DICTIONARY_BATCH = 2
_RECORD_BATCH = 3
# A message's size may follow this marker.
_CONTINUATION = -1


# The places of the fields in the tables of Arrow's Message.fbs and File.fbs.
class _Message(IntEnum):
    HEADER_TYPE = 1
    HEADER = 2
    BODY_LENGTH = 3


class _DictionaryBatch(IntEnum):
    ID = 0
    DATA = 1
    IS_DELTA = 2


class _RecordBatch(IntEnum):
    LENGTH = 0
    BUFFERS = 2
    COMPRESSION = 3
    VARIADIC_BUFFER_COUNTS = 4


class _Footer(IntEnum):
    DICTIONARIES = 2
    RECORD_BATCHES = 3


class BatchSize(NamedTuple):
    rows: int
    stored: int
    unpacked: int
    """Of the wanted columns, and of all dictionaries, since pyarrow loads those whether they are wanted or not."""


def batch_sizes(stream: IO[bytes], schema: pa.Schema, wanted: Collection[int], is_file: bool) -> Iterator[BatchSize]:
    """Measure each record batch in turn. The stream is left where it was, so pyarrow can read it in between."""
    # The stored and the unpacked size of each dictionary, by its id.
    dictionaries: dict[int, tuple[int, int]] = {}
    resume = stream.tell()
    messages = _file_messages(stream) if is_file else _stream_messages(stream)
    for message, body, length in messages:
        kind = message.number(_Message.HEADER_TYPE, "B")
        header = message.table(_Message.HEADER)
        if kind == _DICTIONARY_BATCH:
            key = header.number(_DictionaryBatch.ID, "q")
            is_delta = header.number(_DictionaryBatch.IS_DELTA, "B")
            stored, unpacked = dictionaries.get(key, (0, 0)) if is_delta else (0, 0)
            data = header.table(_DictionaryBatch.DATA)
            unpacked += _unpacked(stream, body, data, data.structs(_RecordBatch.BUFFERS, "qq"))
            dictionaries[key] = stored + length, unpacked
        elif kind == _RECORD_BATCH:
            buffers = _wanted_buffers(header, schema, wanted)
            # From a file pyarrow reads only the wanted buffers, and from a stream the whole message.
            stored = sum(size for _, size in buffers) if is_file else length
            unpacked = max(stored, _unpacked(stream, body, header, buffers))
            stored += sum(size for size, _ in dictionaries.values())
            unpacked += sum(size for _, size in dictionaries.values())
            stream.seek(resume)
            yield BatchSize(header.number(_RecordBatch.LENGTH, "q"), stored, unpacked)
            resume = stream.tell()
    stream.seek(resume)


class _Table:
    """A FlatBuffers table. A field goes by its place, and the `form` of its value is a code of the `struct` module."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._start = self._follow(pointer)

    def _read(self, form: str, at: int) -> int:
        return int(struct.unpack_from(f"<{form}", self._data, at)[0])

    def _follow(self, pointer: int) -> int:
        return pointer + self._read("I", pointer)

    def place(self, field: int) -> int:
        """Where a field is stored, or 0 if it is absent."""
        # The table begins with the distance back to its vtable, which has two sizes and then an offset for each field.
        vtable = self._start - self._read("i", self._start)
        entry = 4 + 2 * field
        offset = self._read("H", vtable + entry) if entry < self._read("H", vtable) else 0
        return self._start + offset if offset else 0

    def number(self, field: int, form: str) -> int:
        at = self.place(field)
        return self._read(form, at) if at else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self.place(field))

    def structs(self, field: int, form: str) -> list[Any]:
        if not (at := self.place(field)):
            return []
        start = self._follow(at) + 4
        size = self._read("I", start - 4) * struct.calcsize(f"<{form}")
        return list(struct.iter_unpack(f"<{form}", self._data[start : start + size]))


def _number(stream: IO[bytes], form: str) -> int:
    return int(struct.unpack(form, stream.read(struct.calcsize(form)))[0])


def _message(stream: IO[bytes], position: int) -> tuple[_Table, int, int] | None:
    """The header of the message at a position, and the start and length of its body. None at the end marker."""
    stream.seek(position)
    size = _number(stream, "<i")
    if size == _CONTINUATION:
        size = _number(stream, "<i")
    if size <= 0:
        return None
    header = _Table(stream.read(size))
    return header, stream.tell(), max(header.number(_Message.BODY_LENGTH, "q"), 0)


def _stream_messages(stream: IO[bytes]) -> Iterator[tuple[_Table, int, int]]:
    position = 0
    while message := _message(stream, position):
        yield message
        _, body, length = message
        position = body + length


def _file_messages(stream: IO[bytes]) -> Iterator[tuple[_Table, int, int]]:
    """The dictionaries and then the record batches, as the footer lists them."""
    # A file ends with the footer, four bytes for its size, and six of magic.
    end = stream.seek(-10, io.SEEK_END)
    size = _number(stream, "<i")
    stream.seek(end - size)
    footer = _Table(stream.read(size))
    for position, _, _ in footer.structs(_Footer.DICTIONARIES, "qqq") + footer.structs(_Footer.RECORD_BATCHES, "qqq"):
        if not (message := _message(stream, position)):
            raise ValueError("its footer lists a record batch that is not there")
        yield message


def _wanted_buffers(batch: _Table, schema: pa.Schema, wanted: Collection[int]) -> list[tuple[int, int]]:
    """The offset and stored size of each buffer of the wanted columns."""
    buffers = iter(batch.structs(_RecordBatch.BUFFERS, "qq"))
    view_buffers = (count for (count,) in batch.structs(_RecordBatch.VARIADIC_BUFFER_COUNTS, "q"))
    columns = [list(islice(buffers, _count_buffers(field.type, view_buffers))) for field in schema]
    return [buffer for index in wanted for buffer in columns[index]]


def _count_buffers(kind: pa.DataType, view_buffers: Iterator[int]) -> int:
    kind = getattr(kind, "storage_type", kind)
    own: int = kind.num_buffers
    if pa.types.is_null(kind) or pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind):
        own -= 1  # These store no validity bitmap.
    elif kind in (pa.string_view(), pa.binary_view()):
        own += next(view_buffers, 0)
    return own + sum(_count_buffers(kind.field(index).type, view_buffers) for index in range(kind.num_fields))


def _unpacked(stream: IO[bytes], body: int, batch: _Table, buffers: list[tuple[int, int]]) -> int:
    """The size of some buffers once unpacked. A compressed buffer begins with that number."""
    is_compressed = bool(batch.place(_RecordBatch.COMPRESSION))
    total = 0
    for offset, size in buffers:
        if is_compressed and size:
            stream.seek(body + offset)
            size = max(size, _number(stream, "<q"))
        total += size
    return total
