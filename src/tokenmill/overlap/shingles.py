"""Shingles, which are sequences of five words, as 64-bit hashes; and the table that holds those of protected texts.

A change to the hashes is a change of format.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.overlap.words import Words
from tokenmill.schemas import ragged
from tokenmill.schemas.keys import Array
from tokenmill.schemas.protected import TEXTS
from tokenmill.schemas.tables import table_of
from tokenmill.tokenization.accounting.kernel import kernel, read_only

SHINGLE_WORDS = 5
FACTOR = 0x9E3779B97F4A7C15
SHINGLE_FACTOR = pow(FACTOR, SHINGLE_WORDS, 2**64)
# Up to this many, sorting by insertion takes less time than a call of NumPy.
_FEW_SHINGLES = 48


@kernel
def prefix_hashes(words: Array) -> Array:
    """The hash of the first n words, for each n. That of words[a:b] is prefix[b] - prefix[a] * FACTOR ** (b - a)."""
    prefix, value = np.empty(len(words) + 1, np.uint64), np.uint64(0)
    prefix[0] = value
    for index in range(len(words)):
        value = (value + np.uint64(words[index])) * np.uint64(FACTOR)
        prefix[index + 1] = value
    return prefix


@kernel
def shingles_of(prefix: Array) -> Array:
    """A text's shingles in order, repeats included, and lastly the complement of the hash of all its words."""
    count = max(len(prefix) - SHINGLE_WORDS, 0)
    shingles, ends = np.empty(count + 1, np.uint64), prefix[SHINGLE_WORDS:]
    for index in range(count):
        shingles[index] = ends[index] - prefix[index] * np.uint64(SHINGLE_FACTOR)
    shingles[count] = ~prefix[-1]
    return shingles


@kernel
def _all_shingles(hashes: Array, offsets: Array, rows: Array, starts: Array) -> tuple[Array, Array]:
    """These texts' shingles, from `starts` on and sorted where they are few; and the hash of each text's words."""
    shingles, words_hashes = np.empty(starts[-1], np.uint64), np.empty(len(rows), np.uint64)
    for at, row in enumerate(rows):
        prefix = prefix_hashes(hashes[offsets[row] : offsets[row + 1]])
        own, start, words_hashes[at] = shingles_of(prefix), starts[at], prefix[-1]
        for index in range(len(own) - 1):
            place = start + index
            while len(own) - 1 <= _FEW_SHINGLES and place > start and shingles[place - 1] > own[index]:
                shingles[place] = shingles[place - 1]
                place -= 1
            shingles[place] = own[index]
    return shingles, words_hashes


def describe_texts(words: Words, rows: Array, columns: Mapping[str, Any], base: pa.Table | None = None) -> pa.Table:
    """These texts as a table of TEXTS, whose other columns come from `columns`, else from `base`, else are null."""
    counts = words.offsets[rows + 1] - words.offsets[rows]
    starts = ragged.offsets_of((counts - (SHINGLE_WORDS - 1)).clip(0))
    shingles, words_hashes = _all_shingles(*map(read_only, (*words, rows.astype(np.int64), starts)))
    for at in np.flatnonzero(np.diff(starts) > _FEW_SHINGLES).tolist():
        shingles[starts[at] : starts[at + 1]].sort()
    is_new = np.ones(len(shingles) + 1, bool)
    is_new[1:-1] = shingles[1:] != shingles[:-1]
    is_new[starts] = True
    offsets = starts - np.searchsorted(np.flatnonzero(~is_new), starts)
    own = {
        "words": counts,
        "words_hash": words_hashes,
        "shingles": pa.LargeListArray.from_arrays(offsets, shingles[is_new[:-1]]),
    }
    absent = {name: pa.nulls(len(rows)) for name in TEXTS.names if base is None or name not in base.column_names}
    return table_of(TEXTS, absent | dict(columns) | own, base)


def flat_shingles(texts: pa.Table) -> tuple[Array, Array]:
    """All the texts' shingles in one array, and the offsets that separate them."""
    lists = texts["shingles"].chunk(0) if texts["shingles"].num_chunks == 1 else texts["shingles"].combine_chunks()
    return lists.flatten().to_numpy(), ragged.offsets_of(lists.value_lengths().to_numpy())
