"""Extends a dataset's lineage when a refresh commits a version."""

from collections.abc import Sequence

from tokenmill.schemas.errors import DatasetError
from tokenmill.schemas.lineage import Ancestor
from tokenmill.schemas.listed_file import File
from tokenmill.schemas.manifest import Manifest, fingerprint_line
from tokenmill.schemas.splits import TRAIN
from tokenmill.storage.dataset.versions import read_manifest, shards_of


def lineage_after(root: str, parent: Manifest, removed: Sequence[File]) -> list[Ancestor]:
    """Return the lineage of the version that follows `parent`, and removes the train documents in these tables."""
    earlier = parent.lineage or _unrecorded_ancestors(root, parent)
    return [*earlier, _as_ancestor(parent, removed)]


def _as_ancestor(manifest: Manifest, removed: Sequence[File] = ()) -> Ancestor:
    shards = manifest.splits[TRAIN].shard_count if TRAIN in manifest.splits else 0
    return Ancestor(version=manifest.version, fingerprint=manifest.fingerprint, shards=shards, removed=list(removed))


def _unrecorded_ancestors(root: str, parent: Manifest) -> list[Ancestor]:
    """Releases 0.1 and 0.2 recorded no lineage. Find the versions to which they have only added shards since."""
    parent_shards = _train_shards(root, parent)
    found: list[Ancestor] = []
    for version in range(parent.version - 1, 0, -1):
        try:
            manifest = read_manifest(root, version)
            shards = _train_shards(root, manifest)
        except DatasetError:  # The version is damaged, or gc has removed it.
            break
        if shards != parent_shards[: len(shards)]:
            break
        found.insert(0, _as_ancestor(manifest))
    return found


def _train_shards(root: str, manifest: Manifest) -> list[bytes]:
    if TRAIN not in manifest.splits:
        return []
    return [fingerprint_line(TRAIN, shard) for shard in shards_of(root, manifest.splits[TRAIN])]
