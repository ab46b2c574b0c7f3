"""A recipe's exports as steps of a job, for one that has to finish without its launcher."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import apache_beam as beam

from tokenmill.exports.file_sets import Task
from tokenmill.exports.layout import Layout
from tokenmill.pipelines.exporting.run import Begun, ExportRun, layout_for
from tokenmill.schemas.errors import ConflictError, TokenmillError
from tokenmill.schemas.export import Export
from tokenmill.schemas.verdict import Verdict
from tokenmill.storage.dataset.versions import read_manifest
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.write.export import run_task


class _Target(NamedTuple):
    root: str
    version: int
    settings: Export
    run: str


def exports_graph(pipeline: Any, root: str, version: int, exports: Sequence[Export], run: str) -> None:
    """The graph of a job that only exports a version."""
    pipeline | beam.Create([version]) | UpdateExports(root, version, exports, run)


@transform
def UpdateExports(committed: PCollection[int], root: str, version: int, exports: Sequence[Export], run: str) -> None:
    """Add the version to each export once it is committed, and leave their top-level names."""
    for index, settings in enumerate(exports):
        committed | f"{settings.format} {index}" >> _UpdateExport(_Target(root, version, settings, run))


@transform
def _UpdateExport(committed: PCollection[int], target: _Target) -> None:
    planned = committed | beam.FlatMap(_begin, target).with_outputs("begun", main="tasks")
    verdicts = planned.tasks | beam.Reshuffle() | beam.Map(_write, target)
    planned.begun | beam.Map(_finish, target, beam.pvalue.AsIter(verdicts))


@contextmanager
def _naming(target: _Target) -> Iterator[None]:
    try:
        yield
    except TokenmillError as error:
        raise type(error)(f"the {target.settings.format} export in {target.settings.out}: {error}") from None


def _begin(_: int, target: _Target) -> Iterator[Any]:
    with _naming(target):
        tasks, begun = ExportRun(*target, is_retried=True).begin()
    yield from tasks
    yield beam.pvalue.TaggedOutput("begun", begun)


@lru_cache(8)
def _layout(target: _Target) -> tuple[Layout, Workspace]:
    return layout_for(target.root, read_manifest(target.root, target.version), target.settings, target.run)


def _write(task: Task, target: _Target) -> Verdict:
    with _naming(target):
        return run_task(task, *_layout(target))


def _finish(begun: Begun, target: _Target, verdicts: Iterable[Verdict]) -> None:
    with _naming(target):
        run = ExportRun(*target, is_retried=True)
        try:
            for warning in run.finish(begun, reduce(Verdict.add, verdicts, Verdict())).warnings:
                logging.getLogger("tokenmill").warning("the export in %s: %s", target.settings.out, warning)
        except ConflictError:
            # A repeat of this step finds that its turn has ended.
            if not run.is_published():
                raise
