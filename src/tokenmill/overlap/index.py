"""A table for kernels, from the hash of a run to the texts that have the run."""

from typing import Any, NamedTuple

import numpy as np

from tokenmill.overlap.runs import hash_of, power_of_factor, rolled
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.keys import Array
from tokenmill.tokenization.accounting.kernel import kernel

_KEYS_PER_BUCKET = 4
_FILTER_BITS_PER_KEY = 16
_MOST_TEXTS = 2**26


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
def likely_runs(bloom: Array, words: Array, length: int, places: Array, runs: Array) -> Any:
    """Write the place and the hash of each run that a filter does not rule out, and return their number.

    This loop sees every word of the corpus. It has no branch: a run is always written, and is kept by counting it.
    """
    if len(words) < length:
        return np.int64(0)
    run, power = hash_of(words[:length]), power_of_factor(length)
    places[0], runs[0] = 0, run
    count = np.uint64(may_have(bloom, run))
    entering = words[length:]
    for at in range(len(entering)):
        run = rolled(run, entering[at], words[at], power)
        places[count], runs[count] = at + 1, run
        count += np.uint64(may_have(bloom, run))
    return np.int64(count)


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
