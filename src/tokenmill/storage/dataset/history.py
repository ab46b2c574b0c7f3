"""Adding a version to a dataset, and the notes in runs/ that one run leaves for the next."""

import hashlib
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import pyarrow as pa

from tokenmill.schemas.errors import ConflictError, DatasetError, MissingFileError
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import STAMPS, parquet_bytes, parse_parquet, table_of
from tokenmill.storage import files
from tokenmill.storage.dataset.versions import read_manifest, read_page, version_url, versions
from tokenmill.storage.urls import base_name, join
from tokenmill.storage.work.workspace import Workspace


@lru_cache(1)
def parent_of(workspace: Workspace) -> Manifest:
    return read_manifest(workspace.root, workspace.version - 1)


def conflict(workspace: Workspace) -> ConflictError:
    return ConflictError(
        f"another run got to version {workspace.version} of {workspace.root} first, so this one committed nothing. "
        "Run the same command again to see if anything is left to do."
    )


def _record(workspace: Workspace) -> str:
    return join(workspace.root, f"runs/{workspace.version:06d}-{workspace.run}.json")


def _sha256(root: str, version: int) -> str:
    return hashlib.sha256(files.read(version_url(root, version))).hexdigest()


def _settings_url(root: str, manifest_sha256: str) -> str:
    """Settings belong to one manifest, so a run that loses a race cannot replace those of the winner."""
    return join(root, f"runs/settings-{manifest_sha256[:16]}.json")


def _write_json(url: str, value: object) -> None:
    files.write(url, msgspec.json.format(msgspec.json.encode(value)))


def committed(workspace: Workspace) -> bool:
    """Whether the version that this run aims at exists, with the manifest that this run made."""
    with suppress(MissingFileError):
        made = msgspec.json.decode(files.read(_record(workspace)))["manifest_sha256"]
        return made == _sha256(workspace.root, workspace.version) and workspace.version in versions(workspace.root)
    return False


def create_version(workspace: Workspace, manifest: Manifest, record: dict[str, Any], operating: dict[str, Any]) -> None:
    """Commit a manifest whose files are all written, with the run's record and the settings that it leaves out."""
    root, data = workspace.root, manifest.encode()
    sha256 = hashlib.sha256(data).hexdigest()
    _write_json(_settings_url(root, sha256), operating)
    _write_json(_record(workspace), record | {"manifest_sha256": sha256})
    # Each file was synced before it got its name, which leaves the names.
    files.sync_tree(root, ["runs", "ledger", "tokenizer", *manifest.splits])
    files.create(version_url(root, manifest.version), data, workspace.scratch)
    if not committed(workspace):
        files.remove([_record(workspace)])
        raise conflict(workspace)
    _show_newest(root)


def tidy(root: str, version: int) -> None:
    """Finish what follows a commit, which a crash may have cut short."""
    _show_newest(root)
    Workspace(root, version, "").clear()


def _show_newest(root: str) -> None:
    """Make the versions' names durable, and manifest.json a copy of the newest."""
    files.sync_tree(root, ["versions"])
    copy, copied = join(root, "manifest.json"), None
    # Another version may come while the copy is being written.
    while copied != (newest := versions(root)[-1]):
        with suppress(MissingFileError):
            current = files.read(version_url(root, newest))
            if not files.stat(copy) or files.read(copy) != current:
                files.write(copy, current, join(root, "runs"))
        copied = newest


def remember_stamps(root: str, inputs: pa.Table) -> None:
    """Note the stamps under which the input files had their digests."""
    files.write(join(root, "runs/stamps.parquet"), parquet_bytes(table_of(STAMPS, {}, inputs)))


def remember_settings(root: str, version: int, operating: dict[str, Any]) -> None:
    """Give a version that exists other limits and exports."""
    if operating != recall_settings(root):
        _write_json(_settings_url(root, _sha256(root, version)), operating)
        files.sync_tree(root, ["runs"])


def recall_stamps(root: str) -> pa.Table:
    """Without them, a refresh has to read files to see that they are unchanged; nothing worse."""
    with suppress(MissingFileError, pa.ArrowException, OSError):
        return parse_parquet(files.read(join(root, "runs/stamps.parquet")))
    return STAMPS.empty_table()


def recall_libraries(root: str, version: int) -> dict[str, str]:
    """The libraries' versions in the run that made a version of the dataset. Empty if its record is gone."""
    for entry in reversed(files.walk(join(root, "runs"), depth=1)):
        if base_name(entry.url).startswith(f"{version:06d}-"):
            with suppress(MissingFileError, msgspec.DecodeError, KeyError):
                return dict(msgspec.json.decode(files.read(entry.url), type=dict[str, Any])["libraries"])
    return {}


def recall_settings(root: str) -> dict[str, Any]:
    """The current version's limits and exports. Datasets of release 0.1 have one file of them for all versions."""
    for url in (_settings_url(root, _sha256(root, versions(root)[-1])), join(root, "runs/settings.json")):
        try:
            return msgspec.json.decode(files.read(url), type=dict[str, Any])
        except MissingFileError:
            continue
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DatasetError(
                f"{url} is damaged: {error}. Delete it, and give the limits and exports again with `refresh --recipe`."
            ) from None
    return {}


def next_shard_number(root: str, parent: Manifest | None) -> int:
    train = parent.splits.get(TRAIN) if parent else None
    if not train:
        return 0
    return (read_page(root, train.shard_pages[-1]) if train.shard_pages else train.shards)[-1].number + 1
