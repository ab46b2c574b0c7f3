"""Apply a subset's `--where`. It comes before deduplication, so that no copy is dropped for one that fails it."""

import apache_beam as beam
import numpy as np

from tokenmill.schemas.part import Part
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.splits import TRAIN
from tokenmill.selection.conditions import failing_documents
from tokenmill.selection.job import Job
from tokenmill.selection.rows import dropping
from tokenmill.storage.work import plans
from tokenmill.storage.work.parts import rows_of
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection
from tokenmill.transforms.select.step import Selection


def is_needed(job: Job) -> bool:
    return bool(job.plan.subset and job.plan.subset.where)


def select(parts: PCollection[Part], selection: Selection) -> PCollection[Part]:
    return parts | beam.Map(_drop_failing, selection.job.workspace)


def _drop_failing(part: Part, workspace: Workspace) -> Part:
    subset = plans.read_plan(workspace).subset
    assert subset and subset.where
    if not part.shard or part.shard.split != TRAIN:
        return part
    _, status = rows_of(part)
    fails = np.zeros(len(status), bool)
    fails[failing_documents(*plans.read_holder(workspace), part.shard.shard, subset.where)] = True
    return dropping(part, fails & (status == Status.TRAIN), "not_in_subset")
