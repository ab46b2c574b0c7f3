"""What the size of documents costs: time for many small files and short rows, and memory for one large document.

For memory, each kind of text is built at 8 MB, and the one that costs a tokenizer most again at the size limit.
"""

import os
import shutil
import subprocess
import sys
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import msgspec
import numpy as np
from harness import Bench, files_in, print_table
from overlays import llama_models, mistral_model
from suite_formats import FULL_CORPUS_BYTES, texts_in

from tokenmill.schemas import Recipe

# With the full corpus. A smaller one scales these down.
SMALL_FILES, SHORT_ROWS = 100_000, 5_000_000
MOST_RATIO = 2
SIZE = 8_000_000
LIMIT = next(field.default for field in msgspec.structs.fields(Recipe) if field.name == "max_document_bytes")


def _random(first: int, last: int, size: int) -> str:
    count = size // len(chr(first).encode())
    return np.random.default_rng(0).integers(first, last + 1, count, np.uint32).tobytes().decode("utf-32-le")


def _repeated(unit: str, size: int) -> str:
    """It ends with an emoji, for which Python stores all the text at 4 bytes a character."""
    return unit * ((size - 4) // len(unicodedata.normalize("NFKC", unit).encode())) + "🐕"


def _two_words(make: Callable[[int], str], size: int) -> str:
    """A Unigram model takes no word of more than half the limit."""
    return " ".join([make(size // 2 - 1)] * 2)


KINDS: dict[str, Callable[[int], str]] = {
    "Prose": lambda size: _repeated("The Mill grinds,  slowly.\n", size),
    "Letters": lambda size: _two_words(partial(_random, ord("a"), ord("z")), size),
    "Punctuation": lambda size: _two_words(partial(_repeated, "a,"), size),
    "Chinese": lambda size: _two_words(partial(_random, 0x4E00, 0x6DFF), size),
    "Emoji": lambda size: _two_words(partial(_random, 0x1F600, 0x1F63F), size),
    # tiktoken's regular expressions fail on a million spaces in a row.
    "Whitespace": lambda size: _repeated(" " * 99_999 + "a", size),
    # NFKC makes this ligature 11 times as large, and the size is that of the result.
    "Ligatures": lambda size: _repeated("\ufdfa", size),
}


def tokenizers() -> dict[str, object]:
    return {
        "bytes": "bytes",
        "GPT-2": "openai-community/gpt2",
        "T5": "google-t5/t5-small",
        "XLM-R": "FacebookAI/xlm-roberta-base",
        "BERT": "google-bert/bert-base-uncased",
        "Mistral v1 (SentencePiece)": mistral_model(),
        "Llama 3 (tiktoken)": llama_models() / "llama3",
    }


def peak_bytes(bench: Bench, tokenizer: object, text: str) -> int:
    """One worker runs in the launcher's process. The kernel has that one's exact peak, which sampling would miss."""
    path = bench.scratch / "document.jsonl"
    path.write_bytes(msgspec.json.encode({"text": text}))
    shutil.rmtree(bench.out, ignore_errors=True)
    command = bench.build([path], "--workers", 1, "--validation-docs", 0, tokenizer=tokenizer).command
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"{command} failed.")
    return usage.ru_maxrss * 1024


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


def small_documents(bench: Bench) -> None:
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


def run(bench: Bench) -> None:
    small_documents(bench)
    rows = []
    for name, tokenizer in tokenizers().items():
        peaks = {kind: peak_bytes(bench, tokenizer, make(SIZE)) for kind, make in KINDS.items()}
        worst = max(peaks, key=peaks.__getitem__)
        at_limit = peak_bytes(bench, tokenizer, KINDS[worst](LIMIT))
        rows.append((name, *(f"{peak / 1e6:,.0f}" for peak in peaks.values()), f"{at_limit / 1e6:,.0f} ({worst})"))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = ("Tokenizer", *KINDS, f"Worst kind at {LIMIT / 1e6:,.0f} MB")
    print_table(f"Peak MB of one worker, for one document of {SIZE / 1e6:.0f} MB", header, rows)
