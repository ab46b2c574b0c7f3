"""Measure how much of the held-out texts a build has left in train."""

from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import apache_beam as beam
import numpy as np

from tokenmill.schemas.overlap import SplitOverlap
from tokenmill.schemas.part import Extent, Part
from tokenmill.schemas.reasons import Status
from tokenmill.storage.work.parts import rows_of, words_of_part
from tokenmill.storage.work.segments import load_table
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import Merge
from tokenmill.transforms.select.near_copies import Protected
from tokenmill.transforms.select.text_tables import as_places
from tokenmill.transforms.side_inputs import as_singleton

if TYPE_CHECKING:
    from tokenmill.overlap.measure import Meter


@transform
def MeasureOverlap(parts: PCollection[Part], protected: PCollection[Protected]) -> PCollection[dict[str, SplitOverlap]]:
    side = as_singleton(protected)
    return parts | beam.FlatMap(_measure, side) | Merge(merged_findings) | beam.Map(_figures, side)


@lru_cache(1)
def meter_of(extent: Extent) -> "Meter":
    from tokenmill.overlap.measure import Meter

    return Meter(load_table(extent))


def merged_findings(many: list[Any]) -> Any:
    return many[0].merged(many)


def _measure(part: Part, protected: Protected) -> Iterator[Any]:
    from tokenmill.overlap.words import Words

    if not protected.held_out:
        return
    table, status = rows_of(part)
    trains = np.flatnonzero(status == Status.TRAIN)
    no_matches = np.empty((0, 2), np.int64)
    yield meter_of(protected.held_out).measure(Words(*words_of_part(part)), trains, as_places(table), no_matches)


def _figures(findings: Any, protected: Protected) -> dict[str, SplitOverlap]:
    assert protected.held_out
    return meter_of(protected.held_out).figures(findings)
