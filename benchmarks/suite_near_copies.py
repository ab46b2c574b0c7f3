"""What keeping near copies and benchmarks out costs, also on corpora made to be slow, and a check of what was dropped.

The benchmarks are the files gsm8k, mmlu and humaneval, each .jsonl.gz, in the folder that TOKENMILL_BENCHMARKS names.
"""

import os
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import pyarrow.parquet as pq
from harness import HERE, Bench, files_in, print_table

from tokenmill.reader import Dataset

KEEP = ("--near-copies", "keep")


def check(bench: Bench) -> None:
    """Compare every document of `prose` with the validation texts by the rule in plain Python, without any index."""
    sys.path.append(str(HERE.parent / "tests" / "overlap"))
    import rule_model

    folder = bench.corpus / "prose"
    bench.race({"": bench.build([folder])}, 1)
    dataset, decoder = Dataset.open(bench.out), msgspec.json.Decoder()
    texts = {
        (str(path.relative_to(folder)), row): record["text"]
        for path in files_in([folder])
        for row, record in enumerate(decoder.decode_lines(path.read_bytes()))
    }
    held = [texts.pop((document.file, document.row)) for document in dataset["validation"]]
    pages = (pq.read_table(bench.out / page.file.path) for page in dataset.manifest.ledger.dropped)
    dropped = {(row["file"], row["row"]) for page in pages for row in page.to_pylist()}

    # Only a pair that shares a quarter of the shorter side's runs of three words is worth the slow comparison.
    runs = [set(rule_model.runs(rule_model.words(text), 3)) for text in held]
    owners = defaultdict(list)
    for number, own in enumerate(runs):
        for run in own:
            owners[run].append(number)
    found: Counter[tuple[bool, bool]] = Counter()
    for place, text in texts.items():
        own = set(rule_model.runs(rule_model.words(text), 3))
        hits = Counter(number for run in own & owners.keys() for number in owners[run])
        close = (number for number, count in hits.items() if 4 * count >= min(len(own), len(runs[number])))
        is_copy = any(rule_model.is_near_copy(text, held[number]) for number in close)
        found[is_copy, place in dropped] += 1
    rows = [(name, found[kind, True], found[kind, False]) for name, kind in (("Near copies", True), ("Others", False))]
    print_table(f"Against {len(held)} validation texts", ("By plain Python", "Dropped", "In train"), rows)


def corpus(folder: Path, texts: Iterable[str]) -> list[Path]:
    folder.mkdir()
    with open(folder / "a.jsonl", "wb") as file:
        file.writelines(msgspec.json.encode({"text": text}) + b"\n" for text in texts)
    return [folder]


def on_the_corpus(bench: Bench) -> None:
    inputs = bench.main_corpus
    contestants = {"default": bench.build(inputs), "--near-copies keep": bench.build(inputs, *KEEP)}
    if folder := os.environ.get("TOKENMILL_BENCHMARKS"):
        paths = (Path(folder) / f"{name}.jsonl.gz" for name in ("gsm8k", "mmlu", "humaneval"))
        contestants["three benchmarks"] = bench.build(inputs, *(f"--decontaminate={path}" for path in paths))
    else:
        print("\nTOKENMILL_BENCHMARKS is not set, so the cost of benchmarks is not measured.")
    bench.compare("Near copies and benchmarks", contestants)

    bench.race({"": bench.build(inputs)}, 1)
    counts = Dataset.open(bench.out).manifest.counts
    print(
        f"\nA default build drops {counts.dropped.get('near_copy', 0):,} of {counts.read:,} documents as near copies."
    )


def on_slow_corpora(bench: Bench) -> None:
    rng = random.Random(0)
    vocabulary = [f"w{number}" for number in range(5000)]

    def prose(words: int) -> str:
        return " ".join(rng.choices(vocabulary, k=words))

    def digits(megabytes: int, words: int) -> Iterator[str]:
        return (" ".join(rng.choices("0123456789", k=words)) for _ in range(megabytes * 500_000 // words))

    page = prose(40)
    corpora = {
        "6 MB of random digits, 1,000 in a document": digits(6, 1000),
        "24 MB of random digits, 1,000 in a document": digits(24, 1000),
        "24 MB of random digits, 20 in a document": digits(24, 20),
        "a million near-identical pages": (f"{page} {n}" if n % 100 else prose(40) for n in range(1_000_000)),
        "a million pages that share a header": (f"{page} {prose(20)}" for _ in range(1_000_000)),
        "one repeated word": ("word " * (20 + n % 2000) if n % 100 else prose(40) for n in range(40_000)),
        "50,000 held-out documents of 500 words": (prose(500) for _ in range(60_000)),
    }
    for number, (name, texts) in enumerate(corpora.items()):
        inputs = corpus(bench.scratch / f"corpus-{number}", texts)
        options = ("--validation-docs", 50_000, "--workers", 1) if "held-out" in name else ()
        contestants = {"keep": bench.build(inputs, *KEEP, *options), "default": bench.build(inputs, *options)}
        bench.compare(f"With {name}", contestants, 1)


def run(bench: Bench) -> None:
    on_the_corpus(bench)
    on_slow_corpora(bench)
    check(bench)
