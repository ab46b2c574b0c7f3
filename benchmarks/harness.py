"""Times whole processes in turn, and prints Markdown tables of ratios within one run."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

HERE = Path(__file__).parent
BIN = Path(sys.executable).parent


@dataclass
class Contestant:
    command: Sequence[object]
    inputs: Sequence[Path]
    """Files or folders, whose size gives the MB/s."""
    before: Callable[[], object] = lambda: None
    """Runs before each timing, after the output folder is removed."""


@dataclass
class Result:
    seconds: list[float]
    peak_bytes: int
    input_bytes: int

    @property
    def wall(self) -> float:
        return statistics.median(self.seconds)

    @property
    def rate(self) -> float:
        return self.input_bytes / 1e6 / self.wall


def files_in(paths: Iterable[Path]) -> list[Path]:
    return [
        file for path in paths for file in ([path] if path.is_file() else sorted(path.rglob("*"))) if file.is_file()
    ]


def measure(command: Sequence[object]) -> tuple[float, int]:
    """Wall time, and the peak sum of resident memory over all its processes, which counts shared pages in each."""
    peak, done = 0, threading.Event()

    def watch(process: psutil.Process) -> None:
        nonlocal peak
        while not done.wait(0.2):
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))

    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log)
        threading.Thread(target=watch, args=(psutil.Process(process.pid),), daemon=True).start()
        status = process.wait()
        seconds = time.perf_counter() - started
        done.set()
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode(errors='replace')[-3000:]}")
    return seconds, peak


def spread(seconds: Sequence[float]) -> str:
    """The median of some times, with their range if there are several."""
    middle = f"{statistics.median(seconds):.1f}"
    return f"{middle} ({min(seconds):.1f} to {max(seconds):.1f})" if len(seconds) > 1 else middle


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = (header, ["---", *["--:"] * (len(header) - 1)], *rows)
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


@dataclass
class Bench:
    corpus: Path
    scratch: Path
    gpt2: Path
    repeats: int

    @property
    def out(self) -> Path:
        return self.scratch / "out"

    @property
    def main_corpus(self) -> list[Path]:
        return [self.corpus / "prose", self.corpus / "code"]

    def build(
        self, inputs: Sequence[Path], *options: object, tokenizer: object = None, out: object = None
    ) -> Contestant:
        target = ("--tokenizer", tokenizer or self.gpt2, "--out", out or self.out)
        return Contestant([BIN / "tokenmill", "build", *inputs, *target, *options], inputs)

    def environment(self, name: str, *requirements: str) -> Path:
        """The Python of a separate environment, which is kept between runs."""
        folder = HERE.parent / ".cache" / name
        if not (folder / "ready").exists():
            subprocess.run([BIN / "uv", "venv", "-q", "--clear", "--python", sys.executable, folder], check=True)
            subprocess.run(
                [BIN / "uv", "pip", "install", "-q", "--compile-bytecode", "-p", folder, *requirements], check=True
            )
            (folder / "ready").touch()
        return folder / "bin" / "python"

    def race(self, contestants: dict[str, Contestant], repeats: int | None = None) -> dict[str, Result]:
        """Each round runs every contestant once, with its input in the page cache and nothing left to flush."""
        results = {
            name: Result([], 0, sum(file.stat().st_size for file in files_in(contestant.inputs)))
            for name, contestant in contestants.items()
        }
        for _ in range(repeats or self.repeats):
            for name, contestant in contestants.items():
                shutil.rmtree(self.out, ignore_errors=True)
                contestant.before()
                for path in files_in(contestant.inputs):
                    with open(path, "rb", buffering=0) as file:
                        while file.read(1 << 20):
                            pass
                os.sync()
                seconds, peak = measure(contestant.command)
                results[name].seconds.append(seconds)
                results[name].peak_bytes = max(results[name].peak_bytes, peak)
        return results

    def compare(self, title: str, contestants: dict[str, Contestant], repeats: int | None = None) -> dict[str, Result]:
        """Race, and print times relative to the first contestant's."""
        results = self.race(contestants, repeats)
        first = next(iter(results.values()))
        rows = [
            (
                name,
                f"{result.input_bytes / 1e6:,.0f}",
                spread(result.seconds),
                f"{result.wall / first.wall:.2f}",
                f"{result.rate:,.1f}",
                f"{result.peak_bytes / 1e6:,.0f}",
            )
            for name, result in results.items()
        ]
        print_table(title, ("Program", "Input MB", "Seconds", "Time ratio", "MB/s", "Peak MB"), rows)
        return results
