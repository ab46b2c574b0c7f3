"""WeLT's words in scripts that are written without spaces. Each script has its own library, from the extra `words`.

A library is loaded only when a text has its script, and must then cut some sample runs as recorded here. So the rule
gives the same words on every machine, or stops.
"""

import importlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import regex

from tokenmill.schemas.errors import JobError, UsageError
from tokenmill.schemas.keys import Array

Segmenter = Callable[[str], Iterable[str]]


def _chinese() -> Segmenter:
    jieba = importlib.import_module("jieba")
    jieba.setLogLevel("WARNING")
    cut: Segmenter = jieba.Tokenizer().cut
    return cut


def _japanese() -> Segmenter:
    # The dictionary is named, since fugashi would prefer another one if it is installed.
    folder = importlib.import_module("unidic_lite").DICDIR
    tagger = importlib.import_module("fugashi").GenericTagger(f'-r "{folder}/mecabrc" -d "{folder}"')
    return lambda text: [word.surface for word in tagger(text)]


def _thai() -> Segmenter:
    cut: Segmenter = importlib.import_module("pythainlp.tokenize").word_tokenize
    return cut


def _sign_writing() -> Segmenter:
    sign = importlib.import_module("signwriting.formats.swu").re_swu["sign"]
    return re.compile(f"(?:{sign})|.", re.DOTALL).findall


@dataclass(frozen=True, kw_only=True)
class Script:
    """A script that is written without spaces, and the library that finds its words."""

    name: str
    characters: str
    """The inside of a character class that matches the script."""
    load: Callable[[], Segmenter]
    packages: str
    """What pip has to install, at the versions that gave the samples."""
    samples: tuple[str, ...]
    """Runs of the script, with a space between their words. They include every run in a word rule's probe texts."""


# Where a run starts, the first script that fits takes as much as it can.
_SCRIPTS = (
    Script(
        name="SignWriting",
        characters="\\p{scx=SignWriting}\U00040001-\U0004f480",  # Its symbols lie in plane 4.
        load=_sign_writing,
        packages="signwriting==0.1.19",
        samples=("\U0001d803\U0001d91f\U0001d929\U00040c01\U0001d8f3\U0001d8f5 \U0001d803",),
    ),
    Script(
        name="Chinese",
        characters=r"\p{scx=Han}",
        load=_chinese,
        packages="jieba==0.42.1",
        samples=("日本 語", "我们 在 河边 的 磨坊 里 磨 面粉 。"),
    ),
    Script(
        name="Japanese",
        characters=r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}",
        load=_japanese,
        packages="fugashi==1.5.2 unidic-lite==1.0.8",
        samples=("の テキスト", "わたし は 川 の そば で 小麦 を ひき ます"),
    ),
    Script(
        name="Thai",
        characters=r"\p{scx=Thai}",
        load=_thai,
        packages="pythainlp==5.4.1",
        samples=("ไทย", "โรงสี อยู่ ริมแม่น้ำ"),
    ),
)
_ANY = regex.compile(f"[{''.join(script.characters for script in _SCRIPTS)}]+")
_EACH = regex.compile("|".join(f"(?P<{script.name}>[{script.characters}]+)" for script in _SCRIPTS))
_BY_NAME = {script.name: script for script in _SCRIPTS}
_GRAPHEME = regex.compile(r"\X")
# MeCab crashes on a long enough text, and the others slow down. Real runs end at punctuation long before this.
_LONGEST_RUN = 20_000

FindSegmenter = Callable[[Script], Segmenter]


@cache
def installed(script: Script) -> Segmenter:
    """Return the script's segmenter, in whatever version is installed. Raises a UsageError if there is none."""
    try:
        return script.load()
    except ModuleNotFoundError:
        raise UsageError(
            f"the word rule welt needs a segmenter for {script.name} text. Run `pip install {script.packages}`, or "
            '`pip install ".[words]"` in a clone of tokenmill for all scripts. To cut such text only at whitespace '
            "and at the length limit, build with --word-rule spaces."
        ) from None


@cache
def checked(script: Script) -> Segmenter:
    """Return the installed segmenter. Raises a JobError unless it cuts the script's samples as recorded."""
    segment = installed(script)
    for words in map(str.split, script.samples):
        if list(segment("".join(words))) != words:
            raise JobError(
                f"the {script.name} segmenter here finds other words than the rule welt has on other machines. "
                f"Run `pip install {script.packages}`."
            )
    return segment


def recorded(script: Script) -> Segmenter:
    """Return a segmenter that needs no library, and knows only the script's samples."""
    words_by_run = {"".join(words): words for words in map(str.split, script.samples)}
    return lambda run: words_by_run[run]


@cache
def _characters() -> Array:
    """Return a flag for each code point, which says whether it belongs to one of the scripts."""
    table = np.zeros(sys.maxunicode + 1, bool)
    first_five_planes = np.arange(0x50000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    for run in _ANY.finditer(first_five_planes):
        table[run.start() : run.end()] = True
    return table


def _runs(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and stop of each run of the scripts. NumPy finds them much faster than a regex does."""
    inside = _characters().take(np.frombuffer(text.encode("utf-32-le"), "<u4"))
    edges = np.flatnonzero(np.diff(inside, prepend=False, append=False))
    for start, stop in edges.reshape(-1, 2).tolist():
        # A combining mark that these scripts share with others stays with the letter before it.
        if start and (grapheme := _GRAPHEME.match(text, start - 1)):
            start = grapheme.end()
        if start < stop:
            yield start, stop


def _words(run: str, script: Script, find_segmenter: FindSegmenter) -> Iterator[str]:
    # One character is one word. Other languages use some of these scripts' punctuation, such as the middle dot, and
    # should not need a library for that.
    if len(run) == 1:
        yield run
        return
    segment = find_segmenter(script)
    for start in range(0, len(run), _LONGEST_RUN):
        piece = run[start : start + _LONGEST_RUN]
        words = [word for word in segment(piece) if word]
        yield from words if "".join(words) == piece else [piece]


def segmented(text: str, find_segmenter: FindSegmenter) -> Iterator[tuple[str, list[str]]]:
    """Yield in turn a stretch of other scripts, and the words of these scripts that follow it. Either may be empty."""
    position = 0
    for start, stop in _runs(text):
        words: list[str] = []
        for run in _EACH.finditer(text, start, stop):
            words += _words(run[0], _BY_NAME[run.lastgroup], find_segmenter)
        yield text[position:start], words
        position = stop
    yield text[position:], []
