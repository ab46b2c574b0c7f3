"""Find the rows that hold a benchmark's item.

This step runs before any text is held out, so that no quota chooses such a row. It drops nothing, since the user may
have named the row for a held-out split. `near_copies` drops those that would train.
"""

from dataclasses import replace

import apache_beam as beam
import numpy as np

from tokenmill.schemas.part import Extent, Part
from tokenmill.schemas.reasons import Status
from tokenmill.selection.job import Job
from tokenmill.storage.work.parts import rows_of
from tokenmill.transforms.composite import PCollection
from tokenmill.transforms.select.step import Selection
from tokenmill.transforms.select.text_tables import search_part


def is_needed(job: Job) -> bool:
    return job.benchmark_texts is not None


def select(parts: PCollection[Part], selection: Selection) -> PCollection[Part]:
    """Search the parts that have words. The others were searched for the same texts by an earlier run."""
    return parts | beam.Map(_find_leaks, selection.job.benchmark_texts)


def _find_leaks(part: Part, texts: Extent) -> Part:
    if not part.words:
        return part
    _, status = rows_of(part)
    return replace(part, leaks=search_part(part, np.flatnonzero(status == Status.TRAIN), texts))
