"""Refuses texts that are within --max-document-bytes, but that the tokenizer would need too much memory for."""

import unicodedata
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

# For each Unicode normalization, a character that it expands most: to 11 and to 3 times its size.
_EXPANDING: dict[Literal["NFKC", "NFC"], str] = {"NFKC": "\ufdfa", "NFC": "\U0001d160"}
_MAX_EXPANSION = 11
_CHUNK_CHARACTERS = 1 << 17


class Costs(NamedTuple):
    """How many times the usual memory a tokenizer needs for a byte of any text, and for a byte of one long word."""

    text: int = 1
    word: int = 1


class SizeLimit:
    """Applies the limit to a text's size after normalization, multiplied by the tokenizer's `Costs`."""

    def __init__(self, spell_texts: Callable[[list[str]], list[bytes]], costs: Costs) -> None:
        applied = (
            form
            for form, character in _EXPANDING.items()
            if len(set(spell_texts([character, unicodedata.normalize(form, character)]))) == 1
        )
        self._form, self._costs = next(applied, None), costs

    def refusals(self, texts: list[str], utf8: list[bytes], limit: int) -> Iterator[tuple[int, str]]:
        """The index of each text that costs too much, with the cause and the cure."""
        sizes = np.fromiter(map(len, utf8), np.int64, len(utf8))
        for row in np.flatnonzero(sizes * _MAX_EXPANSION * self._costs.text > limit).tolist():
            size = self._normalized_size(texts[row], utf8[row])
            found = f"has {size:,} bytes" + " as the tokenizer normalizes it" * (size != len(utf8[row]))
            if size > limit:
                cause = f"{found}, which is over the limit of {limit:,} bytes for one document."
                yield row, f"{cause} Raise --max-document-bytes."
            elif size * (cost := self._costs.text) > limit:
                cause = f"{found}. tokenizers 0.2x needs {cost} times the memory, so its limit for one document is"
                cure = f"Install tokenizers 1.x, or raise --max-document-bytes to {size * cost:,}."
                yield row, f"{cause} {limit // cost:,} bytes. {cure}"
            elif (cost := self._costs.word) > 1 and (word := _longest_word(utf8[row])) * cost > limit:
                cause = f"has a word of {word:,} bytes, and a Unigram tokenizer's limit for one word is"
                yield row, f"{cause} {limit // cost:,} bytes. Raise --max-document-bytes to {word * cost:,}."

    def _normalized_size(self, text: str, utf8: bytes) -> int:
        if self._form is None:
            return len(utf8)
        chunks = (text[start : start + _CHUNK_CHARACTERS] for start in range(0, len(text), _CHUNK_CHARACTERS))
        return sum(len(unicodedata.normalize(self._form, chunk).encode()) for chunk in chunks)


def _longest_word(utf8: bytes) -> int:
    data = np.frombuffer(utf8, np.uint8)
    breaks = np.flatnonzero((data == ord(" ")) | (data == ord("\n")))
    return int(np.diff(breaks, prepend=-1, append=len(data)).max()) - 1
