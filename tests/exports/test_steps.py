"""The steps of an export inside a job, which its runner may repeat."""

import disk
import pytest

from tokenmill.pipelines.exporting import graph
from tokenmill.pipelines.exporting.run import Target
from tokenmill.schemas import Export, StorageError


def test_each_step_may_run_twice_and_the_last_may_fail_once(gpt2, tmp_path):
    settings = Export(format="llmc", out=str(tmp_path))
    target = Target(root=gpt2.root, version=1, settings=settings, run="run", is_unattended=True)
    graph._begin(1, target)
    tasks = graph._planned_tasks(None, target)
    verdicts = [graph._write(task, target) for task in tasks]
    # Late repeats find the files written, and must not change the plan.
    graph._begin(1, target)
    graph._write(tasks[0], target)
    assert graph._planned_tasks(None, target) == tasks
    graph._report(None, target, verdicts)
    with pytest.raises(StorageError), disk.once("name", "latest.txt", lambda: 1 / 0):
        graph._finish(None, target)
    for _ in range(2):
        graph._finish(None, target)
        graph._report(None, target, verdicts)
    assert (tmp_path / "latest.txt").read_text() == "versions/000001\n"
    assert not (tmp_path / "work").exists()
