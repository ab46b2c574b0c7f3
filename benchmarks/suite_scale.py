"""Ten copies of the corpus beside one, deduplicated and shuffled: time, memory, disk and the serial share."""

import shutil
import threading
from contextlib import suppress

import psutil
from harness import Bench, files_in, print_table

from tokenmill.reader import Dataset

COPIES = 10
MANY = 64


class Watch(threading.Thread):
    """Samples the disk in use, and the CPU time of the benchmark's child and of all that it starts."""

    def __init__(self, bench: Bench) -> None:
        super().__init__(daemon=True)
        self.folder, self.done = bench.scratch, threading.Event()
        self.disk, self.cpu, self.alone = 0, dict[int, float](), 0.0

    def run(self) -> None:
        before = shutil.disk_usage(self.folder).used
        while not self.done.wait(0.1):
            self.disk = max(self.disk, shutil.disk_usage(self.folder).used - before)
            earlier = dict(self.cpu)
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    self.cpu[process.pid] = sum(process.cpu_times()[:2])
            # The launcher and the workers' parent come first.
            *others, busiest = sorted([0.0, *(now - earlier.get(pid, 0) for pid, now in list(self.cpu.items())[2:])])
            self.alone += max(busiest - sum(others), 0) if sum(others) < busiest / 4 else 0


def run(bench: Bench) -> None:
    copies = [bench.scratch / f"copy-{copy}" for copy in range(COPIES)]
    for copy, folder in enumerate(copies):
        folder.mkdir()
        for number, path in enumerate(files_in(bench.main_corpus)):
            distinct = path.read_bytes().replace(b'"text": "', b'"text": "%d ' % copy)
            (folder / f"{number:04d}.jsonl").write_bytes(distinct)
    rows, first = [], 0.0
    for inputs, options in ((copies[:1], ()), (copies, ()), (copies[:1], ("--workers", MANY))):
        shutil.rmtree(bench.out, ignore_errors=True)
        watch = Watch(bench)
        watch.start()
        (result,) = bench.race({"": bench.build(inputs, "--dedup", "--shuffle-seed", 0, *options)}, 1).values()
        watch.done.set()
        watch.join()
        first = first or result.wall
        seconds = list(watch.cpu.values())
        serial = sum(seconds[:2]) + watch.alone
        rows.append(
            (
                f"{result.input_bytes / 1e6:,.0f}",
                len(seconds) - 2,
                f"{Dataset.open(bench.out).manifest.counts.kept:,}",
                f"{result.wall:.1f}",
                f"{result.wall / first:.2f}",
                f"{result.peak_bytes / 1e6:,.0f}",
                f"{sum(file.stat().st_size for file in files_in([bench.out])) / 1e9:.1f}",
                f"{watch.disk / 1e9:.1f}",
                f"{seconds[0]:.1f}",
                f"{serial:.1f} ({serial / sum(seconds):.1%})",
            )
        )
    header = ("Input MB", "Workers", "Documents", "Seconds", "Time ratio", "Peak MB", "Dataset GB", "Peak disk GB")
    header += ("Launcher CPU s", "Serial CPU s")
    print_table("Ten times the size", header, rows)
