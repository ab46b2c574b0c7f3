"""How long the loader takes to its first batch of packed documents, on 12,000 shards."""

import statistics
import time
from pathlib import Path
from typing import Any

from harness import Bench, measure, print_table

from tokenmill.reader import Dataset, Loader

SHARDS = 12_000


def first_batch(root: Path, state: dict[str, Any] | None) -> float:
    started = time.perf_counter()
    loader = Loader(Dataset.open(root), sequence_length=2048, batch_size=32, packing="documents")
    if state:
        loader.load_state_dict(state)
    next(iter(loader))
    return time.perf_counter() - started


def run(bench: Bench) -> None:
    rows = []
    for per_shard in (10, 1000):
        text, bench_out = bench.scratch / "lines.txt", bench.scratch / f"out-{per_shard}"
        with open(text, "w") as file:
            file.writelines(f"{number:019}\n" for number in range(SHARDS * per_shard))
        options = ("--format", "lines", "--validation-docs", 0, "--shard-tokens", 20 * per_shard)
        measure(bench.build([text], *options, tokenizer="bytes", out=bench_out).command)
        started = time.perf_counter()
        loader = Loader(Dataset.open(bench_out), sequence_length=2048, batch_size=32, packing="documents")
        steps, counting = loader.steps or 0, time.perf_counter() - started
        loader.advance(steps // 2)
        states = (None, loader.state_dict())
        starts = [statistics.median(first_batch(bench_out, state) for _ in range(bench.repeats)) for state in states]
        entry = loader.split.entry
        rows.append((f"{entry.shard_count:,}", f"{entry.documents:,}", *(f"{s:.2f}" for s in (*starts, counting))))
    print_table(
        "Seconds from opening the dataset",
        ("Shards", "Documents", "To the first batch", "The same, resumed halfway", "To `loader.steps`"),
        rows,
    )
