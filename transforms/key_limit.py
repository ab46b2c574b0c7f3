"""Find the highest split key that a held-out quota can need, so that only the few rows below it are nominated.

Otherwise every worker would send its whole quota of candidates, and one worker would have to sort them all.
"""

from collections.abc import Iterator
from functools import partial

import apache_beam as beam
import numpy as np

from tokenmill.schemas.keys import Array
from tokenmill.schemas.recipe import Split
from tokenmill.transforms.grouping import PCollection
from tokenmill.transforms.shortlist import Shortlist

DEFAULT_MOST = 50_000

Keys = tuple[list[Array], int]
"""Arrays of keys, each with a second column of sizes if the quota is in bytes, and the number of documents."""


def default_size(documents: int) -> int:
    return min(-(-documents // 100), DEFAULT_MOST)


class KeyLimit(beam.PTransform):
    """Keys → the limit, unless the quota needs every key. Two texts with one key count once, which only raises it."""

    def __init__(self, split: Split, fanout: int) -> None:
        super().__init__()
        self._split, self._fanout = split, fanout

    def expand(self, keys: PCollection) -> PCollection:
        return keys | Shortlist(partial(_lowest, split=self._split), self._fanout) | beam.FlatMap(_limit, self._split)


def _needed(rows: Array, split: Split, default: int) -> int:
    if split.bytes:
        return int(np.searchsorted(np.cumsum(rows[:, 1]), split.bytes)) + 1
    # One more than the default tells that it does not take all.
    return split.docs or default + 1


def _lowest(arrays: list[Array], split: Split) -> Array:
    rows = np.concatenate(arrays)
    rows = rows[np.unique(rows[:, 0], return_index=True)[1]]
    return rows[: _needed(rows, split, DEFAULT_MOST)]


def _limit(keys: Keys, split: Split) -> Iterator[int]:
    (rows,), documents = keys
    if (needed := _needed(rows, split, default_size(documents))) <= len(rows):
        yield int(rows[needed - 1, 0])
