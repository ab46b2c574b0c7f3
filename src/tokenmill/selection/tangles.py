"""Tangles: sets of rows that matches connect, and in which no row's fate is known without that of the others.

A tangle only decides which rows one worker looks at together. No row is dropped for being in one.
"""

import numpy as np

from tokenmill.schemas.keys import Array, mix
from tokenmill.selection.near_duplicates import PAIR, numbered
from tokenmill.tokenization.accounting.kernel import kernel

# A row, the number of its tangle, and into how many pieces that is cut.
MEMBER = np.dtype([("position", "<i8"), ("index", "<u4"), ("tangle", "<u8"), ("pieces", "<u4")])
# One worker holds the signatures of a piece. A larger tangle is cut by hash, and each piece has its own keepers.
MOST_ROWS = 500_000


def spanning(many: list[Array]) -> Array:
    """Reduce arrays of PAIR to one pair for each row, which links it to one row that stands for its tangle."""
    pairs = np.concatenate(many)
    positions = np.append(pairs["position"], pairs["other_position"])
    indices = np.append(pairs["index"], pairs["other_index"])
    _, firsts, ends = np.unique(numbered(positions, indices), return_index=True, return_inverse=True)
    roots = firsts[_roots(ends[: len(pairs)], ends[len(pairs) :], len(firsts))]
    links = np.empty(len(firsts), PAIR)
    links["position"], links["index"] = positions[firsts], indices[firsts]
    links["other_position"], links["other_index"] = positions[roots], indices[roots]
    return links


def members_of(links: Array) -> Array:
    """Turn the result of `spanning` into records of MEMBER."""
    roots = numbered(links["other_position"], links["other_index"])
    _, tangles, sizes = np.unique(roots, return_inverse=True, return_counts=True)
    members = np.empty(len(links), MEMBER)
    members["position"], members["index"] = links["position"], links["index"]
    members["tangle"] = mix(tangles.astype(np.uint64), 0)
    members["pieces"] = (sizes[tangles] + MOST_ROWS - 1) // MOST_ROWS
    return members


@kernel
def _root(parents: Array, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def _roots(firsts: Array, seconds: Array, count: int) -> Array:
    """Union-find: return for each node the lowest one that the edges connect it with."""
    parents = np.arange(count)
    for edge in range(len(firsts)):
        one, other = _root(parents, firsts[edge]), _root(parents, seconds[edge])
        parents[max(one, other)] = min(one, other)
    for node in range(count):
        parents[node] = _root(parents, node)
    return parents
