"""Send large chunks of records to a part through the workspace, and only their addresses through the shuffle.

The local runner holds a whole shuffle in memory, several times over. Small chunks stay in the shuffle, since a request
to a bucket for each would cost more than it saves.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import xxhash

from tokenmill.storage import files
from tokenmill.storage.work.workspace import Workspace

_LEAST_STORED_BYTES = 8192


class Stored(NamedTuple):
    name: str
    start: int
    stop: int


Parcel = bytes | Stored
"""What travels through the shuffle: a small chunk itself, or the place in a file where a large one is stored."""


def sent(chunks: Iterable[tuple[int, bytes]], workspace: Workspace) -> Iterator[tuple[int, Parcel]]:
    """Yield a parcel for each chunk, under the same key. The large chunks of one call share one file."""
    large = []
    for key, chunk in chunks:
        if len(chunk) < _LEAST_STORED_BYTES:
            yield key, chunk
        else:
            large.append((key, chunk))
    if not large:
        return
    content = b"".join(chunk for _, chunk in large)
    # The file is named for its content, so a repeated bundle does no harm.
    name, start = xxhash.xxh3_128_hexdigest(content), 0
    files.write(_url(workspace, name), content, workspace.scratch, durable=False)
    for key, chunk in large:
        yield key, Stored(name, start, start + len(chunk))
        start += len(chunk)


def opened(parcels: Iterable[Parcel], workspace: Workspace) -> Iterator[bytes]:
    for parcel in parcels:
        if isinstance(parcel, Stored):
            yield files.read(_url(workspace, parcel.name), parcel.start, parcel.stop)
        else:
            yield parcel


def _url(workspace: Workspace, name: str) -> str:
    return workspace.own(f"buckets/parcels-{name}")
