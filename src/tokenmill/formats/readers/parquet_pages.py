"""What a Parquet column takes once unpacked, from its page headers. pyarrow tells that only by unpacking it."""

import io
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_DICTIONARY_PAGE = 2
# The numbers of a page header's fields.
_KIND = 1
_SIZE = 2
_STORED = 3
_DATA = 5
_DICTIONARY = 7
_DATA_V2 = 8
# The types of Thrift's compact protocol, in which a page header is written.
_BOOLEANS = (1, 2)
_INTEGERS = (4, 5, 6)
_BINARY = 8
_STRUCT = 12

_LIST_ITEM_BYTES = 8
# A dictionary of texts this short on average, and of this size at most, is unpacked to find its longest.
_SHORT_TEXT = 2_000
_SMALL_DICTIONARY = 128_000_000


class Footprint(NamedTuple):
    held: int
    """The most bytes of unpacked pages that a reader holds at once."""
    row: int
    """Reading n rows takes at most n times this, besides what is held."""


def footprint(stream: IO[bytes], metadata: pq.FileMetaData, group: int, column: int, harmless: int) -> Footprint:
    """Measure a column of a row group. Of one that unpacks to at most `harmless` bytes, only the first page is read."""
    chunk = metadata.row_group(group).column(column)
    is_list = metadata.schema.column(column).max_repetition_level > 0
    item = _LIST_ITEM_BYTES if is_list else 0
    total = max(chunk.total_uncompressed_size, item * chunk.num_values)
    # In this encoding a value may repeat the one before it, at no cost in the page.
    shares_prefixes = "DELTA_BYTE_ARRAY" in chunk.encodings
    dictionary = entries = largest = row = 0
    for header in _headers(stream, chunk):
        if header[_KIND] == _DICTIONARY_PAGE:
            dictionary = header[_SIZE]
            entries = _count(header.get(_DICTIONARY))
        else:
            values = max(_values(header), 1)
            size = max(header[_SIZE], item * values)
            largest = max(largest, size)
            # One list, or one value with a shared prefix, may be as large as its whole page.
            row = max(row, size if is_list or shares_prefixes else size // values)
        if total <= harmless and not shares_prefixes:
            break
    # A text in the dictionary is stored once, however many rows have it.
    longest = dictionary if "BYTE_ARRAY" in chunk.physical_type else 0
    if not is_list and 0 < longest <= min(_SMALL_DICTIONARY, _SHORT_TEXT * entries):
        longest = _longest_entry(stream, metadata, group, metadata.schema.column(column).path, entries) or longest
    return Footprint(dictionary + largest, max(row, longest))


def _longest_entry(stream: IO[bytes], metadata: pq.FileMetaData, group: int, path: str, entries: int) -> int | None:
    """The size of the longest text in a column's dictionary, if pyarrow gives that whole with the first row."""
    file = pq.ParquetFile(stream, metadata=metadata, read_dictionary=[path], buffer_size=1 << 16, pre_buffer=False)
    batch = next(file.iter_batches(1, [group], [path], use_threads=False), None)
    if batch is None:
        return None
    values = batch.column(0)
    while pa.types.is_struct(values.type):
        values = values.field(0)
    if pa.types.is_dictionary(values.type) and len(values.dictionary) == entries:
        return int(pc.max(pc.binary_length(values.dictionary)).as_py())
    return None


def _headers(stream: IO[bytes], chunk: Any) -> Iterator[dict[int, Any]]:
    position = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    left = chunk.num_values
    while left > 0:
        stream.seek(position)
        header = _struct(stream, depth=3)
        if not all(isinstance(header.get(field), int) and header[field] >= 0 for field in (_KIND, _SIZE, _STORED)):
            raise ValueError("a page header has no sizes")
        position = stream.tell() + header[_STORED]
        left -= _values(header)
        yield header


def _values(header: dict[int, Any]) -> int:
    return _count(header.get(_DATA) or header.get(_DATA_V2))


def _count(details: object) -> int:
    """The details of every kind of page begin with its count of values."""
    match details:
        case {1: int(count)}:
            return count
    return 0


def _struct(stream: IO[bytes], depth: int) -> dict[int, Any]:
    """A struct's integers and inner structs, by their field numbers."""
    fields: dict[int, Any] = {}
    number = 0
    while head := _byte(stream):
        step, kind = divmod(head, 16)
        number = number + step if step else _integer(stream)
        if kind in _INTEGERS:
            fields[number] = _integer(stream)
        elif kind == _STRUCT and depth:
            fields[number] = _struct(stream, depth - 1)
        elif kind == _BINARY:
            stream.seek(_varint(stream), io.SEEK_CUR)
        elif kind not in _BOOLEANS:
            raise ValueError("a page header cannot be read")
    return fields


def _integer(stream: IO[bytes]) -> int:
    zigzag = _varint(stream)
    # The lowest bit is the sign.
    return (zigzag >> 1) ^ -(zigzag & 1)


def _varint(stream: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = _byte(stream)
        value |= (byte & 127) << shift
        if byte < 128:
            break
    return value


def _byte(stream: IO[bytes]) -> int:
    if not (data := stream.read(1)):
        raise ValueError("a page header ends early")
    return data[0]
