"""The exact search for the near copies of texts that have one length of run.

A copy lacks at most a sixth of a text's words. So if we choose more than a sixth of them, every copy has a run over
one of the chosen words, and the more we choose, the more such runs it must have. We choose the words whose runs are
rarest, so that boilerplate leads to no comparison. Only a document with enough of those runs is compared with the text.
"""

from typing import Any, NamedTuple

import numpy as np

from tokenmill.overlap.index import Index, entry_of, likely_runs, look_up, make_index, may_have, slot_of, text_mask_for
from tokenmill.overlap.runs import (
    LEAST_PIECE_WORDS,
    SHORT_TEXT_WORDS,
    SPREAD,
    count_covered,
    first_places,
    hash_of,
    holds_text,
    is_piece_of,
    power_of_factor,
    rolled,
    runs_of,
    words_needed,
    words_needed_of_piece,
)
from tokenmill.overlap.words import Words, count_own
from tokenmill.schemas.keys import Array
from tokenmill.tokenization.accounting.kernel import kernel

# How many texts may have a run that is rare, and one that is still cheap to look for. More make it crowded.
_RARE, _CHEAP, _CROWDED = 1, 32, 64
_BLOCK_WORDS = 4096

# What the search knows of a text in the document that it is in. Places count on through all documents of one call.
_PROGRESS = np.dtype(
    [("last_place", np.int64), ("checked_until", np.int64), ("last_entry", np.uint32), ("hits", np.int32)], align=True
)


class Search(NamedTuple):
    length: int
    """The words in a run."""
    texts: Words
    """All the matcher's texts, of which the indexes have only some."""
    keys: Index
    """The runs over each text's chosen words."""
    hits_needed: Array
    """For each text, how many of its keys a document that holds it has at least."""
    every_run: Index
    """All runs of the texts that are long enough to have pieces."""
    longest: int


def make_search(texts: Words, numbers: Array, length: int) -> Search:
    """A search for the texts with these numbers."""
    text_mask = text_mask_for(len(texts.offsets))
    keys, every_run, hits_needed = _entries(texts, numbers, length, text_mask)
    longest = int(np.diff(texts.offsets)[numbers].max())
    return Search(length, texts, make_index(keys, text_mask), hits_needed, make_index(every_run, text_mask), longest)


def find_copies(search: Search, words: Words, rows: Array, most: int) -> Array:
    """Rows of: a document and a text of which it is a near copy.

    Once a document has `most` texts, the runs that very many texts share are passed over. Texts that are all alike
    would otherwise take quadratic time.
    """
    progress = np.zeros(len(search.hits_needed), _PROGRESS)
    pairs = [*_find_holders(search, words, rows, most, progress), *_find_pieces(search, words, rows, most)]
    return np.array(pairs, np.int64).reshape(-1, 2)


@kernel
def _text(texts: Words, number: Any) -> Array:
    return texts.hashes[texts.offsets[number] : texts.offsets[number + 1]]


@kernel
def _count_up_to(costs: Array, limit: int) -> int:
    count = 0
    for word in range(len(costs)):
        count += (costs[word] > 0) & (costs[word] <= limit)
    return count


@kernel
def _choose_keys(costs: Array, is_first: Array, length: int, texts: int, is_piece: bool) -> tuple[Array, int]:
    """Which runs of a text to look for, and how many of those a copy has at least.

    `costs` says how many of the `texts` have each run.
    """
    counted = count_covered(is_first, length)
    may_lack = counted - (words_needed_of_piece(counted) if is_piece else words_needed(counted))
    # A word costs as much as the dearest run over it. One that is not counted has no such run, and stays at 0.
    word_costs = np.zeros(len(costs) + length - 1, np.uint32)
    run_costs = np.where(is_first, np.maximum(costs, np.uint32(1)), np.uint32(0))
    for shift in range(length):
        shifted = word_costs[shift:]
        for at in range(len(run_costs)):
            shifted[at] = max(shifted[at], run_costs[at])

    # Asking for more than one hit saves comparisons, so more words are chosen than needed, as long as they are cheap.
    spare = counted // 2 + length if counted < SHORT_TEXT_WORDS else SHORT_TEXT_WORDS // 2 + counted // 16
    wanted = min(may_lack + 1 + spare, counted)
    limit = _RARE
    while limit < _CHEAP and _count_up_to(word_costs, limit) < wanted:
        limit *= 2
    while _count_up_to(word_costs, limit) <= may_lack:
        limit *= 2
    if limit > max(_CROWDED, texts // 4):
        # The texts are all alike, and a document should get its matches from its first hit.
        wanted = may_lack + 1

    is_key = np.zeros(len(costs), np.bool_)
    # Related documents often start and end alike, so the words are chosen from the middle.
    to_skip = max(_count_up_to(word_costs, limit) - wanted, 0) // 2
    chosen = marked = 0
    for word in range(len(word_costs)):
        if 0 < word_costs[word] <= limit:
            to_skip -= 1
            if to_skip >= 0:
                continue
            for at in range(max(word - length + 1, marked), min(word + 1, len(costs))):
                is_key[at] = is_first[at]
            marked = word + 1
            chosen += 1
            if chosen == wanted:
                break
    return is_key, (chosen - may_lack + length - 1) // length


@kernel
def _entries(texts: Words, numbers: Array, length: int, text_mask: Any) -> tuple[Array, Array, Array]:
    """The entries of a Search's two indexes, and its `hits_needed`."""
    total = 0
    for number in numbers:
        total += len(_text(texts, number))
    # Runs that share a counter only seem more common than they are, which costs time and never a match.
    counters = np.zeros(total + 1, np.uint16)
    is_first = np.empty(total, np.bool_)
    start = 0
    for number in numbers:
        runs = runs_of(_text(texts, number), length)
        _, own_is_first = first_places(runs)
        for at in range(len(runs)):
            slot = slot_of(runs[at], len(counters))
            counters[slot] = min(counters[slot] + own_is_first[at], 0xFFFF)
            is_first[start + at] = own_is_first[at]
        start += len(runs)

    keys, every_run = np.empty(total, np.uint64), np.empty(total, np.uint64)
    hits_needed = np.zeros(len(texts.offsets) - 1, np.int32)
    start = key_count = run_count = 0
    for number in numbers:
        text = _text(texts, number)
        runs = runs_of(text, length)
        own_is_first = is_first[start : start + len(runs)]
        start += len(runs)
        costs = np.empty(len(runs), np.uint32)
        for at in range(len(runs)):
            costs[at] = counters[slot_of(runs[at], len(counters))]
        is_key, hits_needed[number] = _choose_keys(costs, own_is_first, length, len(numbers), False)
        for at in range(len(runs)):
            keys[key_count] = every_run[run_count] = entry_of(runs[at], number, text_mask)
            key_count += is_key[at]
            run_count += own_is_first[at] and len(text) > LEAST_PIECE_WORDS
    return keys[:key_count], every_run[:run_count], hits_needed


@kernel
def _find_holders(search: Search, words: Words, rows: Array, most: int, progress: Array) -> list[tuple[Any, Any]]:
    """Each of these documents that holds most of a text, with that text."""
    length, keys, hits_needed, text_offsets = search.length, search.keys, search.hits_needed, search.texts.offsets
    entries, text_mask = keys.entries, keys.text_mask
    places, runs = np.empty(_BLOCK_WORDS + 1, np.int64), np.empty(_BLOCK_WORDS + 1, np.uint64)
    starts, stops = np.empty(_BLOCK_WORDS, np.int64), np.empty(_BLOCK_WORDS, np.int64)
    pairs = []
    end = 1
    for row in rows:
        document = words.hashes[words.offsets[row] : words.offsets[row + 1]]
        base, end = end, end + len(document)
        left = most
        for block in range(0, len(document), _BLOCK_WORDS):
            count = likely_runs(keys.bloom, document[block : block + _BLOCK_WORDS + length - 1], length, places, runs)
            if count:
                look_up(keys, runs[:count], starts, stops)
            for hit in range(count):
                at = block + places[hit]
                for entry in range(starts[hit], stops[hit]):
                    if left <= 0 and stops[hit] - starts[hit] > _CROWDED:
                        break
                    number = np.int64(entries[entry] & text_mask)
                    stretch = SPREAD * (text_offsets[number + 1] - text_offsets[number])
                    own = progress[number]
                    # Hits are counted for as long as each is in reach of the one before, and is another run than it.
                    if own.last_place < max(base, base + at - stretch):
                        own.hits = 1
                    elif own.last_entry != entry:
                        own.hits += 1
                    own.last_place, own.last_entry = base + at, entry
                    if own.hits < hits_needed[number] or base + at < own.checked_until:
                        continue
                    # This comparison also covers every stretch that a hit among the next `stretch` words can be in.
                    own.checked_until = min(base + at + stretch, end)
                    around = document[max(at - stretch, 0) : at + 2 * stretch]
                    if holds_text(around, _text(search.texts, number), length):
                        own.checked_until = end
                        pairs.append((row, number))
                        left -= 1
    return pairs


@kernel
def _may_be_piece(bloom: Array, document: Array, length: int) -> bool:
    """Whether enough of a document's words lie in runs that a filter does not rule out. Most documents fail early."""
    may_lack = len(document) - words_needed_of_piece(len(document))
    run, power = hash_of(document[:length]), power_of_factor(length)
    covered_until = length if may_have(bloom, run) else 0
    lacking = np.int64(covered_until == 0)
    entering = document[length:]
    for at in range(len(entering)):
        run = rolled(run, entering[at], document[at], power)
        covered_until = max(covered_until, (at + 1 + length) * may_have(bloom, run))
        lacking += at + 1 >= covered_until
        if lacking > may_lack:
            return False
    return True


@kernel
def _find_pieces(search: Search, words: Words, rows: Array, most: int) -> list[tuple[Any, Any]]:
    """Each of these documents that is mostly a piece of a text, with that text. Here the document's keys are chosen."""
    length, index = search.length, search.every_run
    last_row = np.full(len(search.hits_needed), -1)
    hits = np.zeros(len(search.hits_needed), np.int32)
    pairs = []
    for row in rows:
        document = words.hashes[words.offsets[row] : words.offsets[row + 1]]
        document = document[: count_own(document[: search.longest])]
        if not LEAST_PIECE_WORDS <= len(document) < search.longest or not _may_be_piece(index.bloom, document, length):
            continue
        runs = runs_of(document, length)
        _, is_first = first_places(runs)
        starts, stops = np.empty(len(runs), np.int64), np.empty(len(runs), np.int64)
        look_up(index, runs, starts, stops)
        is_key, hits_needed = _choose_keys((stops - starts).astype(np.uint32), is_first, length, len(hits), True)
        left = most
        for at in np.flatnonzero(is_key):
            for entry in range(starts[at], stops[at]):
                if left <= 0 and stops[at] - starts[at] > _CROWDED:
                    break
                number = np.int64(index.entries[entry] & index.text_mask)
                hits[number] = hits[number] + 1 if last_row[number] == row else 1
                last_row[number] = row
                if hits[number] == hits_needed and is_piece_of(document, _text(search.texts, number), length):
                    pairs.append((row, number))
                    left -= 1
    return pairs
