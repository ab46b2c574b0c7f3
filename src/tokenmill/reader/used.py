"""The parts of documents that a lap has already used, in other rows than those that hold them now."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tokenmill.reader.layout import shard_numbers_of
from tokenmill.reader.stretches import split_at, stretch_table
from tokenmill.schemas.keys import Array

# The documents are laid on one number line, this far apart, so that one search serves them all.
_SPACING = 1 << 32


class Ranges(NamedTuple):
    """Ranges of inputs within documents. Each array has an item for each range.

    An input stands for its label, which is the next token. So the tokens from a to b have the inputs from a to b - 1.
    """

    documents: Array
    """The documents' `ids` in a layout."""
    starts: Array
    stops: Array

    @classmethod
    def joined(cls, parts: Iterable["Ranges"]) -> "Ranges":
        empty = cls._make(np.empty(0, np.int64) for _ in cls._fields)
        return cls._make(np.concatenate(columns) for columns in zip(empty, *parts, strict=True))

    def of(self, documents: Array) -> "Ranges":
        """Return the ranges that lie in these documents."""
        is_wanted = np.isin(self.documents, documents)
        return Ranges._make(values[is_wanted] for values in self)


class Used:
    """The union of some ranges. There must be at least one, and none may be empty."""

    def __init__(self, ranges: Ranges) -> None:
        self._documents, ranks = np.unique(ranges.documents, return_inverse=True)
        self.shard_numbers = np.unique(shard_numbers_of(self._documents))
        starts = np.sort(ranks * _SPACING + ranges.starts)
        stops = np.sort(ranks * _SPACING + ranges.stops)
        is_gap = starts[1:] > stops[:-1]
        merged = np.column_stack([starts[np.append(True, is_gap)], stops[np.append(is_gap, True)]])
        # What follows an edge with an even index is unused.
        self._edges = np.concatenate([[-1], merged.ravel(), [len(self._documents) * _SPACING]])

    def touches(self, documents: Array) -> Array:
        """Tell which of these documents have a used range."""
        found: Array = self._documents.take(self._documents.searchsorted(documents), mode="clip") == documents
        return found

    def unused(self, ranges: Ranges) -> tuple[Array, Ranges]:
        """Return the unused parts of ranges whose documents this `touches`, after the index of each part's range."""
        origins = self._documents.searchsorted(ranges.documents) * _SPACING
        table = stretch_table(np.arange(len(origins)), start=origins + ranges.starts, size=ranges.stops - ranges.starts)
        parts, edges_before = split_at(table[table["size"] > 0], self._edges)
        parts = parts[edges_before % 2 == 0]
        indices = parts["row"]
        starts = parts["start"] - origins[indices]
        return indices, Ranges(ranges.documents[indices], starts, starts + parts["size"])
