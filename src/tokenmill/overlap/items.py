"""Turns a benchmark's items into the texts that are looked for.

A question alone is a leak. One that is too short or too common to identify its item counts only with its answers, so
it is looked for in each of the usual ways of writing those after it.
"""

from collections.abc import Sequence
from string import ascii_uppercase

import numpy as np

from tokenmill.overlap.item_fields import Item
from tokenmill.overlap.runs import LEAST_WORDS, first_places, is_one_character, runs_of, words_needed
from tokenmill.overlap.words import Words, words_of
from tokenmill.schemas import ragged
from tokenmill.schemas.keys import Array
from tokenmill.tokenization.accounting.kernel import kernel, read_only

# A phrase is a run of this many words. It is common if this many distinct items of a benchmark have it.
PHRASE_WORDS = 4
COMMON_ITEMS = 8


def texts_to_look_for(items: Sequence[Item]) -> tuple[list[str], Words, Array]:
    """The texts of one benchmark's items, their words, and the number of each one's item.

    Every item with a question has a text. If none identifies it, that text has no words, and matches only itself.
    """
    common = _common_phrases(items)
    forms_of_items = [[*item.questions, *_docstrings(item.questions)] for item in items]
    texts = [form for forms in forms_of_items for form in forms]
    owners = [number for number, forms in enumerate(forms_of_items) for _ in forms]
    words = _words(texts)
    starts, stops = _identifying_parts(words, common)

    with_answers, their_owners = [], []
    for text in np.flatnonzero(starts == stops).tolist():
        questions, answers = items[owners[text]]
        if answers:
            forms = _with_answers(texts[text], answers)
            with_answers += forms
            their_owners += [owners[text]] * len(forms)
        elif questions == [texts[text]]:
            # The user has listed this text and nothing else, so it is looked for as it is.
            starts[text], stops[text] = words.offsets[text], words.offsets[text + 1]
    more_words = _words(with_answers)
    more_starts, more_stops = _identifying_parts(more_words, common)

    texts, all_owners = texts + with_answers, np.array(owners + their_owners, np.int64)
    counts = np.concatenate([stops - starts, more_stops - more_starts])
    hashes = np.concatenate([_joined(words, starts, stops), _joined(more_words, more_starts, more_stops)])
    # A question that identifies nothing is left out, since a document that is only that question is no leak.
    is_kept = counts > 0
    is_unidentified = np.bincount(all_owners, is_kept, len(items)) == 0
    last_texts = np.zeros(len(items), np.int64)
    np.maximum.at(last_texts, all_owners, np.arange(len(texts)))
    is_kept[last_texts[np.intersect1d(np.flatnonzero(is_unidentified), all_owners)]] = True
    kept = np.flatnonzero(is_kept)
    return [texts[text] for text in kept], Words(hashes, ragged.offsets_of(counts[kept])), all_owners[kept]


def _docstrings(questions: list[str]) -> list[str]:
    """The docstrings that these questions end in. In a coding task, the code before it is often left out or changed."""
    found = []
    for question in questions:
        for quotes in ('"""', "'''"):
            pieces = question.rsplit(quotes, 2)
            if len(pieces) == 3 and not pieces[2].strip():
                found.append(pieces[1])
    return found


def _words(texts: list[str]) -> Words:
    hashes, offsets = words_of([text.encode(errors="replace") for text in texts])
    return Words(read_only(hashes), read_only(offsets))


def _joined(words: Words, starts: Array, stops: Array) -> Array:
    return ragged.take(words.hashes, starts, stops - starts)


def _with_answers(question: str, answers: list[str]) -> list[str]:
    """A question with each answer, and with the list of them all. It is not known here which choice is right."""
    endings = []
    for answer in answers:
        endings += [answer, f"Answer: {answer}", f"The answer is {answer}"]
    if len(answers) > 1:
        lettered = [f"{letter}. {answer}" for letter, answer in zip(ascii_uppercase, answers, strict=False)]
        numbered = [f"({number}) {answer}" for number, answer in enumerate(answers, 1)]
        endings += [f"Answer: {answer}" for answer in lettered]
        endings += ["\n".join(answers), "\n".join(lettered), "\n".join(numbered)]
    return [f"{question}\n{ending}" for ending in dict.fromkeys(endings)]


def _common_phrases(items: Sequence[Item]) -> Array:
    """The sorted hashes of the phrases that many distinct items have."""
    texts = {"\n".join([*item.questions, *item.answers]) for item in items}
    phrases = _distinct_phrases(_words(list(texts)))
    phrases.sort()
    later = phrases[COMMON_ITEMS - 1 :]
    return np.unique(later[later == phrases[: len(later)]])


@kernel
def _distinct_phrases(texts: Words) -> Array:
    phrases, count = np.empty(len(texts.hashes), np.uint64), 0
    for text in range(len(texts.offsets) - 1):
        own = runs_of(texts.hashes[texts.offsets[text] : texts.offsets[text + 1]], PHRASE_WORDS)
        _, is_first = first_places(own)
        for at in range(len(own)):
            phrases[count] = own[at]
            count += is_first[at]
    return phrases[:count]


@kernel
def _identifying_parts(texts: Words, common: Array) -> tuple[Array, Array]:
    """Where the words start and stop by which each text is identified. They are none if it is too short or too common.

    A text is too common if a copy could consist of its common phrases and single characters alone. Such a text may
    still be identified by what is left without those at its ends, such as an instruction that every item has.
    """
    starts, stops = texts.offsets[:-1].copy(), texts.offsets[1:].copy()
    for text in range(len(starts)):
        words = texts.hashes[starts[text] : stops[text]]
        is_own = np.array([not is_one_character(word) for word in words], np.bool_)
        for at, phrase in enumerate(runs_of(words, PHRASE_WORDS)):
            place = np.searchsorted(common, phrase)
            if place < len(common) and common[place] == phrase:
                is_own[at : at + PHRASE_WORDS] = False
        own = np.flatnonzero(is_own)
        if len(own) and len(words) - len(own) >= words_needed(len(words)):
            starts[text], stops[text] = starts[text] + own[0], starts[text] + own[-1] + 1
        count = stops[text] - starts[text]
        if count < LEAST_WORDS or count - len(own) >= words_needed(count):
            stops[text] = starts[text]
    return starts, stops
