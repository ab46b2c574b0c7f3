"""Find the highest split key that a held-out quota can need, so that only the few rows below it are nominated.

Otherwise every worker would send its whole quota of candidates, and one worker would have to sort them all.
"""

import numpy as np

from tokenmill.schemas.keys import Array
from tokenmill.schemas.recipe import Split
from tokenmill.transforms.grouping import Trimming

DEFAULT_MOST = 50_000
NO_LIMIT = 2**64 - 1

Keys = tuple[list[Array], int]
"""Arrays of keys, each with a second column of sizes if the quota is in bytes, and the number of documents."""


def default_size(documents: int) -> int:
    return min(-(-documents // 100), DEFAULT_MOST)


class KeyLimit(Trimming):
    """Keys → the limit. Two texts with one key count once here, which can only raise it."""

    def __init__(self, split: Split) -> None:
        self._split = split

    def trim(self, arrays: list[Array]) -> Array:
        rows = np.concatenate(arrays)
        rows = rows[np.unique(rows[:, 0], return_index=True)[1]]
        return rows[: self._needed(rows, DEFAULT_MOST)]

    def _needed(self, rows: Array, default: int) -> int:
        if self._split.bytes:
            return int(np.searchsorted(np.cumsum(rows[:, 1]), self._split.bytes)) + 1
        # One more than the default tells that it does not take all.
        return self._split.docs or default + 1

    def extract_output(self, accumulator: Keys) -> int:
        for rows in self.compact(accumulator)[0]:
            if (needed := self._needed(rows, default_size(accumulator[1]))) <= len(rows):
                return int(rows[needed - 1, 0])
        return NO_LIMIT
