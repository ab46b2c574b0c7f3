"""Running a prepared build or refresh, and telling what came of it."""

from dataclasses import dataclass, field
from typing import Literal

from tokenmill.pipelines.job import Job
from tokenmill.pipelines.launcher import Launcher, Watcher, watching
from tokenmill.pipelines.removals import Removal
from tokenmill.schemas.errors import JobLeftRunning, TokenmillError
from tokenmill.schemas.manifest import Manifest
from tokenmill.storage.dataset import history
from tokenmill.storage.dataset.versions import read_manifest, versions


@dataclass(frozen=True, kw_only=True)
class Outcome:
    status: Literal["committed", "unchanged", "submitted", "planned"]
    """`submitted` is a job that was not waited for, and `planned` a dry run."""
    root: str
    manifest: Manifest | None = None
    """The current version, if there is one."""
    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    input_bytes: int = 0
    """The size of the files that were, or would be, read."""
    rewritten_shards: int = 0
    """In a dry run, the most that could be."""
    rewritten_bytes: int = 0
    removals: list[Removal] = field(default_factory=list)
    """In a dry run, the stored documents that a real run would remove."""
    unmatched: list[str] = field(default_factory=list)
    """The ids and hashes to exclude that no row has."""
    notes: list[str] = field(default_factory=list)
    job_id: str | None = None
    is_exporting: bool = False
    """Whether nothing had changed, but a job was submitted for exports that are behind."""


def submit(job: Job, launcher: Launcher, watcher: Watcher | None) -> tuple[Manifest | None, str | None]:
    """The committed manifest, or else the id of a job that is still running."""
    workspace = job.workspace

    def construct(pipeline: object) -> None:
        from tokenmill.pipelines.graph import build_graph
        from tokenmill.pipelines.refresh_graph import refresh_graph

        committed = (build_graph if workspace.version == 1 else refresh_graph)(pipeline, job)
        # A Dataflow job may outlive its launcher. Any other's launcher updates the exports when the job has ended.
        if launcher.runner.name == "dataflow" and job.recipe.exports:
            from tokenmill.pipelines.exporting.graph import UpdateExports

            committed | UpdateExports(workspace.root, workspace.version, job.recipe.exports, workspace.run)

    try:
        with watching(workspace, job.input_bytes, watcher):
            job_id = launcher.run(construct)
    except TokenmillError as error:
        # The run that commits a version clears the work towards it, which makes any other run fail.
        if isinstance(error, JobLeftRunning) or workspace.version > max(versions(workspace.root), default=0):
            raise
        if not history.committed(workspace):
            workspace.clear()
            raise history.conflict(workspace) from None
        raise type(error)(f"version {workspace.version} is committed, but the job then failed: {error}") from error
    if not launcher.runner.wait:
        return None, job_id
    history.tidy(workspace.root, workspace.version)
    return read_manifest(workspace.root, workspace.version), None
