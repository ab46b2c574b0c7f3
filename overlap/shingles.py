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
from tokenmill.schemas.tables import TEXTS, table_of
from tokenmill.tokenization.accounting.kernel import kernel, read_only

SHINGLE_WORDS = 5
FACTOR = 0x9E3779B97F4A7C15
_SHINGLE_FACTOR = pow(FACTOR, SHINGLE_WORDS, 2**64)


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
        shingles[index] = ends[index] - prefix[index] * np.uint64(_SHINGLE_FACTOR)
    shingles[count] = ~prefix[-1]
    return shingles


def describe_texts(words: Words, rows: Array, columns: Mapping[str, Any], base: pa.Table | None = None) -> pa.Table:
    """These texts as a table of TEXTS, whose other columns come from `columns`, else from `base`, else are null."""
    hashes = read_only(words.hashes)
    prefixes = [prefix_hashes(hashes[words.offsets[row] : words.offsets[row + 1]]) for row in rows]
    ordered = [np.sort(shingles_of(prefix)[:-1]) for prefix in prefixes]
    distinct = [each[np.append(True, each[1:] != each[:-1])[: len(each)]] for each in ordered]
    offsets = ragged.offsets_of(list(map(len, distinct)))
    own = {
        "words": np.diff(words.offsets)[rows],
        "words_hash": np.array([prefix[-1] for prefix in prefixes], np.uint64),
        "shingles": pa.LargeListArray.from_arrays(offsets, np.concatenate([np.empty(0, np.uint64), *distinct])),
    }
    absent = {name: pa.nulls(len(rows)) for name in TEXTS.names if base is None or name not in base.column_names}
    return table_of(TEXTS, absent | dict(columns) | own, base)


def flat_shingles(texts: pa.Table) -> tuple[Array, Array]:
    """All the texts' shingles in one array, and the offsets that separate them."""
    lists = texts["shingles"].chunk(0) if texts["shingles"].num_chunks == 1 else texts["shingles"].combine_chunks()
    return lists.flatten().to_numpy(), ragged.offsets_of(lists.value_lengths().to_numpy())
