"""Fill budgets: of a source's train documents in the order of a seeded key, keep as many as fit its token budget.

A histogram of tokens over key ranges finds the range in which the budget runs out, so that only that range's
keys, one in 16,384, meet in one worker.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam
import numpy as np

from tokenmill.schemas.keys import Array, Purpose, bucket_of, seeded_keys, summed
from tokenmill.schemas.part import Part
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.tables import column
from tokenmill.storage.work.parts import rows_of
from tokenmill.transforms.composite import PCollection, transform

_RANGES = 1 << 14
Cutoff = tuple[int, int, int]
"""The key and part position of the first document that does not fit, and the tokens left for that key in that part."""


@transform
def FillBudgets(
    parts: PCollection[Part], budgets: dict[str, int], seed: int, spent: PCollection[tuple[str, int]] | None
) -> PCollection[Part]:
    """Mark what is over its source's budget. `spent` has the tokens that a parent version keeps of each source."""
    last_ranges = (
        parts
        | beam.FlatMap(_histogram, budgets, seed)
        | beam.CombinePerKey(sum)
        | beam.FlatMap(_last_range, budgets, {} if spent is None else beam.pvalue.AsDict(spent))
    )
    contenders = parts | beam.FlatMap(_contenders, seed, beam.pvalue.AsDict(last_ranges))
    cutoffs = contenders | beam.GroupByKey() | beam.Map(_cutoff)
    return parts | beam.Map(_mark, seed, beam.pvalue.AsDict(cutoffs))


def _sample(part: Part, seed: int) -> tuple[Array, Array, Array]:
    """The rows, keys and token counts of a part's train documents."""
    table, status = rows_of(part)
    rows = np.flatnonzero(status == Status.TRAIN)
    return rows, seeded_keys(column(table, "hash")[rows], Purpose.SAMPLE, seed), column(table, "tokens")[rows]


def _histogram(part: Part, budgets: dict[str, int], seed: int) -> Iterator[tuple[str, Any]]:
    if part.origin.source in budgets:
        _, keys, tokens = _sample(part, seed)
        yield part.origin.source, np.bincount(bucket_of(keys, _RANGES), tokens, _RANGES).astype(np.int64)


def _last_range(
    total: tuple[str, Any], budgets: dict[str, int], spent: dict[str, int]
) -> Iterator[tuple[str, tuple[int, int]]]:
    """The range in which a source's budget runs out, if it does, and the tokens left at its start."""
    source, histogram = total[0], np.asarray(total[1])
    budget = max(budgets[source] - spent.get(source, 0), 0)
    last = int(np.searchsorted(np.cumsum(histogram), budget, side="right"))
    if last < _RANGES:
        yield source, (last, budget - int(histogram[:last].sum()))


def _contenders(
    part: Part, seed: int, last_ranges: dict[str, tuple[int, int]]
) -> Iterator[tuple[tuple[str, int], Any]]:
    if part.origin.source in last_ranges:
        last, left = last_ranges[part.origin.source]
        _, keys, tokens = _sample(part, seed)
        # A text's copies travel as one sum, since there may be millions of them.
        sums = summed([np.column_stack([keys, tokens.astype(np.uint64)])[bucket_of(keys, _RANGES) == last]])
        for key, total in sums.tolist():
            yield (part.origin.source, left), (key, part.origin.position, total)


def _cutoff(group: tuple[tuple[str, int], Iterable[tuple[int, int, int]]]) -> tuple[str, Cutoff]:
    (source, left), contenders = group[0], sorted(group[1])
    before = np.cumsum([0, *(tokens for *_, tokens in contenders)])
    fitting = int(np.searchsorted(before[1:], left, side="right"))
    return source, (*contenders[fitting][:2], left - int(before[fitting]))


def _mark(part: Part, seed: int, cutoffs: dict[str, Cutoff]) -> Part:
    if part.origin.source not in cutoffs:
        return part
    key, position, left = cutoffs[part.origin.source]
    rows, keys, tokens = _sample(part, seed)
    same = keys == np.uint64(key)
    later = np.cumsum(tokens * same) > left if part.origin.position == position else part.origin.position > position
    _, status = rows_of(part)
    status[rows[(keys > np.uint64(key)) | (same & later)]] = Status.OVER_BUDGET
    return replace(part, status=status)
