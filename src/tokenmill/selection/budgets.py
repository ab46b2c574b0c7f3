"""Filling token budgets.

Texts are considered in the order of a seeded key. A text may have copies in several sources, and each source may have a
budget. The first copy whose budget is still open is kept. A budget closes for good at the first text that does not fit
it. So one sweep over the keys fills all budgets at once, however many sources share texts.

The keys are cut into ranges, called stretches, which workers sort in parallel. The sweep reads only a summary of each
stretch, and loads the rows of the few stretches in which a budget closes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenmill.schemas.keys import Array, mix, summed

# A bid is a row's request for tokens from a budget. `turn` is the place of the row's text in the seeded order. The
# copies of a text share a turn and are sorted by preference, and at most one of them is kept. `position` identifies the
# row's part, and `index` the row in that part.
BID = np.dtype([("turn", "<i8"), ("budget", "<i8"), ("tokens", "<i8"), ("position", "<i8"), ("index", "<u4")])
UNLIMITED = 2**62


@dataclass(frozen=True)
class Closings:
    """For each budget, the stretch and the turn at which it closes. Both are UNLIMITED if it never does."""

    stretch: Array
    turn: Array

    def are_open(self, stretch: int, bids: Array) -> Array:
        closing = self.stretch[bids["budget"]]
        is_open: Array = (stretch < closing) | ((stretch == closing) & (bids["turn"] < self.turn[bids["budget"]]))
        return is_open


def winners(bids: Array, is_open: Array) -> Array:
    """Return the index of the first bid with an open budget in each turn."""
    open_bids = np.flatnonzero(is_open)
    turns = bids["turn"][open_bids]
    is_first = np.ones(len(turns), bool)
    is_first[1:] = turns[1:] != turns[:-1]
    return open_bids[is_first]


def summarized(bids: Array) -> Array:
    """Merge the turns that bid for the same budgets in the same order, and add up their tokens.

    As long as no budget closes, the same budget wins all such turns, so they can be counted as one.
    """
    firsts = np.searchsorted(bids["turn"], bids["turn"])
    ranks = np.arange(len(bids)) - firsts
    signatures = np.zeros(len(bids), np.uint64)
    np.add.at(signatures, firsts, mix(mix(ranks.astype(np.uint64), 0), bids["budget"].astype(np.uint64)))
    merged = summed([np.column_stack([signatures[firsts].view(np.int64), ranks, bids["budget"], bids["tokens"]])])
    summary = np.zeros(len(merged), BID)
    summary["turn"], _, summary["budget"], summary["tokens"] = merged.T
    return summary


def _spent(bids: Array, budgets: int) -> Array:
    spent = np.zeros(budgets, np.int64)
    np.add.at(spent, bids["budget"], bids["tokens"])
    return spent


def _running_totals(bids: Array) -> Array:
    """For each bid, the tokens of all bids on its budget up to and including it."""
    order = np.argsort(bids["budget"], kind="stable")
    budgets, tokens = bids["budget"][order], bids["tokens"][order]
    before = np.cumsum(tokens) - tokens
    totals = np.empty(len(bids), np.int64)
    totals[order] = before + tokens - before[np.searchsorted(budgets, budgets)]
    return totals


def sweep(sizes: list[int], summaries: dict[int, Array], load: Callable[[int], Array]) -> Closings:
    """Find where each budget closes.

    Args:
        sizes: The tokens that each budget allows.
        summaries: What `summarized` gives for each stretch, by its number.
        load: Gives all the bids of a stretch.
    """
    room = np.array(sizes, np.int64)
    closings = Closings(np.full(len(room), UNLIMITED), np.full(len(room), UNLIMITED))

    def winning(bids: Array) -> Array:
        won: Array = bids[winners(bids, closings.stretch[bids["budget"]] == UNLIMITED)]
        return won

    for stretch, summary in sorted(summaries.items()):
        won = winning(summary)
        if (_spent(won, len(room)) > room).any():
            bids = load(stretch)
            won = winning(bids)
            while (overflows := _running_totals(won) > room[won["budget"]]).any():
                first = int(overflows.argmax())
                budget, turn = won["budget"][first], won["turn"][first]
                closings.stretch[budget], closings.turn[budget] = stretch, turn
                room -= _spent(won[:first], len(room))
                # The text that did not fit goes on to its next copy.
                bids = bids[np.searchsorted(bids["turn"], turn) :]
                won = winning(bids)
        room -= _spent(won, len(room))
    return closings
