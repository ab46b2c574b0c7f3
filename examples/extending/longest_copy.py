"""A step of selection: of the train documents with one id, keep only the longest, as for pages crawled many times."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
import numpy as np

from tokenmill.schemas.part import Part
from tokenmill.schemas.reasons import Status
from tokenmill.selection.job import Job
from tokenmill.storage.work.parts import rows_of
from tokenmill.transforms.composite import PCollection
from tokenmill.transforms.select.step import ApplyDrops, Drop, Selection


def is_needed(job: Job) -> bool:
    """A real step would look at a setting of its own here."""
    return bool(job.recipe.sources_with_ids)


def select(parts: PCollection[Part], selection: Selection) -> PCollection[Part]:
    drops = parts | beam.FlatMap(_by_id) | beam.GroupByKey() | beam.FlatMap(_all_but_the_longest)
    return parts | ApplyDrops(drops)


def _by_id(part: Part) -> Iterator[tuple[str, Any]]:
    table, status = rows_of(part)
    rows = np.flatnonzero(status == Status.TRAIN)
    columns = table.select(["source", "id", "text_bytes", "identity", "file", "row"]).take(rows)
    for index, row in zip(rows.tolist(), columns.to_pylist(), strict=True):
        if row["id"]:
            # Ties are broken by the row itself, so that the result does not depend on how rows are cut into parts.
            rank = -row["text_bytes"], row["identity"], row["file"], row["row"]
            yield f"{row['source']}\t{row['id']}", (rank, part.position, index)


def _all_but_the_longest(group: tuple[str, Iterable[Any]]) -> Iterator[tuple[int, Any]]:
    for _, position, index in sorted(group[1])[1:]:
        yield position, Drop(np.array([index]), "shorter_copy")
