"""Delta, Iceberg and Hudi tables. Their folders keep Parquet files with rows that have been deleted or replaced."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec
import pyarrow as pa

from tokenmill.schemas.errors import InputError, StorageError
from tokenmill.storage import files, urls

_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)+$")
_ICEBERG_DATA = re.compile(r"(.*)/data/")
_ICEBERG_METADATA = re.compile(r".*\.metadata\.json(\.gz)?")
_MARKS = ("_delta_log", ".hoodie", ".hoodie_partition_metadata")
_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")


def dead_files(parquet: list[str], hidden: Iterable[str], unsearched: Iterable[str]) -> list[str]:
    """Those of the Parquet files that lie in a Delta table and are no part of its latest version.

    `hidden` is what the listing passed over, and `unsearched` the folders in and above which it may have missed a
    table's own files. Raises InputError for a table whose current rows cannot be told.
    """
    parquet = [url for url in parquet if not url.startswith(("http://", "https://", "hf://"))]
    if not parquet:
        return []
    marks = {url for url in hidden if urls.base_name(url) in _MARKS}
    for folder in {_PARTITIONS.sub("", folder) for folder in unsearched}:
        marks.update(mark for name in _MARKS[:2] if _names_in(mark := urls.join(folder, name)))
    for root in sorted({match[1] for match in map(_ICEBERG_DATA.match, parquet) if match}):
        if any(map(_ICEBERG_METADATA.fullmatch, _names_in(urls.join(root, "metadata")))):
            raise _unreadable(root, "an Iceberg table")
    dead = []
    for root, name in sorted((urls.parent(mark), urls.base_name(mark)) for mark in marks):
        if inside := [url for url in parquet if url.startswith(f"{root}/")]:
            if name != "_delta_log":
                raise _unreadable(root, "a Hudi table")
            live = _live_files(root)
            dead += [url for url in inside if url not in live]
    return dead


def _names_in(folder: str) -> list[str]:
    # Access to a bucket may end at the source's own folder.
    with suppress(StorageError):
        return [urls.base_name(entry.url) for entry in files.walk(folder, depth=1)]
    return []


def _unreadable(root: str, kind: str) -> InputError:
    return InputError(
        f"{root} belongs to {kind}, so its files may hold rows that were deleted or replaced. Write the table's "
        "current rows to plain Parquet, or give --as-is to read every row of every file."
    )


def _live_files(root: str) -> set[str]:
    """Replay a Delta table's log."""
    live: dict[str, Any] = {}
    try:
        for actions in _log(root):
            # One commit may remove a file and add it again, in either order.
            for action in filter(None, (action.get("remove") for action in actions)):
                live.pop(unquote(action["path"]), None)
            for action in filter(None, (action.get("add") for action in actions)):
                live[unquote(action["path"])] = action.get("deletionVector")
            if any(action.get("sidecar") for action in actions):
                raise _unreadable(root, "a Delta table with V2 checkpoints")
    except (msgspec.DecodeError, pa.ArrowException, OSError, UnicodeError, KeyError, TypeError, AttributeError):
        raise _unreadable(root, "a Delta table whose log is damaged") from None
    if any(live.values()):
        raise _unreadable(root, "a Delta table with deletion vectors")
    if any(re.match(r"/|\w+:/", path) for path in live):
        raise _unreadable(root, "a Delta table that lists files in other places")
    return {urls.join(root, path) for path in live}


def _log(root: str) -> Iterator[list[dict[str, Any]]]:
    """The actions of the latest whole checkpoint, and then those of each later commit."""
    import pyarrow.parquet as pq

    folder = urls.join(root, "_delta_log")
    names = [urls.base_name(entry.url) for entry in files.walk(folder, depth=1)]
    checkpoints: dict[tuple[int, int], list[str]] = {}
    for match in filter(None, map(_CHECKPOINT.fullmatch, names)):
        checkpoints.setdefault((int(match[1]), int(match[2] or 1)), []).append(match[0])
    version, parts = max((key for key, found in checkpoints.items() if len(found) == key[1]), default=(-1, 0))
    commits = [name for name in names if _COMMIT.fullmatch(name) and int(name[:20]) > version]
    if not (parts or commits) or (commits and int(commits[-1][:20]) != version + len(commits)):
        raise _unreadable(root, "a Delta table whose log is not whole")
    for name in checkpoints.get((version, parts), ()):
        checkpoint = pq.ParquetFile(pa.BufferReader(files.read(urls.join(folder, name))))
        yield checkpoint.read(["add.path", "add.deletionVector", "sidecar.path"], use_threads=False).to_pylist()
    for name in commits:
        yield msgspec.json.Decoder(dict[str, Any]).decode_lines(files.read(urls.join(folder, name)))
