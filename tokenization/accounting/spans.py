"""Unscored spans: stretches of a text whose tokens are read but not scored."""

import re
from collections.abc import Iterable

import numpy as np

from tokenmill.schemas.keys import Array


def find_spans(text: bytes, pairs: Iterable[tuple[bytes, bytes]]) -> Array:
    """Return the spans' byte offsets, as start, stop, start, …

    A span starts after an opening marker, and includes the next closing one or else the rest of the text.
    Each pair of markers is searched for on its own, and spans that overlap or touch are merged.
    """
    patterns = (re.escape(opening) + rb"(.*?(?:" + re.escape(closing) + rb"|\Z))" for opening, closing in pairs)
    edges: list[int] = []
    for start, stop in sorted(match.span(1) for each in patterns for match in re.finditer(each, text, re.DOTALL)):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], stop)
        else:
            edges += start, stop
    return np.array(edges, np.int64)


def mask_spans(edges: Array, lengths: Array) -> tuple[Array, int]:
    """Return a mask of the tokens that end outside every span, and the number of tokens that cross a span's edge."""
    ends = np.cumsum(lengths, dtype=np.int64)
    edges_before_end = np.searchsorted(edges, ends, side="left")
    edges_through_start = np.searchsorted(edges, ends - lengths, side="right")
    return edges_before_end % 2 == 0, int(np.count_nonzero(edges_before_end > edges_through_start))
