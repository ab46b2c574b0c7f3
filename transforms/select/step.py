"""The contract of a step of selection.

A step is a module in this folder, with a line in `schemas/steps.py` that gives its place and its reasons. It has two
functions:

    def is_needed(job: Job) -> bool
    def select(parts: PCollection[Part], selection: Selection) -> PCollection[Part]

`select` gets every row of every source, as references to parts, and gives the same parts back with some rows dropped.
It cannot tell a build from a refresh, a dry run or a subset. The ledger, the counts, the report and the rewriting of
shards all follow from what it drops. `selection/rows.py` has what it may ask about a row.

A step that needs more of a row than every part has, or that has more to say about it, declares a column for that in
`schemas/steps.py`. `schemas/step_columns.py` describes the kinds.

A step's graph must not grow with the number of sources, and its result must not depend on how rows are cut into parts.
"""

import importlib
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import apache_beam as beam
import pyarrow as pa

from tokenmill.schemas.keys import Array
from tokenmill.schemas.part import Part
from tokenmill.schemas.steps import STEPS
from tokenmill.selection.job import Job
from tokenmill.selection.rows import dropping
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.side_inputs import as_singleton


@dataclass
class Selection:
    """What the steps share while the graph is being made."""

    job: Job
    results: dict[str, PCollection[Any]] = field(default_factory=dict)
    """What steps have found out for later steps, for the review and for the commit, by name."""
    _sides: dict[PCollection[Any], Any] = field(default_factory=dict)

    def side(self, name: str) -> Any:
        """Return a result that has one element, as a side input."""
        result = self.results[name]
        if result not in self._sides:
            self._sides[result] = as_singleton(result)
        return self._sides[result]


@transform
def Select(parts: PCollection[Part], selection: Selection) -> PCollection[Part]:
    """Run each step that the job needs."""
    for name in STEPS:
        step: Any = importlib.import_module(f"{__package__}.{name}")
        if step.is_needed(selection.job):
            select: Any = transform(step.select)
            parts = parts | name >> select(selection)
    return parts


class Drop(NamedTuple):
    """Rows of one part that another worker has decided to drop. The fields are the arguments of `dropping`."""

    rows: Array
    reason: str
    details: dict[str, pa.Array] | None = None


@transform
def Deliver(inputs: tuple[PCollection[Any], ...]) -> PCollection[tuple[Any, ...]]:
    """Take the parts and other collections. Give each part with a list of what each of those has under its position."""
    parts, *mail = inputs
    keyed = parts | beam.WithKeys(attrgetter("position"))
    return (keyed, *mail) | beam.CoGroupByKey() | beam.MapTuple(_delivered)


def _delivered(_: int, joined: Any) -> tuple[Any, ...]:
    (part,), *mail = joined
    return part, *map(list, mail)


@transform
def ApplyDrops(parts: PCollection[Part], drops: PCollection[tuple[int, Drop]]) -> PCollection[Part]:
    """Bring drops, which are keyed by their part's position, back to the parts."""
    return (parts | beam.WithKeys(attrgetter("position")), drops) | beam.CoGroupByKey() | beam.MapTuple(_apply_drops)


def _apply_drops(_: int, joined: Any) -> Part:
    (part,), drops = joined
    drop: Drop
    for drop in drops:
        part = dropping(part, drop.rows, drop.reason, **drop.details or {})
    result: Part = part
    return result
