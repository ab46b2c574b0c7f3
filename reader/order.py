"""The order of rows. It is a function of a row's place alone, so any rank can start anywhere without replaying.

Saved loader states depend on these functions: a change here must change `ORDER`.
"""

from collections.abc import Sequence

import numpy as np

from tokenmill.schemas.keys import Array, groups, mix
from tokenmill.schemas.ragged import offsets_of

ORDER = 1
# Rows are shuffled among this many shards at a time, which bounds the memory maps and the tables in use.
POOL_SHARDS = 64
_WEIGHT_UNITS = 1 << 24


def _keys(count: int, *seeds: int) -> Array:
    state = np.zeros(1, np.uint64)
    for seed in seeds:
        state = mix(state, seed)
    return mix(state, np.arange(count, dtype=np.uint64))


def permute(places: Array, size: int, *seeds: int) -> Array:
    """Return the values at `places` of a seeded permutation of range(size): a Feistel network with cycle walking."""
    bits = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    low, keys = (np.uint64(1) << bits) - np.uint64(1), _keys(6, *seeds)
    values, outside = places.astype(np.uint64), np.arange(len(places))
    while len(outside):
        left, right = values[outside] >> bits, values[outside] & low
        for key in keys:
            left, right = right, left ^ (mix(right, key) & low)
        values[outside] = left << bits | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def locate(places: Array, counts: Array, seeds: tuple[int, ...] | None, pool_shards: int) -> tuple[Array, Array]:
    """The shard of the row at each place of an endless run of epochs, and the row's index in it."""
    shards, indices = np.empty_like(places), np.empty_like(places)
    used = np.flatnonzero(counts)
    epochs, within = np.divmod(places, counts.sum())
    for epoch, chosen in groups(epochs):
        order = used if seeds is None else used[np.argsort(_keys(len(used), *seeds, epoch), kind="stable")]
        offsets, rows = offsets_of(counts[order]), within[chosen]
        if seeds is not None:
            pools = -(-len(order) // pool_shards)
            edges = offsets[np.arange(pools + 1) * len(order) // pools]
            for pool, inside in groups(edges.searchsorted(rows, "right") - 1):
                first, size = int(edges[pool]), int(edges[pool + 1] - edges[pool])
                rows[inside] = first + permute(rows[inside] - first, size, *seeds, epoch, pool)
        found = offsets.searchsorted(rows, "right") - 1
        shards[chosen], indices[chosen] = order[found], rows - offsets[found]
    return shards, indices


def weight_units(weights: Sequence[float]) -> list[int]:
    return [max(round(weight / sum(weights) * _WEIGHT_UNITS), 1) for weight in weights]


def blend(places: Array, units: Sequence[int]) -> tuple[Array, Array]:
    """The stream that fills each place, and how many places it has filled before.

    Each stream takes its share, evenly spaced, of the places that the ones before it left.
    """
    streams, before = np.empty_like(places), np.empty_like(places)
    waiting, left = np.arange(len(places)), sum(units)
    for stream, share in enumerate(units):
        rounds, rest = np.divmod(places, left)
        taken = rounds * share + rest * share // left
        takes = rest * share % left + share >= left
        streams[waiting[takes]], before[waiting[takes]] = stream, taken[takes]
        waiting, places, left = waiting[~takes], (places - taken)[~takes], left - share
    return streams, before
