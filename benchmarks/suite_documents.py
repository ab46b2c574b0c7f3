"""A worker's memory for one large document.

Each kind of text is built at 8 MB, and the one that costs a tokenizer most again at the size limit. Run this suite
alone: the kernel counts a child's peak from that of its parent, which another suite would have raised.
"""

import os
import shutil
import subprocess
import sys
import unicodedata
from collections.abc import Callable
from functools import partial

import msgspec
import numpy as np
from harness import Bench, print_table
from overlays import llama_models, mistral_model

from tokenmill.schemas import Recipe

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


def run(bench: Bench) -> None:
    rows = []
    for name, tokenizer in tokenizers().items():
        peaks = {kind: peak_bytes(bench, tokenizer, make(SIZE)) for kind, make in KINDS.items()}
        worst = max(peaks, key=peaks.__getitem__)
        at_limit = peak_bytes(bench, tokenizer, KINDS[worst](LIMIT))
        rows.append((name, *(f"{peak / 1e6:,.0f}" for peak in peaks.values()), f"{at_limit / 1e6:,.0f} ({worst})"))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = ("Tokenizer", *KINDS, f"Worst kind at {LIMIT / 1e6:,.0f} MB")
    print_table(f"Peak MB of one worker, for one document of {SIZE / 1e6:.0f} MB", header, rows)
