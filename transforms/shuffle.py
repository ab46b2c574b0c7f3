"""Shuffle: sort train documents by a seeded key, through storage, in levels of bounded fan-out.

A worker loads a pile of documents, sorts it, and writes it as one cell for each key range. The cells of a range
make a pile of the next level. With at most FAN_OUT cells a pile, storage requests grow in line with the data.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter

import apache_beam as beam
import numpy as np

from tokenmill.schemas.keys import bucket_of, mix
from tokenmill.schemas.part import Run
from tokenmill.storage import files
from tokenmill.storage.gathering import Gather
from tokenmill.storage.segments import append_segment
from tokenmill.storage.workspace import Workspace
from tokenmill.transforms.grouping import GroupByKey, PCollection, RunningTotal, running_total

PILE_TOKENS = 1 << 25
FAN_OUT = 256
# A document's row in the table takes as much memory as this many tokens.
ROW_TOKENS = 48

Pile = tuple[tuple[int, int], Iterable[Run]]
"""A stretch of the input and a key range, with the Runs in both."""


def levels_for(tokens: int, pile_tokens: int = PILE_TOKENS) -> int:
    """A wrong estimate changes the fan-out only, never the order or the size of a pile."""
    return max(1, math.ceil(math.log(max(tokens / pile_tokens, 1), FAN_OUT)))


class Shuffle(beam.PTransform):
    """Runs with keys, in input order → Runs in key order."""

    def __init__(
        self, workspace: Workspace, levels: int = 1, *, eos: bool = False, pile_tokens: int = PILE_TOKENS
    ) -> None:
        super().__init__()
        self._workspace, self._levels, self._eos, self._pile_tokens = workspace, levels, eos, pile_tokens

    def expand(self, runs: PCollection) -> PCollection:
        documents, weight = running_total(runs, "documents", _documents), running_total(runs, "weight", _weight)
        piles = runs | beam.Map(_first_pile, documents, weight, self._pile_tokens) | "Pile 0" >> GroupByKey()
        for level in range(1, self._levels + 1):
            scatter = beam.FlatMap(_scatter, level, self._levels, weight, self._pile_tokens, self._workspace, self._eos)
            piles = piles | f"Scatter {level}" >> scatter | f"Pile {level}" >> GroupByKey()
        return piles | beam.Map(_sorted)


def _documents(run: Run) -> tuple[int, int]:
    return run.position, len(run)


def _weight(run: Run) -> tuple[int, int]:
    return run.position, run.size + ROW_TOKENS * len(run)


def _first_pile(run: Run, documents: RunningTotal, weight: RunningTotal, pile_tokens: int) -> tuple[object, Run]:
    assert run.key is not None
    # The index among train documents parts copies of a text, and does not depend on how files cut the input.
    keys = mix(run.key, documents.before(run.position) + np.arange(len(run)))
    return (weight.before(run.position) // pile_tokens, 0), replace(run, key=keys)


def _sorted(pile: Pile) -> Run:
    (_, key_range), runs = pile
    run = Run.joined(key_range, sorted(runs, key=attrgetter("position")))
    assert run.key is not None
    return run[np.argsort(run.key, kind="stable")]


def _scatter(
    pile: Pile, level: int, levels: int, weight: RunningTotal, pile_tokens: int, workspace: Workspace, eos: bool
) -> Iterator[tuple[object, Run]]:
    (stretch, key_range), run = pile[0], _sorted(pile)
    assert run.key is not None
    piles, fan_out = -(-weight.total // pile_tokens), 1
    while fan_out**levels < piles:
        fan_out += 1
    loaded = Gather(run, eos).documents()
    start, cells = 0, []
    url = workspace.own(f"piles/{level}-{stretch}-{key_range}")
    with files.publishing(url, workspace.scratch, durable=False) as draft:
        for narrower, cell in run.cut(bucket_of(run.key, fan_out**level)):
            segment = append_segment(draft, url, loaded[start : start + len(cell)])
            cells.append((narrower, Run.of(stretch, segment, np.arange(len(cell)), cell.tokens, cell.key)))
            start += len(cell)
    workspace.beat()
    for narrower, cell in cells:
        yield (stretch // fan_out, narrower), cell
