"""WeLT's segmenters. The expected words are those that words-segmentation 0.0.7 gives."""

import os
import subprocess
from itertools import pairwise

import numpy as np
import overlays
import pytest

from tokenmill.pipelines import refresh
from tokenmill.reader import Dataset
from tokenmill.schemas import UsageError

from support import TOKENMILL, write

pytestmark = pytest.mark.slow

SIGN = "\U0001d803\U0001d91f\U0001d929\U00040c01\U0001d8f3\U0001d8f5"
WORDS = [
    ["hello ", "我", "爱", "北京", "天安门", " ", "world"],
    ["わたし", "は", "学生", "です", "abc"],
    ["สวัสดี", "โลก"],
    [SIGN, " ", SIGN, "\U0001d803"],
    ["n\u0303o ", "a\u0323"],
]


def test_scripts_without_spaces_go_to_their_segmenters(tmp_path):
    path = os.pathsep.join(str(overlays.installed(each)) for each in overlays.SEGMENTERS)
    corpus = write(tmp_path / "in/a.jsonl", list(map("".join, WORDS))).parent
    flags = ("--tokenizer=bytes", "--words=30", "--validation-docs=0", "--out", tmp_path / "out")
    environment = os.environ | {"PYTHONPATH": path, "HOME": str(tmp_path)}
    done = subprocess.run([TOKENMILL, "build", corpus, *flags], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    dataset = Dataset.open(tmp_path / "out")
    assert dataset.manifest.tokenizer.words.rule == "welt"
    for document, words in zip(dataset["train"], WORDS, strict=True):
        text, edges = dataset.spell(document), np.cumsum(document.word_lengths, dtype=int) - 1
        assert [text[start:stop].decode() for start, stop in pairwise(edges)] == words

    # This process has no segmenters. It can add texts that need none.
    write(tmp_path / "in/b.jsonl", ["new"])
    assert refresh(dataset.root).status == "committed"
    write(tmp_path / "in/c.jsonl", ["北京大学"])
    with pytest.raises(UsageError, match="needs a segmenter for Chinese"):
        refresh(dataset.root)
