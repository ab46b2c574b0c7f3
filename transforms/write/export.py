"""Export: each task's shards are written in another tool's format by one worker, without tokenizing again."""

from typing import Any

import apache_beam as beam
import msgspec

from tokenmill.exports.file_sets import Task
from tokenmill.exports.layout import Layout
from tokenmill.exports.turn import Turn
from tokenmill.schemas.verdict import Verdict
from tokenmill.storage import files
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform


@transform
def ExportShards(pipeline: Any, layout: Layout, workspace: Workspace) -> PCollection[Verdict]:
    """Carry out the tasks that the launcher has put into the workspace."""
    tasks = pipeline | beam.Impulse() | beam.FlatMap(_tasks, workspace) | beam.Reshuffle()
    return tasks | beam.Map(run_task, layout, workspace)


def _tasks(_: object, workspace: Workspace) -> list[Task]:
    return msgspec.msgpack.decode(files.read(workspace.own("tasks")), type=list[Task])


def run_task(task: Task, layout: Layout, workspace: Workspace) -> Verdict:
    """Write and audit what a task says, unless another export has taken the turn."""
    verdict = Verdict(shards=1)
    Turn(workspace).check()
    if task.write:
        layout.write(task, workspace.scratch)
    for each in task.audit:
        verdict.add(Verdict(audit={each.split: layout.audit(each, *task.shards)}))
    workspace.beat(input_bytes=task.size)
    return verdict
