"""A dataset's versions, and the files that a manifest lists."""

import hashlib
import re
from collections.abc import Iterator

import msgspec

from tokenmill.schemas.errors import DatasetError, listed
from tokenmill.schemas.manifest import File, Manifest, Shard, ShardPage, SplitEntry, parse_manifest
from tokenmill.storage import files
from tokenmill.storage.urls import base_name, join


def version_url(root: str, version: int) -> str:
    return join(root, f"versions/{version:06d}.json")


def versions(root: str) -> list[int]:
    names = (base_name(entry.url) for entry in files.walk(join(root, "versions"), depth=1))
    return sorted(int(name[:-5]) for name in names if re.fullmatch(r"[0-9]{6,}\.json", name))


def read_manifest(root: str, version: int | None = None) -> Manifest:
    """The manifest of a version; by default of the highest."""
    known = versions(root)
    if not known:
        unfinished = files.stat(join(root, "work/000001/started"))
        cure = " Its build is unfinished: run the same build again." if unfinished else ""
        raise DatasetError(f"{root} holds no tokenmill dataset: it has no versions/000001.json or later.{cure}")
    if version is None:
        version = known[-1]
    if version not in known:
        raise DatasetError(f"{root} has no version {version} (found: {listed(map(str, reversed(known)))}).")
    url = version_url(root, version)
    manifest = parse_manifest(files.read(url), url)
    if manifest.version != version:
        raise DatasetError(f"{url} is not a valid manifest: it says that it is version {manifest.version}.")
    return manifest


def describe(path: str, data: bytes) -> File:
    return File(path, len(data), hashlib.sha256(data).hexdigest())


def read_page(root: str, page: ShardPage) -> list[Shard]:
    try:
        return msgspec.json.decode(read_listed(root, page.file), type=list[Shard])
    except msgspec.DecodeError as error:
        raise DatasetError(f"{join(root, page.file.path)} is not a valid list of shards: {error}.") from None


def shards_of(root: str, split: SplitEntry) -> Iterator[Shard]:
    yield from split.shards
    for page in split.shard_pages:
        yield from read_page(root, page)


class ListedStream:
    """Reads a file that a manifest lists from start to end, and checks it against its size and checksum."""

    def __init__(self, root: str, file: File) -> None:
        self.url, self._file = join(root, file.path), file
        self._digest, self._position = hashlib.sha256(), 0
        entry = files.stat(self.url)
        if not entry:
            raise DatasetError(f"{self.url} is missing.")
        if entry.size != file.bytes:
            raise DatasetError(f"{self.url} is damaged: it has {entry.size:,} bytes, and should have {file.bytes:,}.")

    def read(self, size: int) -> bytes:
        data = files.read(self.url, self._position, min(self._position + size, self._file.bytes))
        self._digest.update(data)
        self._position += len(data)
        return data

    def finish(self) -> None:
        while self.read(1 << 23):
            pass
        if self._digest.hexdigest() != self._file.sha256:
            raise DatasetError(f"{self.url} is damaged: its checksum is not the one in the manifest.")


def check_listed(root: str, file: File) -> None:
    ListedStream(root, file).finish()


def read_listed(root: str, file: File) -> bytes:
    stream = ListedStream(root, file)
    data = stream.read(file.bytes)
    stream.finish()
    return data
