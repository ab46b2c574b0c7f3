"""Finds the documents that are near copies of protected texts, in each of the ways that the rule has."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.overlap.runs import LEAST_WORDS, LONG_RUN, count_covered, first_places, hash_of, run_length, runs_of
from tokenmill.overlap.search import find_copies, make_search
from tokenmill.overlap.sketches import find_by_sketch, sketch_searches
from tokenmill.overlap.texts import words_in
from tokenmill.overlap.words import Words, count_own
from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.keys import Array
from tokenmill.schemas.protected import row_keys
from tokenmill.schemas.tables import HASH_TYPE, arrow, column
from tokenmill.tokenization.accounting.kernel import kernel, read_only

_UNLIMITED = 2**62
# One match drops a document. A few more show which texts drop too many, and all of them could take quadratic time.
ENOUGH_MATCHES = 16


class Matcher:
    """An index of a table of TEXTS."""

    def __init__(self, texts: pa.Table) -> None:
        self._texts = texts
        self._words = words_in(texts)
        lengths = run_lengths(self._words)
        self._searches = [
            make_search(self._words, np.flatnonzero(lengths == length), length)
            for length in np.setdiff1d(lengths, [0]).tolist()
        ]
        self._sketch_searches = sketch_searches(texts)
        short, hashes = _short_texts(self._words, read_only(np.flatnonzero(lengths == 0)))
        self._by_words = _Equals(hashes, short)
        copies = texts["copies"].combine_chunks()
        keys, owners = column(pa.table({"hash": copies.flatten()}), "hash"), pc.list_parent_indices(copies).to_numpy()
        # Where a text's words are known, the rule alone judges a row.
        lacks_words = texts["words"].is_null().to_numpy()[owners]
        self._by_copy = _Equals(keys[lacks_words], owners[lacks_words])
        self._by_hash = _Equals(column(texts, "hash"), np.arange(len(texts)))

    def find(self, words: Words, rows: Array, most: int = _UNLIMITED, identities: Array | None = None) -> Array:
        """Sorted rows of: one of these documents, and a text of which it is a near copy.

        Args:
            words: The words of some documents.
            rows: Those of the documents to search.
            most: A document that has this many texts need not be given all the others that are like them.
            identities: The documents' hashes, if a document is also to match each text that has its hash.
        """
        words = Words(read_only(words.hashes), read_only(words.offsets))
        rows = read_only(rows.astype(np.int64))
        found = [np.empty((0, 2), np.int64)]
        found += [find_copies(search, words, rows, most) for search in self._searches]
        found += [find_by_sketch(search, words, rows) for search in self._sketch_searches]
        if len(self._by_words):
            found.append(self._by_words.pairs(*_short_texts(words, rows), most))
        if identities is not None:
            found.append(self._by_hash.pairs(rows, identities[rows], most))
        return self._distinct(found)

    def to_drop(self, words: Words, rows: Array, table: pa.Table) -> Array:
        """Do as `find`, with enough matches to drop each row. A row also matches a text that lists it as a copy.

        `table` has the columns that `row_keys` takes, for all the documents of `words`.
        """
        found = self.find(words, rows, ENOUGH_MATCHES, column(table, "identity"))
        if not len(self._by_copy):
            return found
        keys, owners = row_keys(table)
        is_wanted = np.isin(owners, rows)
        return self._distinct([found, self._by_copy.pairs(owners[is_wanted], keys[is_wanted], ENOUGH_MATCHES)])

    def _distinct(self, found: list[Array]) -> Array:
        pairs = np.concatenate(found)
        distinct = np.unique(pairs[:, 0] * len(self._texts) + pairs[:, 1])
        return np.column_stack(np.divmod(distinct, max(len(self._texts), 1)))

    def in_batch(self, batch: TextBatch) -> Array:
        """Do as `to_drop`, for all rows of a batch that have a text."""
        assert batch.words
        columns = {
            "identity": arrow(batch.identities, HASH_TYPE),
            "source": pa.repeat(batch.origin.source, len(batch.ids)),
            "id": pa.array(batch.ids, pa.string()),
        }
        if batch.source_hashes is not None:
            columns["source_hash"] = arrow(batch.source_hashes, HASH_TYPE)
        return self.to_drop(Words(*batch.words), np.flatnonzero(batch.text_bytes), pa.table(columns))

    def is_crowded(self, most: int) -> bool:
        """Whether more than `most` texts may be found by one run, or have the same words."""
        indexes = [search.keys for search in self._searches]
        return self._by_words.is_crowded(most) or any(np.diff(index.buckets).max() > most for index in indexes)


def common_texts(texts: pa.Table, most: int) -> Array:
    """Whether each text would slow a search, and has more than `most` near copies among the texts themselves.

    Such texts leave the index as soon as that is known, or many texts that are all alike would take quadratic time.
    """
    words, counts = words_in(texts), np.zeros(len(texts), np.int64)
    indexed, matcher = np.arange(len(texts)), Matcher(texts)
    start = 0
    while start < len(texts) and matcher.is_crowded(most // 2):
        stop = min(2 * start + most + 2, len(texts))
        rows, found = matcher.find(words, np.arange(start, stop)).T
        counts += np.bincount(indexed[found][indexed[found] != rows], minlength=len(texts))
        if (counts[indexed] > most).any():
            indexed = np.flatnonzero(counts <= most)
            matcher = Matcher(texts.take(indexed))
        start = stop
    return counts > most


class _Equals:
    """Finds the texts that have a given value."""

    def __init__(self, values: Array, texts: Array) -> None:
        order = np.argsort(values, kind="stable")
        self._values, self._texts = values[order], texts[order]

    def __len__(self) -> int:
        return len(self._values)

    def is_crowded(self, most: int) -> bool:
        return bool((self._values[most:] == self._values[:-most]).any())

    def pairs(self, rows: Array, values: Array, most: int) -> Array:
        starts = np.searchsorted(self._values, values)
        counts = np.minimum(np.searchsorted(self._values, values, "right") - starts, most)
        places = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        return np.column_stack([np.repeat(rows, counts), self._texts[places]])


@kernel
def run_lengths(texts: Words) -> Array:
    """The length of each text's runs, or 0 if it is too short to be looked for inside a document."""
    lengths = np.zeros(len(texts.offsets) - 1, np.int64)
    for text in range(len(lengths)):
        words = texts.hashes[texts.offsets[text] : texts.offsets[text + 1]]
        length = run_length(words)
        # A longer text always has enough counted words: it has one long run, or else many distinct words.
        if len(words) >= LONG_RUN or count_covered(first_places(runs_of(words, length))[1], length) >= LEAST_WORDS:
            lengths[text] = length
    return lengths


@kernel
def _short_texts(words: Words, rows: Array) -> tuple[Array, Array]:
    """Those of these rows that have words, but few enough to be too short, and the hash of the words of each."""
    short, hashes = np.empty(len(rows), np.int64), np.empty(len(rows), np.uint64)
    count = 0
    for row in rows:
        start = words.hashes[words.offsets[row] : min(words.offsets[row] + LONG_RUN, words.offsets[row + 1])]
        own = count_own(start)
        if 0 < own < LONG_RUN:
            short[count], hashes[count] = row, hash_of(start[:own])
            count += 1
    return short[:count], hashes[:count]
