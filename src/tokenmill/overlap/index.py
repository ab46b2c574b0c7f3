"""A table for kernels, from the hash of a run to the texts that have the run."""

from typing import Any, NamedTuple

import numpy as np

from tokenmill.overlap.runs import FACTOR
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.keys import Array
from tokenmill.tokenization.accounting.kernel import kernel

_KEYS_PER_BUCKET = 4
_FILTER_BITS_PER_KEY = 16
_MOST_TEXTS = 2**26

LONGEST_RUN = 256
_SCALED_WORDS = 2 * LONGEST_RUN
_POWERS = np.array([pow(FACTOR, exponent, 2**64) for exponent in range(_SCALED_WORDS + 1)], np.uint64)
_INVERSE_POWERS = np.array([pow(FACTOR, -exponent, 2**64) for exponent in range(_SCALED_WORDS)], np.uint64)


class Index(NamedTuple):
    """An entry is a run's hash with a text's number in place of its lowest bits, so one sort orders both.

    Two runs may agree in the bits that are left. A caller therefore confirms what it finds on the words.
    """

    entries: Array
    text_mask: Any
    """The bits of an entry that hold the text's number."""
    buckets: Array
    """Where the entries start that have each value of the highest bits."""
    bloom: Array
    """A Bloom filter of the runs. It is small enough for the processor's cache, and rules out most lookups."""


def text_mask_for(texts: int) -> np.uint64:
    if texts >= _MOST_TEXTS:
        raise UsageError(
            f"near copies can be found of fewer than {_MOST_TEXTS:,} texts, not {texts:,}. Hold out fewer."
        )
    return np.uint64((1 << texts.bit_length()) - 1)


@kernel
def entry_of(run: Any, text: int, text_mask: Any) -> Any:
    return run & ~text_mask | np.uint64(text)


def make_index(entries: Array, text_mask: np.uint64) -> Index:
    """An index of these entries, which are sorted in place."""
    entries.sort()
    buckets = np.zeros(len(entries) // _KEYS_PER_BUCKET + 2, np.uint32)
    bloom = np.zeros(len(entries) * _FILTER_BITS_PER_KEY // 64 + 1024, np.uint64)
    _fill(entries, buckets, bloom)
    return Index(entries, text_mask, buckets, bloom)


@kernel
def slot_of(run: Any, slots: int) -> Any:
    """One of so many slots, by a hash's highest bits, which are its best."""
    return (run >> np.uint64(32)) * np.uint64(slots) >> np.uint64(32)


@kernel
def _bits(run: Any) -> Any:
    """The three bits that a run sets in its word of the filter. They come from above any text's number."""
    one, six_bits = np.uint64(1), np.uint64(63)
    first = one << (run >> np.uint64(26) & six_bits)
    second = one << (run >> np.uint64(32) & six_bits)
    return first | second | one << (run >> np.uint64(38) & six_bits)


@kernel
def _fill(entries: Array, buckets: Array, bloom: Array) -> None:
    for entry in entries:
        bloom[slot_of(entry, len(bloom))] |= _bits(entry)
        buckets[slot_of(entry, len(buckets) - 1) + np.uint64(1)] += 1
    for at in range(1, len(buckets)):
        buckets[at] += buckets[at - 1]


@kernel
def may_have(bloom: Array, run: Any) -> bool:
    bits = _bits(run)
    return bool(bloom[slot_of(run, len(bloom))] & bits == bits)


@kernel
def likely_runs(bloom: Array, words: Array, length: int, places: Array, runs: Array) -> int:
    """Write the place and the hash of each run that a filter does not rule out, and return their number.

    This sees every word of the corpus, so it has no rolling hash, in which each step waits for the one before. With
    the words scaled by inverse powers of the factor, a run's hash is a difference of two sums, scaled back. All but
    the summing and the reading of the filter is then vectorized.
    """
    size = min(len(words), _SCALED_WORDS)
    scratch = np.empty((4, size + 1), np.uint64)
    sums, hashes, slots, bits = scratch[0], scratch[1], scratch[2], scratch[3]
    count = 0
    for start in range(0, len(words) - length + 1, _SCALED_WORDS - length + 1):
        block = words[start : start + _SCALED_WORDS]
        for at in range(len(block)):
            hashes[at] = block[at] * _INVERSE_POWERS[at]
        total = sums[0] = np.uint64(0)
        for at in range(len(block)):
            total += hashes[at]
            sums[at + 1] = total
        ends, powers, in_block = sums[length:], _POWERS[length:], len(block) - length + 1
        for at in range(in_block):
            hashes[at] = (ends[at] - sums[at]) * powers[at]
        for at in range(in_block):
            slots[at], bits[at] = slot_of(hashes[at], len(bloom)), _bits(hashes[at])
        for at in range(in_block):
            if bloom[slots[at]] & bits[at] == bits[at]:
                places[count], runs[count] = start + at, hashes[at]
                count += 1
    return count


@kernel
def _first_at_least(entries: Array, start: int, stop: int, value: Any) -> int:
    while start < stop:
        middle = (start + stop) >> 1
        if entries[np.uint64(middle)] < value:
            start = middle + 1
        else:
            stop = middle
    return start


@kernel
def look_up(index: Index, runs: Array, starts: Array, stops: Array) -> None:
    """Write where the entries of each run start and stop."""
    entries, text_mask, buckets, _ = index
    # The buckets are read in a loop of their own, so that the processor waits for many of them at once.
    for at in range(len(runs)):
        bucket = slot_of(runs[at], len(buckets) - 1)
        starts[at], stops[at] = buckets[bucket], buckets[bucket + np.uint64(1)]
    for at in range(len(runs)):
        lowest, highest = runs[at] & ~text_mask, runs[at] | text_mask
        start, stop = starts[at], stops[at]
        if stop - start > 4 * _KEYS_PER_BUCKET:
            starts[at] = _first_at_least(entries, start, stop, lowest)
            stops[at] = _first_at_least(entries, start, stop, highest)
            continue
        below = within = 0
        for place in range(start, stop):
            below += entries[np.uint64(place)] < lowest
            within += entries[np.uint64(place)] < highest
        starts[at], stops[at] = start + below, start + within
