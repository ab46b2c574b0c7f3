"""Parts in the workspace. A part's file ends with a description of itself, so that a rerun can take it up."""

from functools import lru_cache

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.schemas.errors import MissingFileError
from tokenmill.schemas.keys import Array
from tokenmill.schemas.part import Extent, Part, Segment
from tokenmill.schemas.plan import Origin
from tokenmill.schemas.ragged import offsets_of
from tokenmill.schemas.tables import column
from tokenmill.storage import files
from tokenmill.storage.work.segments import Documents, append_segment, read_extent, read_table
from tokenmill.storage.work.workspace import Workspace


def _url(workspace: Workspace, name: str, sequence: int) -> str:
    return workspace.url(f"parts/{name[-1]}/{name}-{sequence}")


def write_part(workspace: Workspace, origin: Origin, documents: Documents, words: Array | None = None) -> Part:
    url = _url(workspace, origin.name, origin.sequence)
    # After a power cut a local file may have its size and not its data. A bucket checks what it is sent.
    with files.Draft(workspace.scratch, xxhash.xxh3_64 if files.backend(url).is_disk else None, durable=False) as draft:
        segment = append_segment(draft, url, documents)
        if words is not None:
            segment = msgspec.structs.replace(segment, words=Extent(url, draft.size, draft.write(words), "<u4"))
        footer = msgspec.msgpack.encode((origin, segment, draft.checksum))
        draft.write(footer + len(footer).to_bytes(4, "little"))
        draft.publish(url)
    return Part(origin, segment)


def finished_part(workspace: Workspace, name: str, sequence: int) -> Part | None:
    url = _url(workspace, name, sequence)
    entry = files.stat(url)
    if not entry:
        return None
    try:
        end = max(entry.size - 4, 0)
        start = max(end - int.from_bytes(files.read(url, end), "little"), 0)
        origin, segment, checksum = msgspec.msgpack.decode(
            files.read(url, start, end), type=tuple[Origin, Segment, str]
        )
        if checksum and files.backend(url).is_disk and xxhash.xxh3_64_hexdigest(files.read(url, 0, start)) != checksum:
            return None
    except (MissingFileError, msgspec.DecodeError):
        return None
    # The folder may have been moved, or mounted elsewhere, since.
    moved = {
        field: msgspec.structs.replace(extent, url=url)
        for field, extent in msgspec.structs.asdict(segment).items()
        if isinstance(extent, Extent)
    }
    return Part(origin, msgspec.structs.replace(segment, **moved))


# Fused stages take the same part one after another.
_downloaded_table = lru_cache(1)(read_table)


def _read_table(segment: Segment) -> pa.Table:
    """On a disk the table is mapped, which costs little and must not outlast its file."""
    return read_table(segment) if files.backend(segment.documents.url).is_disk else _downloaded_table(segment)


def rows_of(part: Part) -> tuple[pa.Table, Array]:
    """A part's table, and a copy of its rows' statuses so far."""
    table = _read_table(part.segment)
    return table, (column(table, "status") if part.status is None else part.status).copy()


def words_of_part(part: Part) -> tuple[Array, Array]:
    """The hashes of a part's words, and the offsets that separate its rows."""
    extent = part.segment.words
    assert extent
    return np.frombuffer(read_extent(extent), extent.kind), offsets_of(column(_read_table(part.segment), "words"))
