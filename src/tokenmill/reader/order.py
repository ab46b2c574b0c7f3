"""Shuffling and blending, as functions of a row's place alone, so that any rank can start anywhere without replaying.

Saved loader states depend on these functions: a change here must change `ORDER`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from tokenmill.schemas.keys import Array, mix

ORDER = 1
# Rows are shuffled among this many shards at a time, which bounds the memory maps and the tables in use.
POOL_SHARDS = 64
_WEIGHT_UNITS = 1 << 24
# `blend` multiplies two numbers of units in 64 bits.
MOST_UNITS = 1 << 31
_FEISTEL_ROUNDS = 6
# Looking a round's result up is several times as fast as computing it. This covers pools of 16 million rows.
_MOST_TABULATED_BITS = 12


def _keys(count: int, *seeds: int) -> Array:
    state = np.zeros(1, np.uint64)
    for seed in seeds:
        state = mix(state, seed)
    return mix(state, np.arange(count, dtype=np.uint64))


def permute(places: Array, size: int, *seeds: int, inverse: bool = False) -> Array:
    """Return the values at `places` of a seeded permutation of range(size), or of its inverse.

    A Feistel network permutes a power of four. It is applied again to each value that falls outside the range.
    """
    half_bits = max(((size - 1).bit_length() + 1) // 2, 2)
    half_mask = (1 << half_bits) - 1
    rounds = _round_functions(half_bits, seeds)
    values = places.astype(np.int64)
    outside = np.arange(len(places))
    while len(outside):
        pending = values[outside]
        left = pending >> half_bits
        right = pending & half_mask
        if inverse:
            for scramble in reversed(rounds):
                left, right = right ^ scramble(left), left
        else:
            for scramble in rounds:
                left, right = right, left ^ scramble(right)
        pending = left << half_bits | right
        values[outside] = pending
        outside = outside[pending >= size]
    return values


@lru_cache(64)
def _round_functions(half_bits: int, seeds: tuple[int, ...]) -> list[Callable[[Array], Array]]:
    """Return the function by which each round of a Feistel network scrambles half of a value."""
    half_mask = np.uint64((1 << half_bits) - 1)

    def scramble(key: int, halves: Array) -> Array:
        return (mix(halves.astype(np.uint64), key) & half_mask).astype(np.int64)

    keys = _keys(_FEISTEL_ROUNDS, *seeds).tolist()
    if half_bits > _MOST_TABULATED_BITS:
        return [partial(scramble, key) for key in keys]
    return [scramble(key, np.arange(1 << half_bits)).take for key in keys]


def pools(shards: Array, seeds: tuple[int, ...] | None, pool_shards: int) -> list[Array]:
    """Put the shards in a seeded order, and divide them evenly into pools of at most `pool_shards`."""
    if seeds is not None:
        shards = shards[np.argsort(_keys(len(shards), *seeds), kind="stable")]
    count = divided_up(len(shards), pool_shards)
    return [shards[len(shards) * pool // count : len(shards) * (pool + 1) // count] for pool in range(count)]


def divided_up(number: int, divisor: int) -> int:
    """Divide, and round up."""
    return (number + divisor - 1) // divisor


def weight_units(weights: Sequence[float]) -> list[int]:
    """Return whole numbers in proportion to the weights. Weights that are such units already stay as they are."""
    if are_weight_units(weights):
        return [int(weight) for weight in weights]
    return [max(round(weight / sum(weights) * _WEIGHT_UNITS), 1) for weight in weights]


def are_weight_units(numbers: Sequence[float]) -> bool:
    """Tell whether `weight_units` could have returned these numbers."""
    return abs(sum(numbers) - _WEIGHT_UNITS) <= len(numbers) and all(number == int(number) for number in numbers)


def blend(places: Array, units: Sequence[int]) -> tuple[Array, Array]:
    """Return the stream that fills each place, and how many places that stream has filled before.

    Each stream takes its share, evenly spaced, of the places that the streams before it left.
    """
    streams = np.empty_like(places)
    before = np.empty_like(places)
    waiting = np.arange(len(places))
    units_left = sum(units)
    for stream, share in enumerate(units):
        if not share:
            continue
        rounds, rest = np.divmod(places, units_left)
        taken = rounds * share + rest * share // units_left
        takes = rest * share % units_left + share >= units_left
        streams[waiting[takes]] = stream
        before[waiting[takes]] = taken[takes]
        waiting = waiting[~takes]
        places = (places - taken)[~takes]
        units_left -= share
    return streams, before


def filled(places: int, units: Sequence[int]) -> list[int]:
    """Return how many of the first so many places of a blend each stream fills."""
    counts = []
    units_left = sum(units)
    for share in units:
        count = places * share // units_left if share else 0
        counts.append(count)
        places -= count
        units_left -= share
    return counts
