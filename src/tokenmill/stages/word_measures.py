"""Work out the measures that the selection takes from each row's words."""

from collections.abc import Callable

import pyarrow as pa

from tokenmill.schemas import ragged
from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.keys import Array
from tokenmill.schemas.steps import SIGNATURE
from tokenmill.stages.stage import Stage

WORDS = "word_hashes"
"""A measure that is never stored: the words themselves, on which `verify --sources` checks the near duplicates."""


def _signatures(words: Array, offsets: Array) -> pa.Array:
    # Numba takes a while to import, and commands that only list the stages do without it.
    from tokenmill.stages.signatures import signatures_of

    return signatures_of(words, offsets)


# For each such measure in `schemas/steps.py`, a function of some rows' words and of the offsets that separate the rows.
WORD_MEASURES: dict[str, Callable[[Array, Array], pa.Array]] = {SIGNATURE.name: _signatures, WORDS: ragged.as_binary}


class MeasureWords(Stage, frozen=True, kw_only=True):
    names: tuple[str, ...]
    keeps_words: bool
    """Whether anything else needs the words. Otherwise they are not written to the workspace."""

    def apply(self, batch: TextBatch) -> TextBatch:
        assert batch.words
        measures = {name: WORD_MEASURES[name](*batch.words) for name in self.names}
        return batch.replace(measures=batch.measures | measures, words=batch.words if self.keeps_words else None)
