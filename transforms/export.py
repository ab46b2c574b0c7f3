"""Export: each shard is written in another tool's format by one worker, without tokenizing again."""

from collections.abc import Iterator

import apache_beam as beam
import msgspec

from tokenmill.exports.layout import Layout, Task
from tokenmill.exports.turn import Turn
from tokenmill.schemas.verdict import Verdict
from tokenmill.storage import files
from tokenmill.storage.workspace import Workspace
from tokenmill.transforms.grouping import Deal, PCollection


class ExportShards(beam.PTransform):
    """URLs of lists of Tasks → a Verdict for each task."""

    def __init__(self, layout: Layout, workspace: Workspace) -> None:
        super().__init__()
        self._layout, self._workspace = layout, workspace

    def expand(self, plans: PCollection) -> PCollection:
        tasks = plans | "List" >> beam.FlatMap(_tasks) | Deal(_identity)
        return tasks | "Write" >> beam.Map(_run, self._layout, self._workspace)


def _tasks(url: str) -> Iterator[Task]:
    yield from msgspec.msgpack.decode(files.read(url), type=list[Task])


def _identity(task: Task) -> str:
    return task.shard.files.tokens.path


def _run(task: Task, layout: Layout, workspace: Workspace) -> Verdict:
    verdict = Verdict(shards=1)
    Turn(workspace).check()
    if task.write:
        layout.write(task.split, task.shard, workspace.scratch)
    if task.audit:
        verdict.audit = {task.split: layout.audit(task.shard)}
    workspace.beat(input_bytes=task.shard.files.tokens.bytes)
    return verdict
