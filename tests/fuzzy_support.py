"""Corpora with near duplicates, and the exact computation that a dataset's drops are checked against."""

import random
from collections import Counter, defaultdict

import pyarrow as pa
import xxhash

from tokenmill.reader import Dataset
from tokenmill.schemas.steps import SIGNATURE, SIMILARITY
from tokenmill.schemas.tables import DOCUMENTS, DROPPED
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.dataset.versions import shards_of

from support import texts_of


def page(seed, words=200):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(10**6)}" for _ in range(words))


def edited(text, edits, seed=0):
    """Each edit replaces a word. In a page of 200 words, one leaves a similarity of 0.95, and four one of 0.81."""
    rng, words = random.Random(f"{seed} {text}"), text.split()
    for place in rng.sample(range(len(words)), edits):
        words[place] = f"e{rng.randrange(10**6)}"
    return " ".join(words)


def drifting(seed, versions):
    """Each version is near the one before, and the last has little in common with the first."""
    texts = [page(seed)]
    for _ in range(versions - 1):
        texts.append(edited(texts[-1], 1))
    return texts


def families(count, seed=0):
    """Pages with copies at every distance, exact ones and drifting ones among them, in random order."""
    rng, texts = random.Random(seed), []
    for number in range(count):
        original = page(f"{seed} {number}")
        texts += [original, *(edited(original, rng.randrange(9), copy) for copy in range(rng.randrange(6)))]
    texts += drifting(seed, 60)
    rng.shuffle(texts)
    return texts


def shingles(text):
    words = text.lower().split()
    return {tuple(words[first : first + 5]) for first in range(max(len(words) - 4, 1))}


def jaccard(one, other):
    first, second = shingles(one), shingles(other)
    return len(first & second) / len(first | second)


def with_a_match(texts, least):
    """The places of the texts that have another at this similarity or above."""
    sets, holders = list(map(shingles, texts)), defaultdict(list)
    found = set()
    for number, own in enumerate(sets):
        for other, shared in Counter(other for shingle in own for other in holders[shingle]).items():
            if shared / (len(own) + len(sets[other]) - shared) >= least:
                found |= {number, other}
        for shingle in own:
            holders[shingle].append(number)
    return found


def hash_of(text):
    return xxhash.xxh3_128_digest(text.encode())


def ledger(root):
    pages = Dataset.open(root).manifest.ledger.dropped
    added = [SIGNATURE.field, SIMILARITY.field]
    return [row for each in pages for row in read_listed_table(str(root), each.file, DROPPED, added=added).to_pylist()]


def copies_of(root):
    """For each train text, the rows that it stands for."""
    dataset = Dataset.open(root)
    shards = shards_of(dataset.root, dataset.manifest.splits["train"])
    tables = [read_listed_table(dataset.root, shard.files.documents, DOCUMENTS) for shard in shards]
    return dict(zip(texts_of(dataset), pa.concat_tables(tables)["copies"].to_pylist(), strict=True))


def assert_deduplicated(root, texts, threshold=0.8, complete=True):
    """Every copy names a keeper that is in train and near it, the counts agree, and no near pair is left."""
    by_hash, kept = {hash_of(text): text for text in texts}, texts_of(Dataset.open(root))
    assert len(kept) == len(set(kept))
    counts = Counter(kept)
    for row in ledger(root):
        if row["reason"] in ("duplicate", "near_duplicate"):
            text, keeper = by_hash[row["identity"]], by_hash[row["displaced_by"]]
            assert keeper in counts
            counts[keeper] += 1
            assert (text == keeper) == (row["reason"] == "duplicate")
            if text != keeper:
                assert jaccard(text, keeper) >= threshold - 0.1
                assert row["similarity"] >= threshold - 1e-6
                assert abs(row["similarity"] - jaccard(text, keeper)) < 0.1
        else:
            assert row["displaced_by"] is None and row["similarity"] is None
    assert copies_of(root) == counts
    if complete:
        assert with_a_match(kept, min(threshold + 0.1, 1)) == set()
