"""Shuffling and blending, as functions of a row's place alone, so that any rank can start anywhere without replaying.

Saved loader states depend on these functions: a change here must change `ORDER`.
"""

from collections.abc import Sequence

import numpy as np

from tokenmill.schemas.keys import Array, mix

ORDER = 1
# Rows are shuffled among this many shards at a time, which bounds the memory maps and the tables in use.
POOL_SHARDS = 64
_WEIGHT_UNITS = 1 << 24
# `blend` multiplies two numbers of units in 64 bits.
MOST_UNITS = 1 << 31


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


def pools(shards: Array, seeds: tuple[int, ...] | None, pool_shards: int) -> list[Array]:
    """Put the shards in a seeded order, and divide them evenly into pools of at most `pool_shards`."""
    if seeds is not None:
        shards = shards[np.argsort(_keys(len(shards), *seeds), kind="stable")]
    count = -(-len(shards) // pool_shards)
    return [shards[len(shards) * pool // count : len(shards) * (pool + 1) // count] for pool in range(count)]


def weight_units(weights: Sequence[float]) -> list[int]:
    return [max(round(weight / sum(weights) * _WEIGHT_UNITS), 1) for weight in weights]


def blend(places: Array, units: Sequence[int]) -> tuple[Array, Array]:
    """The stream that fills each place, and how many places it has filled before.

    Each stream takes its share, evenly spaced, of the places that the ones before it left.
    """
    streams, before = np.empty_like(places), np.empty_like(places)
    waiting, left = np.arange(len(places)), sum(units)
    for stream, share in enumerate(units):
        rounds, rest = np.divmod(places, left := left or 1)
        taken = rounds * share + rest * share // left
        takes = rest * share % left + share >= left
        streams[waiting[takes]], before[waiting[takes]] = stream, taken[takes]
        waiting, places, left = waiting[~takes], (places - taken)[~takes], left - share
    return streams, before


def filled(places: int, units: Sequence[int]) -> list[int]:
    """How many of the first so many places of a blend each stream fills."""
    found, left = [], sum(units)
    for share in units:
        found.append(places * share // (left or 1))
        places, left = places - found[-1], left - share
    return found
