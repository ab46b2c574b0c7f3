"""Makes the mask of scored tokens from a text's unscored spans, or from a conversation's scored turns."""

import re
from collections.abc import Iterable
from itertools import chain

import numpy as np

from tokenmill.schemas.keys import Array
from tokenmill.schemas.ragged import offsets_of
from tokenmill.tokenization.accounting.kernel import kernel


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


def mask_turns(
    turns: list[list[int]], tokens: Array, offsets: Array, lengths: Array, id_lengths: Array
) -> tuple[Array, Array]:
    """Return a mask of the tokens that have any byte in a turn. The transformers library uses the same rule.

    `turns` has each document's byte offsets, as start, stop, start, … The second result has three rows, with a column
    for each document: its scored tokens, its scored bytes, and its tokens that cross a turn's edge.
    """
    edges = np.fromiter(chain.from_iterable(turns), np.int64)
    return _mask_turns(edges, offsets_of(list(map(len, turns))), tokens, offsets, lengths, id_lengths)


@kernel
def _mask_turns(
    edges: Array, firsts: Array, tokens: Array, offsets: Array, lengths: Array, id_lengths: Array
) -> tuple[Array, Array]:
    mask = np.zeros(len(tokens), np.bool_)
    totals = np.zeros((3, len(offsets) - 1), np.int64)
    for row in range(len(offsets) - 1):
        turn = firsts[row]
        start = 0
        for at in range(offsets[row], offsets[row + 1]):
            stop = start + lengths[at]
            # Whitespace that the tokenizer drops counts in the next token's length. Those bytes are left out here, so
            # that they do not pull the token into a turn.
            spelt_from = max(start, stop - max(id_lengths[tokens[at]], 1))
            while turn < firsts[row + 1] and edges[turn + 1] <= spelt_from:
                turn += 2
            if stop == start and at > offsets[row] and not id_lengths[tokens[at]]:
                # This token continues a character, so it is scored if the token that starts the character is.
                mask[at] = mask[at - 1]
            elif turn < firsts[row + 1] and edges[turn] < max(stop, start + 1):
                mask[at] = True
                totals[2, row] += start < edges[turn] or stop > edges[turn + 1]
            totals[0, row] += mask[at]
            totals[1, row] += lengths[at] * mask[at]
            start = stop
    return mask, totals
