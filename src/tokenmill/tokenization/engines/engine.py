"""Runs a tokenizer on gigatoken, and checks a sample of every batch against the tokenizer's own library."""

import random
import time
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import resources
from typing import Any

import msgspec
import numpy as np

from tokenmill.schemas.keys import Array
from tokenmill.tokenization.codec import Codec, Encoded, with_sizes
from tokenmill.tokenization.engines import from_json, from_ranks, from_sentence_piece
from tokenmill.tokenization.engines.form import SEPARATOR, Form
from tokenmill.tokenization.families.hugging_face import HuggingFaceTokenizer
from tokenmill.tokenization.families.sentence_piece import SentencePieceTokenizer
from tokenmill.tokenization.families.tik_token import TiktokenTokenizer

# Tokenizers are looked up by their exact class, since a subclass may encode in its own way.
_ALLOW_LIST: dict[type, Callable[[Any], Form | None]] = {
    HuggingFaceTokenizer: from_json.form_of,
    TiktokenTokenizer: from_ranks.form_of,
    SentencePieceTokenizer: from_sentence_piece.form_of,
}
# gigatoken caches every word for ever, and does not say how many it holds. But each new word takes time, so the cache
# grows by at most about 170 MB for each second of encoding. It is loaded afresh after this many seconds.
_CACHE_SECONDS = 3
# Each call costs as much as encoding about 400 bytes. So a group of at least this many texts is joined by SEPARATOR and
# encoded in a single call.
_MANY_TEXTS = 200
_SAMPLED_SHARE = 0.001
_SAMPLED_AT_LEAST = 2_000


def form_of(codec: Codec) -> Form | None:
    """The tokenizer as the fast engine runs it, or None if it is not on the allow-list."""
    convert = _ALLOW_LIST.get(type(codec.tokenizer))
    return convert(codec.tokenizer) if convert else None


@cache
def fast_engine(codec: Codec) -> "FastEngine | None":
    """The process's one fast engine for this tokenizer, or None if the tokenizer is not on the allow-list."""
    form = form_of(codec)
    return FastEngine(codec, form) if form else None


class FastEngine:
    """Gives the same ids as `codec.encode`, faster.

    A text for which gigatoken might give other ids goes to the tokenizer's own library.
    """

    name = "gigatoken"

    def __init__(self, codec: Codec, form: Form) -> None:
        self._codec = codec
        self._form = form
        self.characters = _stable_characters().copy()
        """For each code point, whether gigatoken may encode a text that contains it."""
        self.characters[list(map(ord, form.declines))] = False
        self._load()

    def _load(self) -> None:
        import gigatoken

        backend = gigatoken.Tokenizer.from_json(self._form.definition).backend
        self._encode = backend.encode
        self._separator = backend.vocab_size - 1
        self._seconds = 0.0

    def encode(self, texts: list[bytes]) -> tuple[Array, Array]:
        """Encode texts of UTF-8, with the results and errors of `Codec.encode`."""
        return self._codec.encode_with(self._encode_group, texts)

    def _encode_group(self, texts: list[bytes]) -> Encoded:
        if self._seconds > _CACHE_SECONDS:
            self._load()
        if not self.takes(b"\n".join(texts)):
            return with_sizes(self._encode_apart(texts))
        prepared = self._prepared(texts)
        if len(texts) < _MANY_TEXTS:
            return with_sizes(self._run(prepared))
        (ids,) = self._run([SEPARATOR.encode().join(prepared)])
        is_text = ids != self._separator
        return [ids[is_text]], (np.diff(np.flatnonzero(~is_text), prepend=-1, append=len(ids)) - 1).tolist()

    def _encode_apart(self, texts: list[bytes]) -> list[Sequence[int] | Array]:
        """Encode each text with gigatoken if `takes` allows that, and otherwise with the tokenizer's own library."""
        taken = list(map(self.takes, texts))
        ours = iter(self._run(self._prepared([text for text, take in zip(texts, taken, strict=True) if take])))
        others = [text.decode() for text, take in zip(texts, taken, strict=True) if not take]
        theirs = iter(self._codec.tokenizer.encode(others))
        return [next(ours if take else theirs) for take in taken]

    def _prepared(self, texts: list[bytes]) -> list[bytes]:
        return list(map(self._form.prepare, texts)) if self._form.prepare else texts

    def _run(self, prepared: list[bytes]) -> list[Array]:
        started = time.thread_time()
        encoded = list(map(self._encode, prepared))
        self._seconds += time.thread_time() - started
        return encoded

    def takes(self, text: bytes) -> bool:
        """Whether gigatoken is known to give the same ids for this text as the tokenizer's own library."""
        if text.isascii():
            return True
        data = np.frombuffer(text, np.uint8)
        wanted = data > 127
        if self._form.only_nfc:  # A mark may combine with the ASCII letter before it.
            wanted[:-1] |= wanted[1:]
        rest = data[wanted].tobytes().decode()
        if self._form.only_nfc and not unicodedata.is_normalized("NFC", rest):
            return False
        return bool(self.characters.take(np.frombuffer(rest.encode("utf-32-le"), "<u4")).all())

    def first_difference(self, texts: list[str]) -> int | None:
        """Encode a sample of the texts both ways, and return the index of one whose ids differ, if there is one."""
        sample = dict(_sample(texts))
        excerpts = list(sample.values())
        ours = self.encode([text.encode() for text in excerpts])
        theirs = self._codec.encode(excerpts)
        pairs = zip(sample, *(np.split(ids, offsets[1:-1]) for ids, offsets in (ours, theirs)), strict=False)
        return next((row for row, fast, reference in pairs if not np.array_equal(fast, reference)), None)


def _sample(texts: list[str]) -> Iterator[tuple[int, str]]:
    """Yield a sample of the texts, each with its index. The same texts always give the same sample.

    The sample has a limited number of characters, so a text that would exceed the limit is cut to an excerpt.
    """
    total = sum(map(len, texts))
    chooser = random.Random(total)
    left = max(int(total * _SAMPLED_SHARE), _SAMPLED_AT_LEAST)
    rows = [row for row, text in enumerate(texts) if text]
    for row in chooser.sample(rows, min(len(rows), left)):
        start = chooser.randint(0, max(len(texts[row]) - left, 0))
        yield row, texts[row][start : start + left]
        if (left := left - len(texts[row])) <= 0:
            return


@cache
def _stable_characters() -> Array:
    """For each code point, whether it has had the same category since Unicode 14. Libraries disagree on the others."""
    stable = np.zeros(0x110000, bool)
    for first, last in msgspec.json.decode(resources.files(__package__).joinpath("stable.json").read_bytes()):
        stable[first : last + 1] = True
    return stable
