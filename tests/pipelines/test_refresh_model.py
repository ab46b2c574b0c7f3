"""Any history of adds, edits, removals and refreshes, against a model that keeps the files in memory."""

import random
from collections import Counter

import pytest

from tokenmill.pipelines import refresh
from tokenmill.reader import Dataset
from tokenmill.schemas import Quota
from tokenmill.storage.dataset.gc import gc

import model
from support import assert_sound, build_from, make_texts, texts_of, write

# So few texts and ids that copies, and edits of held-out documents, are common.
POOL = [*make_texts(25, words=8), "", " "]


class Corpus:
    def __init__(self, folder, rng):
        self.folder, self.rng, self.files = folder, rng, {}

    def row(self):
        return {"text": self.rng.choice(POOL), "id": self.rng.randrange(60)}

    def save(self, name, rows):
        self.files[name] = rows
        write(self.folder / name, rows)

    def add(self):
        self.save(f"{self.rng.randrange(20):02d}.jsonl", [self.row() for _ in range(self.rng.randrange(2, 10))])

    def edit(self):
        name = self.rng.choice(list(self.files))
        self.save(name, [row | {"text": self.rng.choice([row["text"], *POOL[:2]])} for row in self.files[name]][1:])

    def remove(self):
        if len(self.files) > 1:
            name = self.rng.choice(list(self.files))
            (self.folder / name).unlink()
            return self.files.pop(name)
        return []

    def rename(self):
        self.save(f"{self.rng.randrange(20):02d}.jsonl", self.remove())

    def rows(self):
        return [row for name in sorted(self.files) for row in self.files[name]]


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 1, 2, 3, 5, 7)])
def test_train_is_what_the_model_says_and_validation_never_changes(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("tokenmill.formats.batching.BATCH_ROWS", 7)
    monkeypatch.setattr("tokenmill.transforms.write.dropped.PAGE_ROWS", 5)
    corpus, out, dedup = Corpus(tmp_path / "in", random.Random(seed)), tmp_path / "out", bool(seed & 1)
    for _ in range(4):
        corpus.add()
    settings = {"dedup": dedup, "shuffle_seed": seed & 2 or None, "shard_tokens": 200, "source": {"id_field": "id"}}
    first = build_from(corpus.folder, out, validation=Quota(docs=4), **settings)
    held = model.by_split_key(row["text"] for row in corpus.rows())[:4]
    held_ids = {row["id"] for row in corpus.rows() if row["text"] in held}

    for _ in range(7):
        before, places = (
            dict(corpus.files),
            {(d.file, d.row, int(d.id)) for d in Dataset.open(out).splits.get("train", ())},
        )
        for _ in range(corpus.rng.randint(1, 3)):
            corpus.rng.choice([corpus.add, corpus.add, corpus.edit, corpus.remove, corpus.rename])()
        refresh(str(out), max_removed=100)
        gc(str(out), keep=1)
        dataset, rows = Dataset.open(out), corpus.rows()
        held_ids |= {row["id"] for row in rows if row["text"] in held}
        train = [row["text"] for row in rows if row["text"] not in ("", *held) and row["id"] not in held_ids]
        assert Counter(texts_of(dataset)) == Counter(set(train) if dedup else train)
        assert (texts_of(dataset, "validation"), dataset["validation"].entry) == (held, first["validation"].entry)
        counts = dataset.manifest.counts
        assert counts.read == len(rows)
        assert counts.carried >= len(set(held) - {row["text"] for row in rows})
        # A copy that the dataset had stays the copy that it has.
        unchanged = {
            (file, row) for file, row, key in places if corpus.files.get(file) == before[file] and key not in held_ids
        }
        assert unchanged <= {(d.file, d.row) for d in dataset.splits.get("train", ())}
    assert_sound(out, sources=True)
