"""Ten rearrangements of the corpus beside one, with most features on: time, memory, disk and the serial share."""

import json
import shutil
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil
from harness import BIN, Bench, Contestant, Result, files_in, print_table, spread
from suite_chat import MODEL

from tokenmill.reader import Dataset

COPIES = 10
MANY = 64
STATES = {"Program": "user", "Kernel": "system", "Waiting for the disk": "iowait", "Idle": "idle"}
RECIPE = """
tokenizer = "{tokenizer}"
out = "{out}"
dedup = true
shuffle_seed = 0

[[sources]]
name = "texts"
paths = {texts}
where = "score > 0"
keep_field = ["score"]

[[sources]]
name = "chats"
paths = {chats}
chat_field = "messages"
"""


class Watch(threading.Thread):
    """Samples the disk in use, and the CPU time of the benchmark's child and of all that it starts."""

    def __init__(self, bench: Bench) -> None:
        super().__init__(daemon=True)
        self.folder, self.done = bench.scratch, threading.Event()
        self.disk, self.cpu, self.alone = 0, dict[int, float](), 0.0
        self.machine: list[tuple[float, ...]] = []
        """The whole machine's CPU times, in each sample at which the child was running."""

    def run(self) -> None:
        before = shutil.disk_usage(self.folder).used
        while not self.done.wait(0.1):
            self.disk = max(self.disk, shutil.disk_usage(self.folder).used - before)
            earlier, children = dict(self.cpu), psutil.Process().children(recursive=True)
            if children:
                self.machine.append(psutil.cpu_times())
            for process in children:
                with suppress(psutil.Error):
                    self.cpu[process.pid] = sum(process.cpu_times()[:2])
            # The launcher and the workers' parent come first.
            *others, busiest = sorted([0.0, *(now - earlier.get(pid, 0) for pid, now in list(self.cpu.items())[2:])])
            self.alone += max(busiest - sum(others), 0) if sum(others) < busiest / 4 else 0


@dataclass
class Trial:
    result: Result
    watch: Watch
    documents: int
    dataset_bytes: int

    @property
    def wall(self) -> float:
        return self.result.wall


def trial(bench: Bench, inputs: list[Path], *options: object) -> Trial:
    shutil.rmtree(bench.out, ignore_errors=True)
    paths = {kind: json.dumps([str(folder / kind) for folder in inputs]) for kind in ("texts", "chats")}
    (recipe := bench.scratch / "recipe.toml").write_text(RECIPE.format(tokenizer=MODEL, out=bench.out, **paths))
    watch = Watch(bench)
    watch.start()
    command = [BIN / "tokenmill", "build", "--recipe", recipe, *options]
    (result,) = bench.race({"": Contestant(command, inputs)}, 1).values()
    watch.done.set()
    watch.join()
    size = sum(file.stat().st_size for file in files_in([bench.out]))
    return Trial(result, watch, Dataset.open(bench.out).manifest.counts.kept, size)


def median(trials: Sequence[Trial]) -> Trial:
    return sorted(trials, key=lambda each: each.wall)[len(trials) // 2]


def texts_in(path: Path) -> list[str]:
    return [record["text"] for record in msgspec.json.Decoder().decode_lines(path.read_bytes())]


def rearranged(text: str, stride: int) -> str:
    """The same words, each followed by the one that stood `stride` places on: no near copy of the text."""
    words = text.split(" ")
    return " ".join(" ".join(words[first::stride]) for first in range(stride))


def conversation(text: str) -> dict[str, object]:
    cut = len(text) // 8
    return {"messages": [{"role": "user", "content": text[:cut]}, {"role": "assistant", "content": text[cut:]}]}


def write_copy(corpus: list[Path], folder: Path, stride: int) -> None:
    """A tenth of the texts become conversations, and a twentieth of the others fail the filter."""
    for number, path in enumerate(files_in(corpus)):
        texts = [rearranged(text, stride) for text in texts_in(path)]
        chats = list(map(conversation, texts[::10]))
        del texts[::10]
        scored = [{"text": text, "score": row % 20} for row, text in enumerate(texts, 1)]
        for kind, rows in (("texts", scored), ("chats", chats)):
            (folder / kind).mkdir(parents=True, exist_ok=True)
            (folder / kind / f"{number:04d}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))


def run(bench: Bench) -> None:
    copies = [bench.scratch / f"copy-{copy}" for copy in range(COPIES)]
    for stride, folder in enumerate(copies, 2):
        write_copy(bench.main_corpus, folder, stride)
    tenths, wholes = zip(*((trial(bench, copies[:1]), trial(bench, copies)) for _ in range(bench.repeats)), strict=True)
    rows, shares, first = [], [], median(tenths).wall
    for trials in (tenths, wholes, [trial(bench, copies[:1], "--workers", MANY)]):
        middle = median(trials)
        watch, size = middle.watch, f"{middle.result.input_bytes / 1e6:,.0f}"
        seconds = list(watch.cpu.values())
        workers, serial = len(seconds) - 2, sum(seconds[:2]) + watch.alone
        rows.append(
            (
                size,
                workers,
                f"{middle.documents:,}",
                spread([each.wall for each in trials]),
                f"{middle.wall / first:.2f}",
                f"{max(each.result.peak_bytes for each in trials) / 1e6:,.0f}",
                f"{middle.dataset_bytes / 1e9:.1f}",
                f"{max(each.watch.disk for each in trials) / 1e9:.1f}",
            )
        )
        states = (getattr(watch.machine[-1], state) - getattr(watch.machine[0], state) for state in STATES.values())
        shares.append(
            (size, workers, *(f"{spent:.1f}" for spent in states), f"{serial:.1f} ({serial / sum(seconds):.1%})")
        )
    header = ("Input MB", "Workers", "Documents", "Seconds", "Time ratio", "Peak MB", "Dataset GB", "Peak disk GB")
    print_table("Ten times the size", header, rows)
    print_table("CPU-seconds of the median run", ("Input MB", "Workers", *STATES, "Serial"), shares)
