"""What an Arrow record batch takes once unpacked, from its header. pyarrow tells that only by unpacking it."""

import io
import struct
from collections.abc import Collection, Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

import pyarrow as pa

_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3


class BatchSize(NamedTuple):
    rows: int
    stored: int
    unpacked: int
    """Of the wanted columns, and of all dictionaries, since pyarrow loads those whether they are wanted or not."""


def batch_sizes(stream: IO[bytes], schema: pa.Schema, wanted: Collection[int], is_file: bool) -> Iterator[BatchSize]:
    """Measure each record batch in turn. The stream is left where it was, so pyarrow can read it in between."""
    dictionaries: dict[int, tuple[int, int]] = {}
    resume = stream.tell()
    for message, body, length in _file_messages(stream) if is_file else _stream_messages(stream):
        kind, header = message.number(1, "B"), message.table(2)
        if kind == _DICTIONARY_BATCH:
            key, is_delta = header.number(0, "q"), header.number(2, "B")
            stored, unpacked = dictionaries.get(key, (0, 0)) if is_delta else (0, 0)
            data = header.table(1)
            dictionaries[key] = stored + length, unpacked + _unpacked(stream, body, data, data.structs(2, "qq"))
        elif kind == _RECORD_BATCH:
            buffers = _wanted_buffers(header, schema, wanted)
            # From a file pyarrow reads only the wanted buffers, and from a stream the whole message.
            stored = sum(size for _, size in buffers) if is_file else length
            sizes = [(stored, max(stored, _unpacked(stream, body, header, buffers))), *dictionaries.values()]
            stream.seek(resume)
            yield BatchSize(header.number(0, "q"), *map(sum, zip(*sizes, strict=True)))
            resume = stream.tell()
    stream.seek(resume)


class _Table:
    """A FlatBuffers table. Its fields go by their places in Arrow's Message.fbs and File.fbs."""

    def __init__(self, data: bytes, pointer: int = 0) -> None:
        self._data = data
        self._start = self._follow(pointer)

    def _read(self, form: str, at: int) -> int:
        return int(struct.unpack_from(f"<{form}", self._data, at)[0])

    def _follow(self, pointer: int) -> int:
        return pointer + self._read("I", pointer)

    def place(self, field: int) -> int:
        """Where a field is stored, or 0 if it is absent."""
        index, entry = self._start - self._read("i", self._start), 4 + 2 * field
        offset = self._read("H", index + entry) if entry < self._read("H", index) else 0
        return offset and self._start + offset

    def number(self, field: int, form: str) -> int:
        return (at := self.place(field)) and self._read(form, at)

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
    if (size := _number(stream, "<i")) == -1:
        size = _number(stream, "<i")
    if size <= 0:
        return None
    header = _Table(stream.read(size))
    return header, stream.tell(), max(header.number(3, "q"), 0)


def _stream_messages(stream: IO[bytes]) -> Iterator[tuple[_Table, int, int]]:
    position = 0
    while message := _message(stream, position):
        yield message
        position = message[1] + message[2]


def _file_messages(stream: IO[bytes]) -> Iterator[tuple[_Table, int, int]]:
    """The dictionaries and then the record batches, as the footer lists them."""
    end = stream.seek(-10, io.SEEK_END)
    stream.seek(end - (size := _number(stream, "<i")))
    footer = _Table(stream.read(size))
    for position, _, _ in footer.structs(2, "qqq") + footer.structs(3, "qqq"):
        if not (message := _message(stream, position)):
            raise ValueError("its footer lists a record batch that is not there")
        yield message


def _wanted_buffers(batch: _Table, schema: pa.Schema, wanted: Collection[int]) -> list[tuple[int, int]]:
    """The offset and stored size of each buffer of the wanted columns."""
    buffers, view_buffers = iter(batch.structs(2, "qq")), (count for (count,) in batch.structs(4, "q"))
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
    """A compressed buffer begins with its unpacked size."""
    total, is_compressed = 0, batch.place(3)
    for offset, size in buffers:
        if is_compressed and size:
            stream.seek(body + offset)
            size = max(size, _number(stream, "<q"))
        total += size
    return total
