"""What many tests share: small corpora, short ways to build them, and views of the result."""

import functools
import hashlib
import json
import os
import random
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from tokenmill.pipelines import build, verify
from tokenmill.reader import Dataset
from tokenmill.schemas import Quota, Recipe, Source

ROOT = Path(__file__).parent.parent
TOKENMILL = str(Path(sys.executable).with_name("tokenmill"))

HUB = {
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-70m",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "roberta": "FacebookAI/roberta-base",
    "xlm-r": "FacebookAI/xlm-roberta-base",
    "t5": "google-t5/t5-small",
    "bert": "google-bert/bert-base-uncased",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
WORDS = ["the", "mill", "grinds", "Slowly,", "naïve", "日本語", "🐕", "x=1;", "\n", "  ", "привет", '"quoted"', "42"]


@functools.cache
def hub(name):
    """The folder of a tokenizer that scripts/test has put in the Hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(HUB[name], "tokenizer.json")
    if not isinstance(path, str):
        pytest.skip(f"{HUB[name]} is not in the Hugging Face cache")
    return os.path.dirname(path)


def needs(variable):
    """A path that .ci/run sets up."""
    return Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


def make_texts(count, seed=0, words=30):
    """Distinct texts of varied length and script."""
    rng = random.Random(seed)
    return [f"doc {seed}.{n} " + " ".join(rng.choices(WORDS, k=rng.randint(1, words))) for n in range(count)]


def jsonl(rows):
    records = (row if isinstance(row, dict) else {"text": row} for row in rows)
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def write(path, content):
    """Write bytes as they are, and a list of texts or records as JSON Lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else jsonl(content))
    return path


def recipe_for(path, out, *, source=None, **settings):
    """One source, the `bytes` tokenizer and no validation, unless the settings say otherwise."""
    sources = (Source(name="corpus", paths=(str(path),), **(source or {})),)
    validation = Quota() if "validation_from" in settings else Quota(docs=0)
    return Recipe(out=str(out), **{"sources": sources, "tokenizer": "bytes", "validation": validation} | settings)


def build_from(path, out, runner=None, **settings):
    build(recipe_for(path, out, **settings), runner)
    return Dataset.open(out)


def build_texts(folder, rows, **settings):
    """Build `folder`/out from `folder`/in/a.jsonl."""
    return build_from(write(folder / "in" / "a.jsonl", rows).parent, folder / "out", **settings)


def texts_of(dataset, split="train"):
    return [dataset.spell(document).decode() for document in dataset.splits.get(split, ())]


def joined(dataset, name, split="train"):
    return np.concatenate([getattr(shard, name)[:] for shard in dataset[split].shards()])


def digests(root):
    """Every file outside runs/, by its SHA-256."""
    paths = (path.relative_to(root) for path in Path(root).rglob("*") if path.is_file())
    return {str(p): hashlib.sha256(Path(root, p).read_bytes()).hexdigest() for p in paths if p.parts[0] != "runs"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def shard_texts(dataset, split="train"):
    return [
        [dataset.spell(shard.document(index)).decode() for index in range(shard.entry.documents)]
        for shard in dataset[split].shards()
    ]


def sources_in(folder, **sources):
    """A source for each keyword, with its rows in `folder`/NAME/a.jsonl. A pair also gives its settings."""
    made = []
    for name, rows in sources.items():
        rows, settings = rows if isinstance(rows, tuple) else (rows, {})
        made.append(Source(name=name, paths=(str(write(folder / name / "a.jsonl", rows).parent),), **settings))
    return tuple(made)


def choosing(folder):
    """Flags for --where, --apply and --keep-field. The function's modules are written to `folder`."""
    write(folder / "shouting.py", b"from shouting_help import MARK\ndef run(record): return record['text'] + MARK")
    write(folder / "shouting_help.py", b"MARK = '!'")
    return "--where=length(text) % 7 > 0", "--apply=python:shouting:run", "--keep-field=text"


def assert_sound(root, **options):
    assert verify(str(root), **options).problems == []


def family_of(process):
    """All that a process has started, and that they have."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def assert_gone(family):
    """Processes whose parent has died may stay zombies in a container, where nothing collects them."""

    def running(member):
        with suppress(psutil.NoSuchProcess):
            return member.is_running() and member.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 60
    while any(map(running, family)) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert list(filter(running, family)) == []
