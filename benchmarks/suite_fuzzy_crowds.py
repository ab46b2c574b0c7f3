"""Fuzzy deduplication of corpora that make other methods quadratic, at two sizes that are ten times apart."""

import random
from collections.abc import Iterator

from harness import Bench, print_table
from suite_near_copies import corpus

from tokenmill.reader import Dataset

VOCABULARY = [f"w{number}" for number in range(50_000)]


def near_identical(count: int) -> Iterator[str]:
    rng = random.Random(0)
    page = " ".join(rng.choices(VOCABULARY, k=80))
    return (f"{page} {number}" for number in range(count))


def with_header(count: int) -> Iterator[str]:
    """Any two pages have a similarity of 0.66, but every hundredth has one of 0.99 with the page before it."""
    rng = random.Random(0)
    header, page = " ".join(rng.choices(VOCABULARY, k=80)), ""
    for number in range(count):
        page = f"{page} again" if number % 100 == 99 else " ".join([header, *rng.choices(VOCABULARY, k=20)])
        yield page


def run(bench: Bench, most: int = 1_000_000) -> None:
    rows = []
    for make, name in ((near_identical, "near-identical pages"), (with_header, "pages that share a header")):
        first = None
        for count in (most // 10, most):
            inputs = corpus(bench.scratch / f"{make.__name__}-{count}", make(count))
            result = bench.race({"": bench.build(inputs, "--fuzzy-dedup", "--validation-docs", 0)}, 1)[""]
            first = first or result.wall
            kept, expected = (
                Dataset.open(bench.out).manifest.counts.kept,
                count - count // 100 if make is with_header else 1,
            )
            figures = f"{result.wall:.1f}", f"{result.wall / first:.1f}", f"{result.peak_bytes / 1e6:,.0f}"
            rows.append((f"{count:,} {name}", *figures, f"{kept:,}", f"{expected:,}"))
    print_table("Crowds", ("Corpus", "Seconds", "Time ratio", "Peak MB", "Kept", "Should be"), rows)
