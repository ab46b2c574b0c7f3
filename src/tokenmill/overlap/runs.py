"""Runs of words as 64-bit hashes, and the rule that says when the runs that two texts share make a copy.

docs/reference/near-copies.md states the rule. A change to its numbers needs a new RULE_VERSION.
"""

from typing import Any

import numpy as np

from tokenmill.overlap.words import WORD_FACTOR
from tokenmill.schemas.keys import Array
from tokenmill.tokenization.accounting.kernel import kernel

FACTOR = 0x9E3779B97F4A7C15

# The words in a run. A short text has short runs, so that an edit costs it few words besides the edited one. A text of
# few distinct words has long runs, since short ones would be shared by chance.
SHORT_RUN, USUAL_RUN, LONG_RUN = 3, 5, 24
SHORT_TEXT_WORDS = 100
FEW_DISTINCT_WORDS, VERY_FEW_DISTINCT_WORDS = 32, 4

LEAST_WORDS = 8
"""The shortest text that is looked for inside a document."""
LEAST_PIECE_WORDS = 30
"""The shortest document that can be a copy of a piece of a text."""
WHOLE_UP_TO_WORDS = 10
"""A text of up to this many words must be there whole."""
SPREAD = 3
"""The shared runs must lie in a stretch of at most this many times the text's length."""

_WORD_FACTOR_INVERSE = pow(WORD_FACTOR, -1, 2**32)


@kernel
def power_of_factor(exponent: int) -> Any:
    power = np.uint64(1)
    for _ in range(exponent):
        power *= np.uint64(FACTOR)
    return power


@kernel
def hash_of(words: Array) -> Any:
    """The hash of all these words, as one run."""
    value = np.uint64(0)
    for word in words:
        value = (value + np.uint64(word)) * np.uint64(FACTOR)
    return value


@kernel
def rolled(run: Any, entering: Any, leaving: Any, power: Any) -> Any:
    """The hash of the next run. `power` is `power_of_factor` of the run's length."""
    return (run + (np.uint64(entering) - np.uint64(leaving) * power)) * np.uint64(FACTOR)


@kernel
def runs_of(words: Array, length: int) -> Array:
    """The hash of the run that starts at each word."""
    runs = np.empty(max(len(words) - length + 1, 0), np.uint64)
    if len(runs):
        run, power = hash_of(words[:length]), power_of_factor(length)
        runs[0] = run
        entering = words[length:]
        for at in range(len(entering)):
            run = rolled(run, entering[at], words[at], power)
            runs[at + 1] = run
    return runs


@kernel
def is_one_character(word: Any) -> bool:
    """Whether a word is one ASCII letter or digit. The hash of such a word is its code point times the factor."""
    return bool(np.uint32(word * _WORD_FACTOR_INVERSE) < 0x80)


@kernel
def run_length(words: Array) -> int:
    """The number of words in the runs by which a text is compared."""
    distinct = np.empty(FEW_DISTINCT_WORDS, np.uint32)
    count = 0
    all_are_characters = True
    for word in words:
        all_are_characters &= is_one_character(word)
        is_new = True
        for at in range(count):
            is_new &= distinct[at] != word
        if is_new and count == FEW_DISTINCT_WORDS:
            return SHORT_RUN if len(words) < SHORT_TEXT_WORDS else USUAL_RUN
        if is_new:
            distinct[count] = word
            count += 1
    if count <= VERY_FEW_DISTINCT_WORDS:
        return LONG_RUN
    if len(words) < LONG_RUN:
        return USUAL_RUN if all_are_characters or 4 * count <= 3 * len(words) else SHORT_RUN
    return LONG_RUN if all_are_characters or 2 * count <= len(words) else SHORT_RUN


@kernel
def words_needed(counted: int) -> int:
    """How many of a text's counted words a copy has: five sixths, and all of a very short text."""
    return max(counted - counted // 6, min(counted, WHOLE_UP_TO_WORDS))


@kernel
def words_needed_of_piece(counted: int) -> int:
    """How many of a piece's words its text has: nine tenths, since a small file may be mostly its licence."""
    return counted - counted // 10


@kernel
def _slot_of(table: Array, runs: Array, run: Any) -> Any:
    """The slot of a table from `first_places` that has this run, or else the empty one where it belongs."""
    last = np.uint64(len(table) - 1)
    slot = run >> np.uint64(32) & last
    while table[slot] and runs[table[slot] - np.uint32(1)] != run:
        slot = slot + np.uint64(1) & last
    return slot


@kernel
def first_places(runs: Array) -> tuple[Array, Array]:
    """An open hash table of where each run first occurs, counting from 1. Also whether each run is such a first."""
    size = 4
    while size < 3 * len(runs):
        size *= 2
    table = np.zeros(size, np.uint32)
    is_first = np.zeros(len(runs), np.bool_)
    for at in range(len(runs)):
        slot = _slot_of(table, runs, runs[at])
        if not table[slot]:
            table[slot] = at + 1
            is_first[at] = True
    return table, is_first


@kernel
def count_covered(is_chosen: Array, length: int) -> int:
    """How many words lie in the chosen runs."""
    covered = end = 0
    for at in range(len(is_chosen)):
        if is_chosen[at]:
            covered += at + length - max(at, end)
            end = at + length
    return covered


@kernel
def share_held(text: Array, other: Array, length: int) -> tuple[int, int]:
    """The most words of a text that lie in runs which one stretch of another has, and the text's counted words.

    A run that the text repeats counts only where it first occurs. Otherwise five zeros would cover a table of zeros.
    """
    runs = runs_of(text, length)
    table, is_first = first_places(runs)
    # For each run of the other text, where the text has it, counting from 1.
    places = runs_of(other, length)
    for at in range(len(places)):
        places[at] = table[_slot_of(table, runs, places[at])]

    runs_in_stretch = SPREAD * len(text) - length + 1
    times_found = np.zeros(len(runs) + 1, np.int32)
    runs_over_word = np.zeros(len(text), np.int32)
    covered = most = 0
    for at in range(len(places)):
        leaving = np.int64(places[at - runs_in_stretch]) if at >= runs_in_stretch else 0
        if leaving:
            times_found[leaving] -= 1
            if times_found[leaving] == 0:
                for word in range(leaving - 1, leaving - 1 + length):
                    runs_over_word[word] -= 1
                    covered -= runs_over_word[word] == 0
        entering = np.int64(places[at])
        if entering:
            times_found[entering] += 1
            if times_found[entering] == 1:
                for word in range(entering - 1, entering - 1 + length):
                    covered += runs_over_word[word] == 0
                    runs_over_word[word] += 1
                most = max(most, covered)
    return most, count_covered(is_first, length)


@kernel
def holds_text(document: Array, text: Array, length: int) -> bool:
    """Whether a stretch of a document holds most of a text."""
    held, counted = share_held(text, document, length)
    return counted >= LEAST_WORDS and held >= words_needed(counted)


@kernel
def is_piece_of(document: Array, text: Array, length: int) -> bool:
    """Whether a document is mostly a piece of a longer text, both with and without the runs that it repeats."""
    if len(document) >= len(text):
        return False
    held, counted = share_held(document, text, length)
    if counted < LEAST_PIECE_WORDS or held < words_needed_of_piece(counted):
        return False
    runs = runs_of(text, length)
    table, _ = first_places(runs)
    is_shared = np.array([table[_slot_of(table, runs, run)] != 0 for run in runs_of(document, length)])
    return count_covered(is_shared, length) >= words_needed_of_piece(len(document))
