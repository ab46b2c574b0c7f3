"""Fuzzy deduplication: what it adds to a build, and its time and errors on `prose` beside datatrove and rensa.

The errors are counted against exact Jaccard similarities of five-word shingles, with words that are no tool's own.
"""

import json
import re
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy as np
from harness import HERE, Bench, Contestant, files_in, print_table

from tokenmill.reader import Dataset

PEERS = {
    "datatrove": (
        "datatrove-minhash",
        "datatrove==0.10.1",
        "xxhash<3.6",
        "orjson",
        "regex",
        "tokenizers",
        "spacy",
        "nltk",
    ),
    "rensa": ("rensa", "rensa==0.5.0", "msgspec"),
}
FUZZY = ("--fuzzy-dedup", "--validation-docs", 0)
WORD = re.compile(r"[^\W_]+")
UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
# The tools cut short texts and scripts without spaces into words in different ways, so those are not judged.
FEWEST_WORDS = 40
LEAST_SIMILARITY = 0.5


class Exact:
    """For each document, all others that have a similarity of LEAST_SIMILARITY or more."""

    def __init__(self, folder: Path) -> None:
        self.names: list[str] = []
        self.judged: set[str] = set()
        sets = []
        for path in files_in([folder]):
            for row, record in enumerate(msgspec.json.Decoder().decode_lines(path.read_bytes())):
                words = WORD.findall(record["text"].casefold())
                runs = zip(*(words[at:] for at in range(5)), strict=False)
                sets.append(np.unique(np.fromiter(map(hash, runs), np.int64)))
                self.names.append(f"{path.name}/{row}")
                if len(words) >= FEWEST_WORDS and not UNSPACED.search(record["text"]):
                    self.judged.add(self.names[-1])
        self.similar: dict[str, dict[str, float]] = defaultdict(dict)
        sizes = np.array(list(map(len, sets)))
        shingles, owners = np.concatenate(sets), np.repeat(np.arange(len(sets)), sizes)
        order = np.argsort(shingles)
        shingles, owners = shingles[order], owners[order]
        for number, own in enumerate(sets):
            if self.names[number] not in self.judged:
                continue
            starts = np.searchsorted(shingles, own)
            counts = np.searchsorted(shingles, own, "right") - starts
            places = np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
            shared = np.bincount(owners[places], minlength=len(sets))
            similarities = shared / (len(own) + sizes - shared)
            for other in np.flatnonzero(similarities >= LEAST_SIMILARITY):
                if other != number:
                    self.similar[self.names[number]][self.names[other]] = similarities[other]

    def errors(self, kept: set[str]) -> list[object]:
        def closest_kept(name: str) -> float:
            return max((value for other, value in self.similar[name].items() if other in kept), default=0)

        removed = [closest_kept(name) for name in self.judged - kept]
        left = [closest_kept(name) for name in self.judged & kept]
        matched = sum(max(self.similar[name].values(), default=0) >= 0.9 for name in self.judged)
        wrong = [sum(value < least for value in removed) for least in (0.7, 0.6)]
        return [len(removed), *wrong, f"{sum(value >= 0.9 for value in left)} of {matched}"]


def kept_by(out: Path) -> set[str]:
    if (out / "kept.json").exists():
        return set(json.loads((out / "kept.json").read_text()))
    tables = (shard.documents for shard in Dataset.open(out)["train"].shards())
    return {f"{row['file']}/{row['row']}" for table in tables for row in table.select(["file", "row"]).to_pylist()}


def beside_peers(bench: Bench, folder: Path) -> None:
    contestants = {"tokenmill, the whole build": bench.build([folder], *FUZZY)}
    for peer, environment in PEERS.items():
        command = [bench.environment(*environment), HERE / "fuzzy_peers.py", peer, bench.out, folder]
        contestants[peer] = Contestant(command, [folder])
    exact, rows, first = Exact(folder), [], None
    for name, contestant in contestants.items():
        result = bench.race({name: contestant}, 1)[name]
        first = first or result.wall
        rows.append((name, f"{result.wall:.1f}", f"{result.wall / first:.1f}", *exact.errors(kept_by(bench.out))))
    header = ("Program", "Seconds", "Time ratio", "Removed", "No kept text at 0.7", "At 0.6", "Left beside one at 0.9")
    print_table(f"Fuzzy deduplication of {folder.name}: {len(exact.judged):,} documents judged", header, rows)


def run(bench: Bench) -> None:
    inputs = bench.main_corpus
    # The first build compiles the kernels.
    bench.race({"": bench.build(files_in(inputs)[:1], "--fuzzy-dedup")}, 1)
    contestants = {"default": bench.build(inputs), "--fuzzy-dedup": bench.build(inputs, "--fuzzy-dedup")}
    bench.compare("What fuzzy deduplication adds to a build", contestants, min(bench.repeats, 2))
    beside_peers(bench, bench.corpus / "prose")
