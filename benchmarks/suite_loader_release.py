"""The loader's speed beside an earlier release's, on the same dataset. Each timing is a process of its own.

Set TOKENMILL_RELEASE to a folder that holds that release's `tokenmill` package, such as the target of
`pip install --no-deps --target`. Without it, only this checkout is timed.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from harness import Bench, measure, print_table

from tokenmill.reader import Dataset

_EPOCH = """
import json, sys, time
from tokenmill.reader import Dataset, Loader
wall, cpu = time.perf_counter(), time.process_time()
for _ in Loader(Dataset.open(sys.argv[1]), sequence_length=2048, batch_size=32, **json.loads(sys.argv[2])):
    pass
print(time.perf_counter() - wall, time.process_time() - cpu)
"""


def time_epoch(root: Path, options: dict[str, Any], release: str | None = None) -> tuple[float, float]:
    """Return the wall and CPU seconds of one epoch, with set-up and without imports."""
    environment = os.environ | {"PYTHONPATH": release} if release else None
    command = [sys.executable, "-c", _EPOCH, str(root), json.dumps(options)]
    wall, cpu = subprocess.run(command, env=environment, capture_output=True, check=True).stdout.split()
    return float(wall), float(cpu)


def run(bench: Bench) -> None:
    release = os.environ.get("TOKENMILL_RELEASE")
    if release and not Path(release, "tokenmill", "reader").is_dir():
        sys.exit(f"TOKENMILL_RELEASE is {release}, which holds no tokenmill package.")
    measure(bench.build(bench.main_corpus, "--shuffle-seed", 0).command)
    train = Dataset.open(bench.out)["train"].entry
    cases: dict[str, dict[str, Any]] = {
        "Concatenated": {},
        "Packed documents": {"packing": "documents"},
        "Concatenated, with weights": {"weights": dict.fromkeys(train.sources, 1)},
        "Inputs and labels only": {"fields": ["inputs", "labels"]},
        "Concatenated, a machine's first epoch, which checks every file": {},
    }
    time_epoch(bench.out, {"cache_dir": str(bench.scratch / "checked")})
    rows = []
    for name, options in cases.items():
        now, before = [], []
        for repeat in range(bench.repeats):
            cache = bench.scratch / (f"unchecked-{repeat}" if "first epoch" in name else "checked")
            now.append(time_epoch(bench.out, options | {"cache_dir": str(cache)}))
            if release:
                before.append(time_epoch(bench.out, options, release))
        wall, cpu = map(statistics.median, zip(*now, strict=True))
        ratios = ["", ""]
        if release:
            wall_before, cpu_before = map(statistics.median, zip(*before, strict=True))
            ratios = [f"{wall / wall_before:.2f}", f"{cpu / cpu_before:.2f}"]
        rows.append((name, f"{train.tokens / 1e6 / wall:,.0f}", *ratios))
    print_table(
        "One shuffled epoch in batches of 32 × 2,048, from the page cache",
        ("Loop", "Million tokens a second", "Time over the release's", "CPU time over the release's"),
        rows,
    )
