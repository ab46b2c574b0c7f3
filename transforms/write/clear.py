"""Clear: remove a job's parts and plan once its version is committed."""

from collections.abc import Iterator

import apache_beam as beam

from tokenmill.storage import files
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.side_inputs import as_iter

# A bucket takes 100 deletes in a request.
FILES_AT_ONCE = 1000


@transform
def ClearWork(committed: PCollection[int], workspace: Workspace, runner: str) -> PCollection[int]:
    """Delete the job's work files, and then pass the version's number on.

    In a bucket or on a cluster, the deleting is shared among all workers.
    """
    if runner in ("local", "direct") and files.backend(workspace.root).is_disk:
        return committed | beam.Map(_clear, workspace)
    folders = committed | beam.FlatMap(lambda _: workspace.bulky_folders) | "Share folders" >> beam.Reshuffle()
    removed = folders | beam.FlatMap(_listed) | "Share files" >> beam.Reshuffle() | beam.FlatMap(files.remove)
    return committed | beam.Map(_clear, workspace, as_iter(removed))


def _listed(folder: str) -> Iterator[list[str]]:
    urls = [entry.url for entry in files.walk(folder)]
    return (urls[start : start + FILES_AT_ONCE] for start in range(0, len(urls), FILES_AT_ONCE))


def _clear(version: int, workspace: Workspace, removed: object = None) -> int:
    """Clear the workspace. `removed` is a side input that makes this step wait until the parts are deleted."""
    if removed is None:
        workspace.clear_parts()
    workspace.clear()
    return version
