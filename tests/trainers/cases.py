"""What prepare.py has built, and what the trainers should find in it."""

import os
from pathlib import Path

import numpy as np
import pytest

from tokenmill.reader import Dataset

DATA = Path(os.environ["TOKENMILL_TRAINER_DATA"])
WEIGHTS = {"web": 0.3, "code": 0.6, "tiny": 0.1}
# GPT-2's id of each source's word in the mixture.
WORDS = {"web": 3992, "code": 2438, "tiny": 7009, "unused": 21958}


def usage_of(name, kind):
    return (DATA / name / f"{kind}.usage").read_text().splitlines()


def shares_in(rows):
    """Each source's share of the mixture's words in these rows of ids."""
    counts = np.bincount(np.concatenate([np.asarray(row) for row in rows]), minlength=50257)[list(WORDS.values())]
    return {name: count / counts.sum() for name, count in zip(WORDS, counts, strict=True) if count}


class Case:
    def __init__(self, name, split):
        self.folder, self.split = DATA / name, split
        dataset = Dataset.open(self.folder / "dataset")
        self.tokenizer, self.documents = dataset.manifest.tokenizer, list(dataset[split])
        self.eos = {"gpt2": 50256, "wide": 2, "masked": 256}[name]
        self.masked = name == "masked"
        # Only "wide" has a BOS of its own, and stores the EOS.
        self.framed = [
            d.tokens.tolist() if name == "wide" else [*d.tokens[1:].tolist(), self.eos] for d in self.documents
        ]
        assert dataset.manifest.version == 2 and len(self.documents) >= 9

    def usage(self, kind):
        return usage_of(self.folder.name, kind)

    def latest(self, kind):
        return self.folder / kind / (self.folder / kind / "latest.txt").read_text().strip()

    def paths(self, kind):
        return (self.latest(kind) / f"{self.split}.txt").read_text().splitlines()

    def loss_mask(self):
        return [flag for document in self.documents for flag in (*document.text_mask[1:].tolist(), True)]


@pytest.fixture(params=[f"{name} {split}" for name in ("gpt2", "wide", "masked") for split in ("train", "validation")])
def case(request):
    return Case(*request.param.split())
