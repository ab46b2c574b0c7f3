"""The graph of an export, in which workers write the planned files without tokenizing again.

`WriteExport` is the whole graph when the launcher waits for the job, and so can begin and finish the export itself.
`UpdateExports` puts those two steps around it, for a job that has to do without its launcher.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, reduce
from typing import Any

import apache_beam as beam

from tokenmill.exports.file_sets import Task
from tokenmill.exports.layout import Layout
from tokenmill.pipelines.exporting.run import ExportRun, Target, read_plan, run_task, store_verdict
from tokenmill.schemas.errors import ConflictError, TokenmillError
from tokenmill.schemas.export import Export
from tokenmill.schemas.verdict import Verdict
from tokenmill.storage.dataset.versions import read_manifest
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.side_inputs import as_iter


@transform
def WriteExport(begun: PCollection[Any], target: Target) -> PCollection[None]:
    """Carry out the tasks of the stored plan. The input's one element says that the export has begun."""
    tasks = begun | beam.FlatMap(_planned_tasks, target) | beam.Reshuffle()
    verdicts = tasks | beam.Map(_write, target)
    written: PCollection[None] = begun | beam.Map(_report, target, as_iter(verdicts))
    return written


@transform
def UpdateExports(committed: PCollection[int], root: str, version: int, exports: Sequence[Export], run: str) -> None:
    """Add the version to each export once it is committed, and leave their top-level names."""
    for index, settings in enumerate(exports):
        target = Target(root=root, version=version, settings=settings, run=run, is_unattended=True)
        name = f"{settings.format} {index}"
        begun: PCollection[None] = committed | f"Begin {name}" >> beam.Map(_begin, target)
        written = begun | f"Write {name}" >> WriteExport(target)
        written | f"Finish {name}" >> beam.Map(_finish, target)


@contextmanager
def _naming(target: Target) -> Iterator[None]:
    """Say in an error which export failed, unless a launcher is waiting to do that."""
    try:
        yield
    except TokenmillError as error:
        if not target.is_unattended:
            raise
        raise type(error)(f"the {target.settings.format} export in {target.settings.out}: {error}") from None


def _begin(_: int, target: Target) -> None:
    with _naming(target):
        ExportRun(target).begin()


def _planned_tasks(_: object, target: Target) -> list[Task]:
    with _naming(target):
        return read_plan(target.workspace).tasks


@lru_cache(8)
def _layout(target: Target) -> Layout:
    return target.layout(read_manifest(target.root, target.version))


def _write(task: Task, target: Target) -> Verdict:
    with _naming(target):
        return run_task(task, _layout(target), target.workspace)


def _report(_: object, target: Target, verdicts: Iterable[Verdict]) -> None:
    with _naming(target):
        store_verdict(target.workspace, reduce(Verdict.add, verdicts, Verdict()))


def _finish(_: None, target: Target) -> None:
    with _naming(target):
        run = ExportRun(target)
        try:
            for warning in run.finish().warnings:
                logging.getLogger("tokenmill").warning("the export in %s: %s", target.settings.out, warning)
        except ConflictError:
            # A repeat of this step finds that its turn has ended.
            if not run.is_published():
                raise
