"""check-tokenizer: whether a tokenizer gives texts back byte for byte and, where it does not, why."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from tokenmill.tokenization.codec import PROBES, Codec

_WHITESPACE = "it changes, adds or drops whitespace"


def awkward_texts() -> list[str]:
    """The probes, whitespace in all places, and characters that between them use every byte that UTF-8 can."""
    leads = [*range(0x80, 0x800, 0x40), 0x800, *range(0x1000, 0x10000, 0x1000), *range(0x10000, 0x110000, 0x30000)]
    characters = map(chr, [*range(1, 0x100), *leads, *map(ord, "▁’ß中の한😀")])
    return [*PROBES, " a", "a ", "a  b", "a\n\nb", "a\r\nb", "Aa", *(f"a{character}b" for character in characters)]


@dataclass(frozen=True)
class Loss:
    cause: str
    texts: int
    before: str
    after: str


@dataclass(frozen=True)
class Diagnosis:
    texts: int
    text_bytes: int
    tokens: int
    lossy: int
    losses: list[Loss]
    """By the cause of each text's first difference, the most common first."""


def diagnose(codec: Codec, texts: list[str]) -> Diagnosis:
    """Encode and decode the texts, and group those that come back changed by the cause."""
    utf8 = list(map(str.encode, texts))
    ids, offsets = codec.encode_leniently(texts)
    _, exact = codec.measure(ids, offsets, utf8)
    counts: Counter[str] = Counter()
    examples: dict[str, tuple[str, str]] = {}
    for row, text in enumerate(texts):
        tokens = ids[offsets[row] : offsets[row + 1]]
        decoded = codec.decode(tokens)
        if exact[row] and decoded == utf8[row]:
            continue
        spelt = codec.without_prefix(codec.spell(tokens))
        back = (decoded if exact[row] or not codec.vocabulary.context_free else spelt).decode(errors="replace")
        at = next((i for i, (a, b) in enumerate(zip_longest(text, back)) if a != b), len(text))
        unknown = back[at : at + 2].lstrip().startswith("\ufffd") and np.any(tokens == codec.vocabulary.unknown_id)
        if not len(tokens) and (refusal := codec.refusal(text)):
            cause = "it refuses them, which stops a build"
            back = refusal
        elif exact[row]:
            cause = "its decoder changes text that the tokens spell, which fails verify --sources"
        else:
            cause = _cause(text[at:], back[at:], bool(unknown))
        counts[cause] += 1
        window = slice(max(at - 12, 0), at + 12)
        examples.setdefault(cause, (text[window], back[window] if len(tokens) else back))
    losses = [Loss(cause, count, *examples[cause]) for cause, count in counts.most_common()]
    return Diagnosis(len(texts), sum(map(len, utf8)), len(ids), counts.total(), losses)


def _cause(text: str, back: str, unknown: bool) -> str:
    """Why `back` differs from `text`, from their first characters on."""
    here = text[:1]
    there = back[:1]
    if unknown:
        return "it has no token for some characters, and writes its unknown token"
    if here == "▁" and there in " ":
        return "it reads ▁ (U+2581) as a space"
    if not here or here in " \t\r\n":
        return _WHITESPACE
    if there and here.lower()[0] == there:
        return "it lower-cases"
    for form in ("NFC", "NFD", "NFKC"):
        normal = unicodedata.normalize(form, text[:4])
        if normal[:1] != here and back[:2] == normal[:2]:
            return f"it applies Unicode normalization ({form})"
    if there == " " and (here.isspace() or back[1:2] in (here, here.lower())):
        return _WHITESPACE
    if there and unicodedata.normalize("NFD", here.lower())[0] == there:
        return "it strips accents"
    if back[:1] == text[1:2] or there == "\ufffd":
        return "it drops characters, in its normalizer or because it has no token for them"
    return "its normalizer replaces characters"
