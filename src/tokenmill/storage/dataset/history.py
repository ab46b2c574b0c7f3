"""Adding a version to a dataset, and the notes in runs/ that one run leaves for the next."""

import hashlib
import time
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa

from tokenmill.schemas.changes import Report, RunRecord
from tokenmill.schemas.errors import ConflictError, MissingFileError
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import STAMPS, parquet_bytes, parse_parquet, table_of
from tokenmill.storage import files
from tokenmill.storage.dataset.operating import manifest_sha256, recall_settings, settings_url
from tokenmill.storage.dataset.versions import read_page, version_url, versions
from tokenmill.storage.urls import base_name, join
from tokenmill.storage.work.workspace import Workspace


def conflict(workspace: Workspace) -> ConflictError:
    return ConflictError(
        f"another run got to version {workspace.version} of {workspace.root} first, so this one committed nothing. "
        "Run the same command again to see if anything is left to do."
    )


def _record(workspace: Workspace) -> str:
    return join(workspace.root, f"runs/{workspace.version:06d}-{workspace.run}.json")


def _write_json(url: str, value: object) -> None:
    files.write(url, msgspec.json.format(msgspec.json.encode(value)))


def committed(workspace: Workspace) -> bool:
    """Whether the version that this run aims at exists, with the manifest that this run made."""
    with suppress(MissingFileError):
        made = msgspec.json.decode(files.read(_record(workspace)))["manifest_sha256"]
        return made == manifest_sha256(workspace.root, workspace.version) and workspace.version in versions(
            workspace.root
        )
    return False


def report_of(workspace: Workspace) -> Report:
    """Return the report of a run that has committed its version."""
    report = msgspec.json.decode(files.read(_record(workspace)), type=RunRecord).report
    assert report
    return report


def create_version(workspace: Workspace, manifest: Manifest, record: RunRecord, operating: dict[str, Any]) -> None:
    """Commit a manifest whose files are all written, with the run's record and the settings that it leaves out."""
    root = workspace.root
    data = manifest.encode()
    sha256 = hashlib.sha256(data).hexdigest()
    _write_json(settings_url(root, sha256), operating)
    _write_json(_record(workspace), msgspec.structs.replace(record, committed=time.time(), manifest_sha256=sha256))
    # Each file's content was synced before the file got its name. Only the folders' entries remain to be synced.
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
    copy = join(root, "manifest.json")
    copied = None
    # Another version may come while the copy is being written.
    while copied != (newest := versions(root)[-1]):
        with suppress(MissingFileError):
            current = files.read(version_url(root, newest))
            if not files.stat(copy) or files.read(copy) != current:
                files.write(copy, current, join(root, "runs"))
        copied = newest


def remember_stamps(root: str, inputs: pa.Table) -> None:
    """Record each input file's stamp with its digest, so that a refresh can tell unchanged files without reading."""
    files.write(join(root, "runs/stamps.parquet"), parquet_bytes(table_of(STAMPS, {}, inputs)))


def remember_settings(root: str, version: int, operating: dict[str, Any]) -> None:
    """Store new operating settings, such as limits and exports, for an existing version."""
    if operating != recall_settings(root):
        _write_json(settings_url(root, manifest_sha256(root, version)), operating)
        files.sync_tree(root, ["runs"])


def recall_stamps(root: str) -> pa.Table:
    """Return the stamps that `remember_stamps` recorded, or an empty table if they cannot be read.

    Losing them is harmless: a refresh then has to read the files to see that they are unchanged.
    """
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


def next_shard_number(root: str, parent: Manifest) -> int:
    """Return a number above that of every train shard so far. Manifests of releases 0.1 and 0.2 do not state one."""
    train = parent.splits.get(TRAIN)
    if not train:
        return parent.next_shard
    last = (read_page(root, train.shard_pages[-1]) if train.shard_pages else train.shards)[-1]
    return max(parent.next_shard, last.number + 1)
