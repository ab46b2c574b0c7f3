"""What many small files and short rows cost, beside the same text in ordinary documents."""

import shutil
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import msgspec
from harness import Bench, files_in, print_table
from suite_formats import FULL_CORPUS_BYTES, texts_in

# With the full corpus. A smaller one scales these down.
SMALL_FILES, SHORT_ROWS = 100_000, 5_000_000
MOST_RATIO = 2


def write_jsonl(path: Path, texts: list[str]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(msgspec.json.Encoder().encode_lines({"text": text} for text in texts))


def snippets(paths: list[Path], size: int, count: int) -> list[str]:
    """The corpus cut into texts of one size."""

    def cut() -> Iterator[str]:
        for path in cycle(paths):
            whole = "".join(texts_in(path))
            yield from (whole[start : start + size] for start in range(0, len(whole), size))

    return list(islice(cut(), count))


def regrouped(folder: Path, texts: list[str], per_document: int) -> Path:
    """The same characters as ordinary documents, in one JSON Lines file."""
    documents = ["".join(texts[start : start + per_document]) for start in range(0, len(texts), per_document)]
    write_jsonl(folder / "a.jsonl", documents)
    return folder


def small_files(bench: Bench, paths: list[Path], folder: Path, count: int) -> float:
    texts = snippets(paths, 2000, count)
    for number, text in enumerate(texts):
        path = folder / f"files/{number // 1000:03}/{number:06}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    contestants = {
        "One JSON Lines file": bench.build([regrouped(folder / "one", texts, 1)]),
        f"{count:,} text files": bench.build([folder / "files"]),
    }
    one, many = bench.compare(f"{count:,} documents of 2,000 characters", contestants).values()
    return many.wall / one.wall


def short_rows(bench: Bench, paths: list[Path], folder: Path, count: int) -> float:
    texts = snippets(paths, 60, count)
    write_jsonl(folder / "short/a.jsonl", texts)
    contestants = {
        f"{count // 100:,} rows of 6,000 characters": bench.build([regrouped(folder / "long", texts, 100)]),
        f"{count:,} rows of 60": bench.build([folder / "short"]),
    }
    del texts
    long, short = bench.compare("The same text in long and in short rows", contestants).values()
    return short.wall / long.wall


def run(bench: Bench) -> None:
    paths, folder, rows = files_in(bench.main_corpus), bench.scratch / "inputs", []
    scale = min(1, sum(path.stat().st_size for path in paths) / FULL_CORPUS_BYTES)
    for case, count, what in (
        (small_files, round(SMALL_FILES * scale), "small text files, to the same texts in one file"),
        (short_rows, round(SHORT_ROWS * scale), "short rows, to the same text in long rows"),
    ):
        folder.mkdir()
        rows.append((f"{count:,} {what}", f"{case(bench, paths, folder, count):.2f}", f"{MOST_RATIO:.2f}"))
        shutil.rmtree(folder)
    print_table("Small documents", ("Input", "Time ratio", "Target, at most"), rows)
