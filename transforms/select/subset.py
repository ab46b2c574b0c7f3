"""Cut a subset from the train documents: by a fraction or a token budget. `condition.py` has applied its --where.

The fraction and the budget both take the documents with the lowest keys, so a smaller subset lies inside a larger one.
"""

import apache_beam as beam
import numpy as np

from tokenmill.schemas.keys import Purpose, seeded_keys
from tokenmill.schemas.part import Part
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import column
from tokenmill.selection.budgets import UNLIMITED
from tokenmill.selection.job import Job
from tokenmill.selection.rows import dropping
from tokenmill.storage.work import plans
from tokenmill.storage.work.parts import rows_of
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection
from tokenmill.transforms.select.budgets import Budgets, FillBudgets
from tokenmill.transforms.select.step import Selection

_REASON = "not_in_subset"


def is_needed(job: Job) -> bool:
    return job.plan.subset is not None


def select(parts: PCollection[Part], selection: Selection) -> PCollection[Part]:
    job, subset = selection.job, selection.job.plan.subset
    assert subset
    parts = parts | beam.Map(_choose, job.workspace)
    if subset.token_budget is None:
        return parts
    sources = len(job.recipe.sources)
    budget = Budgets(
        reason=_REASON,
        sizes=[min(subset.token_budget, UNLIMITED)],
        of_source=np.zeros(sources, np.int64),
        keeps_stored=np.zeros(sources, bool),
        shares_texts=False,
        purpose=Purpose.SUBSET,
        seed=subset.seed,
    )
    return parts | FillBudgets(budget, job)


def _choose(part: Part, workspace: Workspace) -> Part:
    subset = plans.read_plan(workspace).subset
    assert subset
    if not part.shard or part.shard.split != TRAIN:
        return part
    table, status = rows_of(part)
    leaving = np.zeros(len(table), bool)
    if subset.fraction is not None and subset.fraction < 1:
        keys = seeded_keys(column(table, "identity"), Purpose.SUBSET, subset.seed)
        leaving |= keys >= np.uint64(int(subset.fraction * 2**64))
    return dropping(part, leaving & (status == Status.TRAIN), _REASON)
