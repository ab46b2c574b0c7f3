"""Hash tables for kernels: from a shingle to the texts that have it, and the set of one document's shingles."""

from typing import Any, NamedTuple

import numpy as np

from tokenmill.overlap.shingles import FACTOR, SHINGLE_FACTOR, SHINGLE_WORDS
from tokenmill.schemas.keys import Array
from tokenmill.tokenization.accounting.kernel import kernel

# A hash's lowest bits are its weakest, so slots are taken from above them.
_SLOT_SHIFT = 20
_SHORT_WORDS = 32


class Index(NamedTuple):
    """The texts that have keys[k] are texts[starts[k]:starts[k + 1]]."""

    keys: Array
    starts: Array
    texts: Array
    slots: Array
    """An open hash table of k + 1."""
    bloom: Array
    """A Bloom filter of the keys. It is small enough for the processor's cache, and rules out nearly all lookups."""


def make_index(shingles: Array, texts: Array) -> Index:
    """An index in which texts[i] has shingles[i]."""
    order = np.argsort(shingles)
    ordered = shingles[order]
    repeats = ordered[1:] == ordered[:-1]
    starts = np.flatnonzero(np.append(True, ~repeats)[: len(ordered)])
    # Texts are tried in order, which decides the matches of a search that stops early. A stable sort is far slower.
    shared = np.flatnonzero(np.append(repeats, False) | np.append(False, repeats))
    order[shared] = order[shared][np.lexsort((texts[order[shared]], ordered[shared]))]
    size = 2 << len(starts).bit_length()
    slots, bloom = np.zeros(size, np.int32), np.zeros(size // 8 + (size < 8), np.uint64)
    index = Index(ordered[starts], np.append(starts, len(ordered)), texts[order].astype(np.int32), slots, bloom)
    _fill(index)
    return index


@kernel
def _slot(shingle: Any, table: Array) -> Any:
    return shingle >> np.uint64(_SLOT_SHIFT) & np.uint64(len(table) - 1)


@kernel
def _next(slot: Any, table: Array) -> Any:
    return slot + np.uint64(1) & np.uint64(len(table) - 1)


@kernel
def _bits(shingle: Any) -> Any:
    u: Any = np.uint64
    return u(1) << (shingle >> u(8) & u(63)) | u(1) << (shingle >> u(14) & u(63))


@kernel
def _fill(index: Index) -> None:
    for number, key in enumerate(index.keys):
        index.bloom[_slot(key, index.bloom)] |= _bits(key)
        slot = _slot(key, index.slots)
        while index.slots[slot]:
            slot = _next(slot, index.slots)
        index.slots[slot] = number + 1


@kernel
def look_up(index: Index, shingles: Array, seen: Array, document: int) -> Array:
    """The distinct k whose keys are among a document's shingles. `seen` holds each key's last document, from 1."""
    bloom, slots, keys = index.bloom, index.slots, index.keys
    likely, count = np.empty(len(shingles) + 1, np.uint64), np.uint64(0)
    for shingle in shingles:
        likely[count] = shingle
        count += np.uint64(bloom[_slot(shingle, bloom)] & _bits(shingle) == _bits(shingle))
    found, count = np.empty(count, np.int64), np.uint64(0)
    for shingle in likely[: len(found)]:
        slot = _slot(shingle, slots)
        while slots[slot] and keys[slots[slot] - 1] != shingle:
            slot = _next(slot, slots)
        if slots[slot] and seen[slots[slot] - 1] != document:
            seen[slots[slot] - 1], found[count] = document, slots[slot] - 1
            count += np.uint64(1)
    return found[:count]


@kernel
def worth_looking_up(bloom: Array, words: Array, offsets: Array, rows: Array) -> Array:
    """These rows, without the short documents of which an index's Bloom filter rules out all of `shingles_of`.

    It allocates nothing for a row, whereas setting up `look_up` takes longer than a short document does.
    """
    u: Any = np.uint64
    prefix, kept, count = np.zeros(_SHORT_WORDS + 1, np.uint64), np.empty(len(rows) + 1, np.int64), 0
    last = u(len(bloom) - 1)
    for row in rows:
        start, size = offsets[row], offsets[row + 1] - offsets[row]
        is_likely = size > _SHORT_WORDS
        if not is_likely:
            for at in range(size):
                prefix[at + 1] = (prefix[at] + u(words[start + at])) * u(FACTOR)
            for end in range(min(SHINGLE_WORDS, size + 1), size + 2):
                key = ~prefix[size] if end > size else prefix[end] - prefix[end - SHINGLE_WORDS] * u(SHINGLE_FACTOR)
                is_likely |= bloom[key >> u(_SLOT_SHIFT) & last] & _bits(key) == _bits(key)
        kept[count] = row
        count += is_likely
    return kept[:count]


@kernel
def make_set(shingles: Array) -> Array:
    """An open hash table of the shingles."""
    size = 2
    while size < 2 * len(shingles):
        size *= 2
    table = np.zeros(size, np.uint64)
    for shingle in shingles:
        slot = _slot(shingle, table)
        while table[slot] and table[slot] != shingle:
            slot = _next(slot, table)
        table[slot] = shingle
    return table


@kernel
def holds(table: Array, shingles: Array, needed: int) -> bool:
    """Whether a set has at least `needed` of these distinct shingles."""
    spare = len(shingles) - needed
    for shingle in shingles:
        slot = _slot(shingle, table)
        while table[slot] and table[slot] != shingle:
            slot = _next(slot, table)
        spare -= table[slot] != shingle
        if spare < 0:
            return False
    return True
