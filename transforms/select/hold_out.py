"""Hold out: keep the held-out documents apart, and every copy of them out of train.

A dataset's first version chooses them by its quotas, or takes them over from the dataset that `validation_from` names.
Later versions keep them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import apache_beam as beam
import numpy as np
import pyarrow as pa

from tokenmill.schemas.part import Part
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.tables import HELD_OUT_IDS, column
from tokenmill.selection.held_out import HeldOut
from tokenmill.selection.job import Job
from tokenmill.selection.rows import dropping, open_to
from tokenmill.storage.work.parts import rows_of
from tokenmill.transforms.composite import PCollection
from tokenmill.transforms.select.frozen_splits import KeepHeldOut
from tokenmill.transforms.select.new_splits import ChooseHeldOut
from tokenmill.transforms.select.step import Selection
from tokenmill.transforms.side_inputs import as_iter, as_singleton


def is_needed(job: Job) -> bool:
    return True


def select(parts: PCollection[Part], selection: Selection) -> PCollection[Part]:
    job = selection.job
    if job.plan.holder:
        held_out = parts | KeepHeldOut(job, selection.side("exclusions") if job.has_exclusions else None)
    else:
        held_out, parts = parts | ChooseHeldOut(job)
    if job.recipe.sources_with_ids:
        found = parts | beam.FlatMap(_ids_of_copies, as_singleton(held_out))
        held_out = held_out | beam.Map(_with_ids, as_iter(found))
    selection.results["held_out"] = held_out
    return parts | beam.Map(_mark, selection.side("held_out"))


def _ids_of_copies(part: Part, held_out: HeldOut) -> Iterator[pa.Table]:
    """Yield the ids under which a part has a held-out text. An edit under one of those stays out of train too."""
    table, status = rows_of(part)
    copies = table.select(HELD_OUT_IDS.names).filter(held_out.has_text_of(table) & (status != Status.GONE)).drop_null()
    if len(copies):
        yield copies


def _with_ids(held_out: HeldOut, found: Iterable[pa.Table]) -> HeldOut:
    return replace(held_out, ids=held_out.ids.adding(*found))


def _mark(part: Part, held_out: HeldOut) -> Part:
    """Mark the held-out documents, and drop their copies, their edits and the rest of their groups."""
    table, status = rows_of(part)
    copies = held_out.has_text_of(table) | held_out.ids.matches(table)
    copies |= np.isin(column(table, "group"), held_out.groups)
    # No row of a file that is named for a held-out split ever trains.
    if part.origin and part.origin.split:
        copies[:] = True
    part = dropping(part, copies & open_to(status, "held_out_copy"), "held_out_copy")
    _, rows = held_out.in_part(part)
    if not len(rows):
        return part
    _, status = rows_of(part)
    status[rows] = Status.HELD_OUT
    return replace(part, status=status)
