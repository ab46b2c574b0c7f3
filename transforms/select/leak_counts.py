"""Count what a run has found of each benchmark, for its summary."""

from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import apache_beam as beam
import numpy as np

from tokenmill.schemas.keys import Array
from tokenmill.schemas.overlap import BenchmarkLeaks
from tokenmill.schemas.part import Extent, Part
from tokenmill.schemas.reasons import Status
from tokenmill.storage.work.parts import rows_of
from tokenmill.storage.work.segments import load_table
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import Merge
from tokenmill.transforms.side_inputs import as_iter

if TYPE_CHECKING:
    from tokenmill.overlap.groups import Groups


class _Found(NamedTuple):
    texts: Array
    """The benchmarks' texts that some row holds."""
    documents: Array
    """For each benchmark, the rows that hold any of its texts."""
    searched_all: bool


@transform
def CountLeaks(parts: PCollection[Part], texts: Extent) -> PCollection[dict[str, BenchmarkLeaks]]:
    """Count in the rows that would train. `texts` is the table of the benchmarks' TEXTS."""
    found = as_iter(parts | beam.Map(_found_in, texts) | Merge(_merged))
    return parts.pipeline | beam.Impulse() | beam.FlatMap(_figures, found, texts)


@lru_cache(1)
def _groups_of(texts: Extent) -> "Groups":
    from tokenmill.overlap.groups import Groups

    return Groups(load_table(texts))


def _found_in(part: Part, texts: Extent) -> _Found:
    _, status = rows_of(part)
    pairs = np.empty((0, 2), np.int64) if part.leaks is None else part.leaks
    pairs = pairs[status[pairs[:, 0]] == Status.TRAIN]
    was_searched = part.leaks is not None or bool(np.isin(status, (Status.GONE, Status.HELD_OUT)).all())
    return _Found(np.unique(pairs[:, 1]), _groups_of(texts).documents(pairs), was_searched)


def _merged(many: list[_Found]) -> _Found:
    return _Found(
        texts=np.unique(np.concatenate([each.texts for each in many])),
        documents=np.sum([each.documents for each in many], axis=0),
        searched_all=all(each.searched_all for each in many),
    )


def _figures(_: object, merged: Iterable[_Found], texts: Extent) -> Iterable[dict[str, BenchmarkLeaks]]:
    groups = _groups_of(texts)
    for found in merged:
        yield {
            name: BenchmarkLeaks(
                items=groups.count(number),
                found=groups.count(number, found.texts),
                documents=int(found.documents[number]),
                too_short=groups.too_short(number),
                searched_all=found.searched_all,
                fields=groups.fields(number),
            )
            for number, name in enumerate(groups.names)
        }
