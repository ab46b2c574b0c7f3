"""WeLT's words in scripts that are written without spaces. Each has its own library, from the extra `words`."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from importlib.util import find_spec

import numpy as np
import regex

from tokenmill.schemas.keys import Array
from tokenmill.tokenization.family import import_extra

Segmenter = Callable[[str], Iterable[str]]
_LIBRARIES = ("jieba", "fugashi", "unidic_lite", "pythainlp", "signwriting")


@cache
def _chinese() -> Segmenter:
    jieba = import_extra("jieba")
    jieba.setLogLevel("WARNING")
    cut: Segmenter = jieba.Tokenizer().cut
    return cut


@cache
def _japanese() -> Segmenter:
    # Named, since fugashi would prefer another dictionary if one is installed.
    folder = import_extra("unidic_lite").DICDIR
    tagger = import_extra("fugashi").GenericTagger(f'-r "{folder}/mecabrc" -d "{folder}"')
    return lambda text: [word.surface for word in tagger(text)]


@cache
def _thai() -> Segmenter:
    cut: Segmenter = import_extra("pythainlp.tokenize").word_tokenize
    return cut


@cache
def _sign_writing() -> Segmenter:
    sign = import_extra("signwriting.formats.swu").re_swu["sign"]
    return re.compile(f"(?:{sign})|.", re.DOTALL).findall


# Where a run starts, the first that fits takes as much as it can. SignWriting's symbols lie in plane 4.
_SCRIPTS = (
    ("\\p{scx=SignWriting}\U00040001-\U0004f480", _sign_writing),
    (r"\p{scx=Han}", _chinese),
    (r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}", _japanese),
    (r"\p{scx=Thai}", _thai),
)
_ANY = regex.compile(f"[{''.join(characters for characters, _ in _SCRIPTS)}]+")
_EACH = regex.compile("|".join(f"([{characters}]+)" for characters, _ in _SCRIPTS))
_GRAPHEME = regex.compile(r"\X")
# MeCab crashes on a long enough text, and the others slow down. Real runs end at punctuation long before this.
_LONGEST_RUN = 20_000


def are_installed() -> bool:
    return all(map(find_spec, _LIBRARIES))


@cache
def _characters() -> Array:
    table = np.zeros(sys.maxunicode + 1, bool)
    for run in _ANY.finditer(np.arange(0x50000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")):
        table[run.start() : run.end()] = True
    return table


def _runs(text: str) -> Iterator[tuple[int, int]]:
    """Where these scripts are. NumPy finds them many times faster than a regular expression does."""
    inside = _characters().take(np.frombuffer(text.encode("utf-32-le"), "<u4"))
    edges = iter(np.flatnonzero(np.diff(inside, prepend=False, append=False)).tolist())
    for start, stop in zip(edges, edges, strict=True):
        # A combining mark that these scripts share with others stays with the letter before it.
        if start and (grapheme := _GRAPHEME.match(text, start - 1)):
            start = grapheme.end()
        if start < stop:
            yield start, stop


def segmented(text: str) -> Iterator[tuple[str, list[str]]]:
    """Yield in turn a stretch of other scripts, and the words of these scripts that follow it. Either may be empty."""
    at = 0
    for start, stop in _runs(text):
        words: list[str] = []
        for run in _EACH.finditer(text, start, stop):
            segment, whole = _SCRIPTS[(run.lastindex or 1) - 1][1](), run[0]
            for piece in (whole[first : first + _LONGEST_RUN] for first in range(0, len(whole), _LONGEST_RUN)):
                found = list(filter(None, segment(piece)))
                words += found if "".join(found) == piece else [piece]
        yield text[at:start], words
        at = stop
    yield text[at:], []
