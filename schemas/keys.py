"""Text hashes, and the seeded keys derived from them. A change here is a change of format."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Array = NDArray[Any]

# A 128-bit hash is held as 16 bytes, which sort and compare as the big-endian number does. NumPy drops trailing zero
# bytes from a single item, so take bytes out of these arrays with tobytes().
HASH = np.dtype("S16")


class Purpose(IntEnum):
    SPLIT = 1
    SAMPLE = 2
    SHUFFLE = 3
    GROUP = 4
    SUBSET = 5


def hash_texts(texts: Iterable[bytes | memoryview]) -> Array:
    return np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, texts)), HASH)


def hash_sum(hashes: Array) -> str:
    """Return the sum of the hashes modulo 2**128, in hex. It does not depend on their order."""
    limbs = np.ascontiguousarray(hashes).view(">u4").reshape(-1, 4).sum(axis=0, dtype=np.uint64)
    return f"{sum(int(limb) << shift for limb, shift in zip(limbs, (96, 64, 32, 0), strict=True)) % 2**128:032x}"


def halves(hashes: Array) -> tuple[Array, Array]:
    """Return the upper and the lower 64 bits of each hash."""
    high, low = np.ascontiguousarray(hashes).view(">u8").reshape(-1, 2).T.astype(np.uint64)
    return high, low


def mix(state: Array, value: Array | int) -> Array:
    """One step of SplitMix64 from state XOR value."""
    z = (state ^ np.asarray(value, np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = z ^ (z >> np.uint64(31))
    return mixed


def seeded_keys(hashes: Array, purpose: Purpose, seed: int) -> Array:
    high, low = halves(hashes)
    return mix(mix(mix(mix(np.zeros(1, np.uint64), purpose), seed), high), low)


def bucket_of(keys: Array, buckets: int) -> Array:
    """Divide the 64-bit numbers into `buckets` equal ranges, and return the range of each key."""
    return ((keys >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)).astype(np.int64)


def among(values: Array, ordered: Array) -> Array:
    """Which hashes occur in a sorted array of them. Unlike numpy.isin, this does not sort that array again."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    # Searching for strings is slow, and a table of their first bits rules out nearly all.
    seen = np.zeros(16 * len(ordered) + 1, bool)
    seen[bucket_of(halves(ordered)[0], len(seen))] = True
    found: Array = seen[bucket_of(halves(values)[0], len(seen))]
    likely = values[found]
    found[found] = ordered.take(np.searchsorted(ordered, likely), mode="clip") == likely
    return found


def places_of(keys: Array, ordered: Array) -> Array:
    """Each key's place in a sorted array of distinct keys, or that array's length if it is not there."""
    places = np.full(len(keys), len(ordered))
    # Callers look for the few lowest keys of a corpus, so comparing with the highest of those rules out nearly all.
    likely = np.flatnonzero(keys <= ordered[-1]) if len(ordered) else places[:0]
    found = np.searchsorted(ordered, keys[likely])
    places[likely] = np.where(ordered[found] == keys[likely], found, len(ordered))
    return places


def groups(labels: Array) -> Iterable[tuple[int, Array]]:
    """Each distinct label, in ascending order, with the ascending indices at which it stands."""
    order = np.argsort(labels, kind="stable")
    distinct, firsts = np.unique(labels[order], return_index=True)
    return zip(distinct.tolist(), np.split(order, firsts[1:]), strict=False)


def summed(arrays: list[Array]) -> Array:
    """Merge rows of integers that agree in all but their last column, by adding that up. The result is sorted."""
    rows = np.concatenate(arrays)
    rows = rows[np.lexsort(rows.T[-2::-1])]
    firsts = np.flatnonzero(np.concatenate([[True], (rows[1:, :-1] != rows[:-1, :-1]).any(axis=1)])[: len(rows)])
    return np.column_stack([rows[firsts, :-1], np.add.reduceat(rows[:, -1], firsts)])
