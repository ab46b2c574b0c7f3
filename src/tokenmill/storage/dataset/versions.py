"""A dataset's versions, and the files that a manifest lists."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from tokenmill.schemas.errors import DatasetError, listed
from tokenmill.schemas.listed_file import File
from tokenmill.schemas.manifest import Manifest, Shard, ShardPage, SplitEntry, parse_manifest
from tokenmill.storage import files
from tokenmill.storage.urls import base_name, join, parent


def version_url(root: str, version: int) -> str:
    return join(root, f"versions/{version:06d}.json")


def root_and_version(name: str) -> tuple[str, int | None]:
    """The parts of DIR or DIR@N."""
    match = re.fullmatch(r"(.+?)/*@(\d+)", name)
    return (match[1], int(match[2])) if match else (name, None)


def oldest_marker(root: str, version: int) -> str:
    """The empty file by which `gc` says that no version below this one exists."""
    return join(root, f"versions/{version:06d}.oldest")


def versions(root: str) -> list[int]:
    """The versions that a dataset has, in ascending order.

    A stalled run may create the file of a version that `gc` has already removed. The marker keeps that from counting.
    """
    names = [base_name(entry.url) for entry in files.walk(join(root, "versions"), depth=1)]
    numbered = [(int(found[1]), found[2]) for name in names if (found := re.fullmatch(r"([0-9]{6,})\.(\w+)", name))]
    oldest = max((number for number, kind in numbered if kind == "oldest"), default=0)
    return sorted(number for number, kind in numbered if kind == "json" and number >= oldest)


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
    try:
        return _parse_version(root, version)
    except DatasetError as error:
        raise DatasetError(f"{error}{last_whole_version(root, version)}") from None


def _parse_version(root: str, version: int) -> Manifest:
    url = version_url(root, version)
    manifest = parse_manifest(files.read(url), url)
    if manifest.version != version:
        raise DatasetError(f"{url} is not a valid manifest: it says that it is version {manifest.version}.")
    return manifest


def last_whole_version(root: str, before: int) -> str:
    """Return a sentence for an error message that names the newest complete version below `before`, or ""."""
    for version in reversed(versions(root)):
        with suppress(DatasetError):
            if version < before and not missing_files(root, _parse_version(root, version)):
                return f" The last whole version is {version}, and --version {version} opens it."
    return ""


def listed_files(root: str, manifest: Manifest) -> list[File]:
    """Every file that a version needs."""
    shards = (shard for split in manifest.splits.values() for shard in shards_of(root, split))
    return [*manifest.own_files(), *(file for shard in shards for file in shard.files)]


def missing_files(root: str, manifest: Manifest) -> list[str]:
    """The paths of the version's files that are absent or have the wrong size."""
    wanted = listed_files(root, manifest)
    folders = {parent(join(root, file.path)) for file in wanted}
    sizes = {entry.url: entry.size for folder in folders for entry in files.walk(folder, depth=1)}
    return [file.path for file in wanted if sizes.get(join(root, file.path)) != file.bytes]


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
        self.url = join(root, file.path)
        self._file = file
        self._digest = hashlib.sha256()
        self._position = 0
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
