"""Cuts texts into words of a bounded size, by a rule that a dataset pins."""

import hashlib
import pkgutil
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from tokenmill.schemas import ragged
from tokenmill.schemas.errors import InputError, JobError, UsageError
from tokenmill.schemas.keys import Array
from tokenmill.schemas.tokenizer_entry import WordsEntry
from tokenmill.tokenization.codec import PROBES
from tokenmill.tokenization.interface import WordRule
from tokenmill.tokenization.word_streams import segmenters
from tokenmill.tokenization.word_streams.spaces import cut_long_words, mark_words, word_lengths

WELT, SPACES = "welt", "spaces"
# Texts are joined for one call of the kernels, up to about this many bytes.
_GROUP_BYTES = 1 << 18
_SCRIPT_PROBES = ("我们在河边的磨坊里磨面粉。", "わたしは川のそばで小麦をひきます", "โรงสีอยู่ริมแม่น้ำ")


class WordSplitter:
    """Finds words of at most `most` bytes by the named rule."""

    def __init__(self, rule: str, most: int) -> None:
        self._rule, self._most = rule, most
        self._mark: Callable[[str, Array], None] | None = None
        if rule == WELT:
            if not segmenters.are_installed():
                raise UsageError("the word rule welt needs its segmenters. Install: pip install 'tokenmill[words]'")
            self._mark = _mark_scripts
        elif rule != SPACES:
            self._own, self._mark = _load(rule), self._mark_own

    def lengths(self, texts: Sequence[str], utf8: Sequence[bytes]) -> tuple[Array, Array]:
        """Each word's length in bytes, with a 1 for the BOS before each text's, and the offsets of the texts' words."""
        offsets = ragged.offsets_of(list(map(len, utf8)))
        # Pages that are never written take no memory.
        lengths, word_offsets = np.empty(offsets[-1] + len(utf8) + 1, np.uint8), np.zeros(len(utf8) + 1, np.int64)
        edges = [0, *(np.flatnonzero(np.diff(offsets[:-1] // _GROUP_BYTES)) + 1), len(utf8)]
        for first, stop in pairwise(edges):
            joined, own = b"".join(utf8[first:stop]), offsets[first : stop + 1] - offsets[first]
            starts = np.empty(len(joined), bool)
            mark_words(np.frombuffer(joined, np.uint8), own, starts)
            for at, text in enumerate(texts[first:stop] if self._mark else ()):
                if self._mark and text and not (self._rule == WELT and text.isascii()):
                    self._mark(text, starts[own[at] : own[at + 1]])
            cut_long_words(joined, starts, self._most)
            word_lengths(starts, own, lengths, word_offsets[first : stop + 1])
        return lengths[: word_offsets[-1]], word_offsets

    def _mark_own(self, text: str, starts: Array) -> None:
        try:
            words = list(filter(None, self._own.split(text)))
            is_whole = "".join(words) == text
        except Exception as error:  # A user's code can raise anything.
            raise InputError(f"{self._rule} fails on {text[:60]!r} with {type(error).__name__}: {error}") from error
        if not is_whole:
            raise InputError(f"the words that {self._rule} gives for {text[:60]!r} do not join to that text.")
        starts[:] = False
        starts[ragged.offsets_of([len(word.encode()) for word in words])[:-1]] = True

    @property
    def probe_digest(self) -> str:
        probes = [*PROBES, *_SCRIPT_PROBES]
        return hashlib.sha256(self.lengths(probes, [text.encode() for text in probes])[0].tobytes()).hexdigest()


def _mark_scripts(text: str, starts: Array) -> None:
    stretches = list(segmenters.segmented(text))
    if len(stretches) == 1:
        return
    pieces = [piece.encode() for other, words in stretches for piece in (other, *words)]
    offsets = ragged.offsets_of(list(map(len, pieces)))
    # A segmenter's word holds no whitespace or control character, so as a piece by itself it stays one word.
    mark_words(np.frombuffer(b"".join(pieces), np.uint8), offsets, starts)


def _load(rule: str) -> WordRule:
    if not rule.startswith("python:"):
        raise UsageError(f'"{rule}" is not a word rule. Give {WELT}, {SPACES} or python:MODULE:CLASS.')
    try:
        found = pkgutil.resolve_name(rule.removeprefix("python:"))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"{rule} does not load: {error}. Install it, or put its folder on PYTHONPATH.") from None
    # The name may come from a dataset that someone else made, so nothing but a rule is ever called.
    if not (isinstance(found, type) and hasattr(found, "split")):
        raise InputError(f"{rule} is not a class with a split method. Give python:MODULE:CLASS.")
    own: WordRule = found()
    return own


def pin_words(most: int, rule: str | None) -> WordsEntry:
    """The manifest's entry. By default the rule is WeLT's, with its segmenters if they are installed."""
    rule = rule or (WELT if segmenters.are_installed() else SPACES)
    return WordsEntry(max_bytes=most, rule=rule, probe_digest=WordSplitter(rule, most).probe_digest)


@cache
def splitter_of(entry: WordsEntry) -> WordSplitter:
    """The process's one splitter for a dataset. Raises a JobError if it cuts differently from the dataset's."""
    splitter = WordSplitter(entry.rule, entry.max_bytes)
    if splitter.probe_digest != entry.probe_digest:
        raise JobError(
            f"the word rule {entry.rule} cuts the probe texts differently here than where this dataset was started, "
            "and a dataset never mixes two behaviours. Install the code and the library versions that it had there."
        )
    return splitter
