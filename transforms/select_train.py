"""Select train: drop duplicates and unusable documents, and fill the budgets."""

from operator import attrgetter

import apache_beam as beam

from tokenmill.schemas.part import Part
from tokenmill.schemas.recipe import Recipe, Source
from tokenmill.transforms.budgets import FillBudgets
from tokenmill.transforms.deduplicate import Deduplicate, kept_copies
from tokenmill.transforms.grouping import Deal, PCollection
from tokenmill.transforms.settle import DropUnusable


class SelectTrain(beam.PTransform):
    """Parts → Parts in which what does not train is marked.

    A text is a duplicate only of a copy that fits its source's budget. So with `dedup`, the sources after one with a
    budget wait for a later round. `existing` and `spent` hold the copies and the tokens that a parent version has.
    """

    def __init__(
        self, recipe: Recipe, buckets: int, existing: tuple[PCollection, ...] = (), spent: PCollection | None = None
    ) -> None:
        super().__init__()
        self._recipe, self._buckets, self._existing, self._spent = recipe, buckets, existing, spent

    def expand(self, parts: PCollection) -> PCollection:
        recipe, rounds, existing = self._recipe, _rounds(self._recipe), self._existing
        done: list[PCollection] = []
        for number, sources in enumerate(rounds, 1):
            own = parts | f"Round {number}" >> beam.Filter(_is_from, [source.name for source in sources])
            if done:
                existing += (done[-1] | f"Kept before {number}" >> beam.FlatMap(kept_copies, self._buckets),)
            if recipe.dedup:
                own = own | f"Deduplicate {number}" >> Deduplicate(self._buckets, existing)
            own = own | f"Drop unusable {number}" >> DropUnusable(recipe.lossy, eos=recipe.eos)
            if budgets := {source.name: source.token_budget for source in sources if source.token_budget is not None}:
                own = own | f"Fill budgets {number}" >> FillBudgets(budgets, recipe.sample_seed, self._spent)
            done.append(own)
        return done[0] if len(done) == 1 else tuple(done) | Deal(attrgetter("origin.position"))


def _rounds(recipe: Recipe) -> list[list[Source]]:
    rounds: list[list[Source]] = [[]]
    for source in recipe.sources:
        if recipe.dedup and rounds[-1] and rounds[-1][-1].token_budget is not None:
            rounds.append([])
        rounds[-1].append(source)
    return rounds


def _is_from(part: Part, sources: list[str]) -> bool:
    return part.origin.source in sources
