"""gc: removing old versions, and the data that no kept version needs.

It takes no lock. A version lists only files of its parent and files named for its own number, so whatever is named
for a version that exists, and is listed by no kept one, will never be listed again.
"""

import os
import re
import time
from dataclasses import dataclass
from functools import cache

from tokenmill.schemas.errors import DatasetError, UsageError
from tokenmill.schemas.manifest import fingerprint
from tokenmill.storage import files, urls
from tokenmill.storage.dataset.versions import (
    last_whole_version,
    listed_files,
    missing_files,
    oldest_marker,
    read_manifest,
    shards_of,
    versions,
)
from tokenmill.storage.work.workspace import FRESH_SECONDS, Workspace, heartbeats

# Only files that tokenmill names so are ever removed. Whatever else a user keeps in the folder stays.
_CONTENT = r"[0-9a-f]{16}(?:\.v(\d+))?"
_DATA = re.compile(
    r"ledger/(?:files|held_out|held_out_ids|held_out_groups|shingles|exclusions|dropped|rejects|skipped)"
    rf"-{_CONTENT}\.(?:parquet|jsonl)"
    rf"|[^/]+/\d{{6,}}-{_CONTENT}\.(?:(?:tokens|byte_lengths|text_mask|word_lengths)\.npy|documents\.parquet)"
    rf"|[^/]+/shards-{_CONTENT}\.json"
)
_VERSION = re.compile(r"versions/(\d{6,})\.(?:json|oldest)")
_WORK = re.compile(r"work/(\d{6,})/.+")


@dataclass(frozen=True)
class Collection:
    """What `gc` removed, or in a dry run would remove. Files are given relative to the dataset."""

    kept_versions: list[int]
    removed_versions: list[int]
    removed_files: list[str]
    removed_bytes: int


def gc(root: str | os.PathLike[str], keep: int, *, dry_run: bool = False) -> Collection:
    """Remove all but the newest versions of a dataset, and the files that those do not need.

    Args:
        root: The dataset's folder, as a path or a URL.
        keep: How many versions to keep.
        dry_run: Only say what would be removed.

    Raises:
        DatasetError: A version that would be kept is damaged. Nothing is removed then.
    """
    if keep < 1:
        raise UsageError("--keep must be at least 1: the current version always stays.")
    root = urls.absolute(root)
    read_manifest(root)
    known = versions(root)
    kept = known[-keep:]
    needed = {path for version in kept for path in _needed(root, version)}

    @cache
    def is_abandoned(version: int) -> bool:
        beats = heartbeats(Workspace(root, version, "").folder)
        return 0 < version <= kept[-1] or all(time.time() - beat.time >= FRESH_SECONDS for beat in beats)

    def is_garbage(path: str) -> bool:
        if match := _VERSION.fullmatch(path):
            return int(match[1]) < kept[0]
        if match := _WORK.fullmatch(path):
            return is_abandoned(int(match[1]))
        match = _DATA.fullmatch(path)
        return bool(match and path not in needed and int(match[match.lastindex] if match.lastindex else 1) <= kept[-1])

    found = {entry.url.removeprefix(f"{root}/"): entry for entry in files.walk(root, follow_links=False)}
    garbage = {path: entry for path, entry in found.items() if is_garbage(path)}
    if garbage and not dry_run:
        # The versions that stay must outlast a power cut before any other goes.
        files.sync_tree(root, [*needed, *(f"versions/{version:06d}.json" for version in kept)])
        if known != kept:
            files.write(oldest_marker(root, kept[0]), b"")
            files.sync_tree(root, ["versions"])
        files.remove([garbage[path].url for path in garbage if _VERSION.fullmatch(path)])
        files.remove([garbage[path].url for path in garbage if not _VERSION.fullmatch(path)])
    return Collection(kept, known[:-keep], list(garbage), sum(entry.size for entry in garbage.values()))


def _needed(root: str, version: int) -> list[str]:
    """A damaged manifest could make data look like garbage, and an older version may be the last whole one."""
    manifest = read_manifest(root, version)
    paths = [file.path for file in listed_files(root, manifest)]
    shards = [(name, list(shards_of(root, split))) for name, split in manifest.splits.items()]
    if missing_files(root, manifest) or len(set(paths)) != len(paths) or fingerprint(shards) != manifest.fingerprint:
        raise DatasetError(
            f"version {version} of {root} is damaged, so nothing was removed. Run `tokenmill verify`."
            + last_whole_version(root, version)
        )
    return paths
