"""Finding the documents that are near copies of given texts, exactly.

A document that holds 80% of a text's shingles lacks at most a fifth of them, so it has one of any fifth and one more.
Only those are indexed, and a document that has one is then compared with all of the text's shingles. They are the
text's rarest, so that the boilerplate which many texts share leads to no comparison.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.overlap.index import Index, holds, look_up, make_index, make_set, worth_looking_up
from tokenmill.overlap.shingles import FACTOR, flat_shingles, prefix_hashes, shingles_of
from tokenmill.overlap.words import Words
from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.keys import Array
from tokenmill.schemas.tables import column
from tokenmill.tokenization.accounting.kernel import kernel, read_only

# These numbers are part of the format.
LEAST_SHINGLES = 9
LEAST_PHRASE_WORDS = 8
_UNLIMITED = 2**62
# One match drops a document. A few more show which texts drop too many, and all of them could take quadratic time.
ENOUGH_MATCHES = 16


class _Texts(NamedTuple):
    shingles: Array
    offsets: Array
    words_hash: Array
    phrase_words: Array
    """For a text that must be found as a phrase its number of words, and for any other 0."""
    whole: Array
    """Whether it matches only a text with the same words."""


class Matcher:
    """An index of a table of TEXTS."""

    def __init__(self, texts: pa.Table) -> None:
        shingles, offsets = flat_shingles(texts)
        words, short = column(texts, "words"), np.diff(offsets) < LEAST_SHINGLES
        phrase = short & column(texts, "named") & (words >= LEAST_PHRASE_WORDS)
        self._texts = _Texts(
            *map(read_only, (shingles, offsets, column(texts, "words_hash"), words * phrase, short & ~phrase))
        )
        self._keys, self._owners, self._hits_needed = _choose_keys(self._texts, read_only(words))
        self._index = make_index(self._keys, self._owners)

    def find(self, words: Words, rows: Array, most: int = _UNLIMITED) -> Array:
        """Rows of: one of these documents, and a text of which it is a near copy. At most `most` for a document."""
        words, rows = Words(*map(read_only, words)), read_only(rows.astype(np.int64))
        if len(words.offsets):
            rows = read_only(worth_looking_up(self._index.bloom, *words, rows))
        return np.array(_find(self._index, self._texts, self._hits_needed, words, rows, most), np.int64).reshape(-1, 2)

    def in_batch(self, batch: TextBatch) -> Array:
        """`find` in all rows of a batch, for enough matches of each to drop it."""
        assert batch.words
        return self.find(Words(*batch.words), np.arange(len(batch.texts)), ENOUGH_MATCHES)

    def common(self, most: int) -> Array:
        """Texts that would slow a search, and have more than `most` near copies among the texts themselves.

        They leave the index as soon as that is known, or many texts that are all alike would take quadratic time.
        """
        counts, start = np.zeros(len(self._hits_needed), np.int64), 0
        while start < len(counts) and np.diff(self._index.starts).max(initial=0) > most // 4:
            rows = np.arange(start, start := min(2 * start + most + 2, len(counts)))
            pairs = self.find(Words(np.empty(0, np.uint32), np.empty(0, np.int64)), rows)
            counts += np.bincount(pairs[pairs[:, 0] != pairs[:, 1], 1], minlength=len(counts))
            if not (stays := counts[self._owners] <= most).all():
                self._keys, self._owners = self._keys[stays], self._owners[stays]
                self._index = make_index(self._keys, self._owners)
        return counts > most


@kernel
def _choose_keys(texts: _Texts, words: Array) -> tuple[Array, Array, Array]:
    """The shingles to index, the text of each, and for each text how many of its own a near copy must have."""
    shingles, offsets = texts.shingles, texts.offsets
    # Shingles that share a counter only seem more common than they are, which costs time and never a match.
    counters, places = np.zeros(len(shingles) + 1, np.int32), np.empty(len(shingles), np.int32)
    for at, shingle in enumerate(shingles):
        places[at] = (shingle >> np.uint64(32)) * np.uint64(len(counters)) >> np.uint64(32)
        counters[places[at]] += 1
    keys = np.empty(len(shingles) // 4 + len(words), np.uint64)
    owners, hits_needed, count = np.empty(len(keys), np.int32), np.zeros(len(words), np.int32), 0
    for text in range(len(words)):
        start, stop = offsets[text], offsets[text + 1]
        if texts.whole[text]:
            if words[text]:
                keys[count], owners[count], hits_needed[text] = ~texts.words_hash[text], text, 1
                count += 1
            continue
        may_lack, limit, rare = 0 if texts.phrase_words[text] else (stop - start) // 5, 2, 0
        while rare <= may_lack:
            limit, rare = 2 * limit, 0
            for at in range(start, stop):
                rare += counters[places[at]] <= limit
        # Where a text has rare shingles to spare, asking for more than one hit saves comparisons.
        wanted = min(rare, may_lack + 1 + ((stop - start) // 20 if limit == 4 else 0))
        hits_needed[text], end = wanted - may_lack, count + wanted
        for at in range(start, stop):
            if count < end and counters[places[at]] <= limit:
                keys[count], owners[count] = shingles[at], text
                count += 1
    return keys[:count], owners[:count], hits_needed


@kernel
def _has_phrase(prefix: Array, words: int, words_hash: Any) -> bool:
    factor, found = np.uint64(1), False
    for _ in range(words):
        factor *= np.uint64(FACTOR)
    for end in range(words, len(prefix)):
        found |= prefix[end] - prefix[end - words] * factor == words_hash
    return found


@kernel
def _find(index: Index, texts: _Texts, hits_needed: Array, words: Words, rows: Array, most: int) -> list[int]:
    """Row and text in turn, for each match. Without any words, the rows are those of the texts themselves."""
    seen = np.zeros(len(index.keys), np.int32)
    last_row, hits = np.zeros(len(hits_needed), np.int32), np.zeros(len(hits_needed), np.int32)
    pairs = [0]
    for row in rows:
        if len(words.offsets):
            prefix = prefix_hashes(words.hashes[words.offsets[row] : words.offsets[row + 1]])
            shingles = shingles_of(prefix)
        else:
            shingles = np.empty(texts.offsets[row + 1] - texts.offsets[row] + 1, np.uint64)
            for at in range(len(shingles) - 1):
                shingles[at] = texts.shingles[texts.offsets[row] + at]
            shingles[-1], prefix = ~texts.words_hash[row], shingles[:0]
        table, left = shingles[:0], most
        for key in look_up(index, shingles, seen, row + 1):
            for place in range(index.starts[key], index.starts[key + 1]):
                if not left:
                    break
                text = index.texts[place]
                hits[text], last_row[text] = hits[text] + 1 if last_row[text] == row + 1 else 1, row + 1
                if hits[text] != hits_needed[text]:
                    continue
                if texts.phrase_words[text]:
                    matches = _has_phrase(prefix, texts.phrase_words[text], texts.words_hash[text])
                elif texts.whole[text]:
                    matches = True
                else:
                    own = texts.shingles[texts.offsets[text] : texts.offsets[text + 1]]
                    table = table if len(table) else make_set(shingles)
                    matches = holds(table, own, len(own) - len(own) // 5)
                if matches:
                    pairs.append(row)
                    pairs.append(text)
                    left -= 1
    return pairs[1:]
