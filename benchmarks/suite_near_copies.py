"""What keeping near copies out costs, also on corpora made to be slow, and an exact check of what was dropped."""

import functools
import random
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

import msgspec
import pyarrow.parquet as pq
from harness import Bench, files_in, print_table

from tokenmill.reader import Dataset

KEEP = ("--near-copies", "keep")


@functools.cache
def word_table() -> dict[int, str]:
    """For str.translate: from the rule as the docs give it, with none of the product's code or hashes."""
    table = {}
    for character in map(chr, range(sys.maxunicode + 1)):
        category, name = unicodedata.category(character), unicodedata.name(character, "")
        alone = any(
            script in name for script in ("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "THAI", "LAO ", "KHMER")
        )
        is_word = category[0] in "LM" or category == "Nd"
        table[ord(character)] = " " if not is_word else f" {character} " if alone else character.casefold()
    return table


def shingles(text: str) -> set[tuple[str, ...]]:
    words = text.translate(word_table()).split()
    return set(zip(*(words[first:] for first in range(5)), strict=False))


def check(bench: Bench) -> None:
    """Compare every document of `prose` with every validation text that has nine shingles or more."""
    folder = bench.corpus / "prose"
    bench.race({"": bench.build([folder])}, 1)
    dataset, decoder = Dataset.open(bench.out), msgspec.json.Decoder()
    texts = {
        (str(path.relative_to(folder)), row): record["text"]
        for path in files_in([folder])
        for row, record in enumerate(decoder.decode_lines(path.read_bytes()))
    }
    held = [shingles(texts.pop((document.file, document.row))) for document in dataset["validation"]]
    pages = (pq.read_table(bench.out / page.file.path) for page in dataset.manifest.ledger.dropped)
    dropped = {(row["file"], row["row"]) for page in pages for row in page.to_pylist()}
    owners = defaultdict(list)
    for number, own in enumerate(held):
        for shingle in own if len(own) >= 9 else ():
            owners[shingle].append(number)
    bands = {"90% or more": 0.9, "80 to 90%": 0.8, "60 to 80%": 0.6, "under 60%": 0.0}
    found: Counter[tuple[str, bool]] = Counter()
    for place, text in texts.items():
        hits = Counter(number for shingle in shingles(text) & owners.keys() for number in owners[shingle])
        share = max((count / len(held[number]) for number, count in hits.items()), default=0)
        found[next(band for band, least in bands.items() if share >= least), place in dropped] += 1
    rows = [(band, f"{found[band, True]:,}", f"{found[band, False]:,}") for band in bands]
    print_table(f"Against {len(held)} validation texts", ("A document's largest share", "Dropped", "In train"), rows)


def corpus(folder: Path, texts: Iterable[str]) -> list[Path]:
    folder.mkdir()
    with open(folder / "a.jsonl", "wb") as file:
        file.writelines(msgspec.json.encode({"text": text}) + b"\n" for text in texts)
    return [folder]


def run(bench: Bench) -> None:
    inputs = bench.main_corpus
    bench.compare("Near copies", {"--near-copies keep": bench.build(inputs, *KEEP), "default": bench.build(inputs)})
    rng = random.Random(0)
    vocabulary = [f"w{number}" for number in range(5000)]

    def prose(words: int) -> str:
        return " ".join(rng.choices(vocabulary, k=words))

    page = prose(40)
    corpora = {
        "a million near-identical pages": (f"{page} {n}" if n % 100 else prose(40) for n in range(1_000_000)),
        "one repeated word": ("word " * (20 + n % 2000) if n % 100 else prose(40) for n in range(40_000)),
        "50,000 held-out documents of 500 words": (prose(500) for _ in range(60_000)),
    }
    for number, (name, texts) in enumerate(corpora.items()):
        inputs = corpus(bench.scratch / f"corpus-{number}", texts)
        options = ("--validation-docs", 50_000, "--workers", 1) if "held-out" in name else ()
        contestants = {"keep": bench.build(inputs, *KEEP, *options), "default": bench.build(inputs, *options)}
        bench.compare(f"With {name}", contestants, 1)
    check(bench)
