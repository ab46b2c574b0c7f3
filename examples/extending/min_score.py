"""Keep the documents that a classifier has scored highly enough."""

from collections.abc import Mapping
from typing import Annotated, Any

from tokenmill.schemas.reasons import DropReason
from tokenmill.schemas.recipe import Source, about
from tokenmill.stages.stage import Filter


class MinScore(Filter, frozen=True, kw_only=True):
    min_score: Annotated[float, about("Drop the rows whose score is below this.")]
    score_field: Annotated[str, about("The field that holds the score.", "F")] = "score"

    reasons = (DropReason("low_score", "has a score below the minimum", deliberate=True),)

    def columns(self, source: Source) -> tuple[str, ...]:
        return (self.score_field,)

    def keeps(self, text: str, fields: Mapping[str, Any]) -> bool:
        score = fields[self.score_field]
        return score is not None and float(score) >= self.min_score
