"""The loader's tokens a second from local shards in one process, beside a bare numpy.memmap loop."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from harness import Bench, measure, print_table

from tokenmill.reader import Dataset, Loader

LENGTH, BATCH = 2048, 32


def bare_loop(dataset: Dataset) -> Iterator[int]:
    """Shuffled windows as inputs and labels, and nothing else: no bytes, masks or ids, and no shard's tail."""
    paths = [f"{dataset.root}/{entry.files.tokens.path}" for entry in dataset["train"].entries()]
    shards = [np.asarray(np.load(path, mmap_mode="r")) for path in paths]
    windows = [(shard, start) for shard in shards for start in range(0, len(shard) - LENGTH, LENGTH)]
    order = np.random.default_rng(0).permutation(len(windows)).tolist()
    for first in range(0, len(order), BATCH):
        chosen = (windows[index] for index in order[first : first + BATCH])
        rows = np.stack([shard[start : start + LENGTH + 1] for shard, start in chosen])
        _, labels = rows[:, :-1].astype(np.int32), rows[:, 1:].astype(np.int64)
        yield labels.size


def loader_loop(dataset: Dataset, **options: Any) -> Iterator[int]:
    for _ in Loader(dataset, sequence_length=LENGTH, batch_size=BATCH, **options):
        pass
    yield dataset["train"].entry.tokens


def run(bench: Bench) -> None:
    measure(bench.build(bench.main_corpus, "--shuffle-seed", 0).command)
    sources = Dataset.open(bench.out)["train"].entry.sources
    loops: dict[str, Callable[[Dataset], Iterator[int]]] = {
        "Bare `numpy.memmap` loop, inputs and labels only": bare_loop,
        "`Loader`, concatenated": loader_loop,
        "`Loader`, packed documents": partial(loader_loop, packing="documents"),
        "`Loader`, concatenated, with weights": partial(loader_loop, weights=dict.fromkeys(sources, 1)),
        "`Loader`, concatenated, inputs and labels only": partial(loader_loop, fields=("inputs", "labels")),
    }
    rates: dict[str, list[tuple[float, float]]] = {name: [] for name in loops}
    for _ in range(bench.repeats):
        for name, loop in loops.items():
            wall, cpu = time.perf_counter(), time.process_time()
            millions = sum(loop(Dataset.open(bench.out))) / 1e6
            rates[name].append((millions / (time.perf_counter() - wall), millions / (time.process_time() - cpu)))
    medians = {name: [statistics.median(each) for each in zip(*found, strict=True)] for name, found in rates.items()}
    bare = next(iter(medians.values()))[0]
    print_table(
        f"One shuffled epoch in batches of {BATCH} × {LENGTH:,}, from the page cache, with set-up and without padding",
        ("Loop", "Million tokens a second", "A CPU-second", "Ratio"),
        [(name, f"{wall:,.0f}", f"{cpu:,.0f}", f"{wall / bare:.2f}") for name, (wall, cpu) in medians.items()],
    )
