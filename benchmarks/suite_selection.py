"""What a change of mind costs beside the build: a subset, a lower budget, a takedown and another filter."""

import os
import shutil

from harness import BIN, Bench, Contestant, measure

from tokenmill.reader import Dataset


def run(bench: Bench) -> None:
    built = bench.scratch / "built"
    build = bench.build(bench.main_corpus)
    measure(bench.build(bench.main_corpus, out=built).command)
    train = Dataset.open(built)["train"]
    takedown = bench.scratch / "takedown.txt"
    takedown.write_text(train[len(train) // 2].hash.hex())
    # This cuts the larger source to a half, and so rewrites every shard that holds it.
    budget = max(source.tokens for source in train.entry.sources.values()) // 2

    def restore() -> None:
        shutil.copytree(built, bench.out, copy_function=os.link)

    def refresh(*options: object) -> Contestant:
        return Contestant([BIN / "tokenmill", "refresh", bench.out, *options], bench.main_corpus, restore)

    contestants = {
        "build": build,
        "subset of a tenth": Contestant(
            [BIN / "tokenmill", "subset", built, "--fraction", 0.1, "--out", bench.out], [built]
        ),
        "refresh that halves a budget": refresh("--token-budget", budget),
        "refresh that takes one document down": refresh("--exclude", takedown, "--no-sources"),
        "refresh with another --where, which keeps every row": refresh("--where", "length(text) > 0"),
    }
    bench.compare("Changing a dataset", contestants)
