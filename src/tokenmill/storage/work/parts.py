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
from tokenmill.storage.work.segments import Documents, append_segment, load_table, read_extent, read_table
from tokenmill.storage.work.workspace import Workspace


def _url(workspace: Workspace, name: str, sequence: int) -> str:
    return workspace.url(f"parts/{name[-1]}/{name}-{sequence}")


def write_part(workspace: Workspace, origin: Origin, documents: Documents, words: Array | None = None) -> Part:
    url = _url(workspace, origin.name, origin.sequence)
    # After a power cut, a local file may have the right size but not its data, so it gets a checksum. A bucket checks
    # uploads itself.
    with files.Draft(workspace.scratch, xxhash.xxh3_64 if files.backend(url).is_disk else None, durable=False) as draft:
        segment = append_segment(draft, url, documents)
        if words is not None:
            segment = msgspec.structs.replace(segment, words=Extent(url, draft.size, draft.write(words), "<u4"))
        footer = msgspec.msgpack.encode((origin, segment, draft.checksum))
        draft.write(footer + len(footer).to_bytes(4, "little"))
        draft.publish(url)
    return Part.read(origin, segment)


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
    return Part.read(origin, msgspec.structs.replace(segment, **moved))


def _load(place: Segment | Extent) -> pa.Table:
    return read_table(place) if isinstance(place, Segment) else load_table(place)


# Consecutive steps on one worker read the same part, so the last downloaded table is cached.
_download = lru_cache(1)(_load)


def table_of_part(part: Part) -> pa.Table:
    """Return a part's table. On a disk it is mapped, which costs little and must not outlast its file."""
    place = part.index or part.tokens
    url = place.documents.url if isinstance(place, Segment) else place.url
    return _load(place) if files.backend(url).is_disk else _download(place)


def rows_of(part: Part) -> tuple[pa.Table, Array]:
    """Return a part's table, and a copy of its rows' statuses so far."""
    table = table_of_part(part)
    return table, (column(table, "status") if part.status is None else part.status).copy()


def words_of_part(part: Part) -> tuple[Array, Array]:
    """Return the hashes of a part's words, and the offsets that separate its rows."""
    assert part.words
    return np.frombuffer(read_extent(part.words), part.words.kind), offsets_of(column(table_of_part(part), "words"))
