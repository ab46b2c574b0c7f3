"""gc: removing old versions, and the data that no kept version needs."""

import os
import re
import time
from collections.abc import Container
from dataclasses import dataclass

from tokenmill.schemas.errors import ConflictError, DatasetError, UsageError
from tokenmill.schemas.manifest import fingerprint
from tokenmill.storage import files, urls
from tokenmill.storage.versions import read_manifest, shards_of, version_url, versions
from tokenmill.storage.workspace import FRESH_SECONDS, heartbeats

# Only files that tokenmill names so are ever removed. Whatever else a user keeps in the folder stays.
_OWN = re.compile(
    r"work/\d{6,}/.+"
    r"|ledger/(files|held_out|held_out_ids|dropped|rejects)-[0-9a-f]{16}\.(parquet|jsonl)"
    r"|[^/]+/(\d{6,}-[0-9a-f]{16}\.((tokens|byte_lengths|text_mask)\.npy|documents\.parquet)|shards-[0-9a-f]{16}\.json)"
)


@dataclass(frozen=True)
class Collection:
    kept_versions: list[int]
    removed_versions: list[int]
    removed_files: list[str]
    removed_bytes: int


def gc(root: str | os.PathLike[str], keep: int, *, dry_run: bool = False) -> Collection:
    """Keep the newest `keep` versions."""
    if keep < 1:
        raise UsageError("--keep must be at least 1: the current version always stays.")
    root = urls.absolute(root)
    read_manifest(root)
    # Listed first: a file that was there before the look at the heartbeats is a dead run's, or a committed one's.
    entries = files.walk(root, follow_links=False)
    _refuse_if_busy(root)
    known = versions(root)
    found = {entry.url.removeprefix(f"{root}/"): entry for entry in entries}
    needed = {path for version in known[-keep:] for path in _needed(root, version, found)}
    garbage = {path: entry for path, entry in found.items() if _OWN.fullmatch(path) and path not in needed}
    if not dry_run:
        _refuse_if_busy(root)
        # Manifests go first, so that a crash leaves no version without its data.
        files.remove([version_url(root, version) for version in known[:-keep]])
        files.remove([entry.url for entry in garbage.values()])
    return Collection(known[-keep:], known[:-keep], list(garbage), sum(entry.size for entry in garbage.values()))


def _needed(root: str, version: int, found: Container[str]) -> list[str]:
    """A damaged manifest could make data look like garbage, and an older version may be the last whole one."""
    manifest = read_manifest(root, version)
    shards = [(name, list(shards_of(root, split))) for name, split in manifest.splits.items()]
    paths = [file.path for file in manifest.own_files()]
    paths += [file.path for _, listed in shards for shard in listed for file in shard.files]
    present = all(path in found or files.stat(urls.join(root, path)) for path in paths)
    if not present or len(set(paths)) != len(paths) or fingerprint(shards) != manifest.fingerprint:
        raise DatasetError(f"version {version} of {root} is damaged, so nothing was removed. Run `tokenmill verify`.")
    return paths


def _refuse_if_busy(root: str) -> None:
    age = time.time() - max((beat.time for beat in heartbeats(urls.join(root, "work"))), default=0)
    if age < FRESH_SECONDS:
        raise ConflictError(
            f"another run was writing to {root} {max(age, 0):.0f} s ago. Try again when it has finished or, if it "
            f"crashed, in {(FRESH_SECONDS - age) / 60:.0f} minutes."
        )
