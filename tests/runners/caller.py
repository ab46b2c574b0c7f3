"""A program that calls the Python API, and prints each call's outcome and what it left changed in the process.

Its arguments are a runner's name, a number of workers, a tokenizer, and the texts of which to build one dataset each.
"""

import gc
import json
import logging
import os
import signal
import sys
import threading
from pathlib import Path

import psutil
import tokenizers

from tokenmill.pipelines import Runner, build, verify
from tokenmill.schemas import Recipe, Source, TokenmillError
from tokenmill.tokenization.families.hugging_face import HuggingFaceTokenizer
from tokenmill.tokenization.families.raw_bytes import BytesTokenizer
from tokenmill.tokenization.finding import find_tokenizer

# Importing any copy of six adds the first, and importing importlib_metadata, as awkward does, the second.
LIBRARIES_FINDERS = ("_SixMetaPathImporter", "MetadataPathFinder")


class Fragile(BytesTokenizer):
    def __init__(self, allowed):
        pass

    def encode(self, texts):
        if "kill the worker" in texts:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().encode(texts)


class OneThread(HuggingFaceTokenizer):
    """The tokenizer.json in the current folder. It fails if a worker encodes on more than one thread."""

    def __init__(self, allowed):
        super().__init__(find_tokenizer("tokenizer.json").files, allowed)

    def encode(self, texts):
        if "text" in texts:
            assert (tokenizers.get_max_threads(), os.environ["TOKENIZERS_PARALLELISM"]) == (1, "false")
        return super().encode(texts)


def settings():
    loggers = [logging.root, *map(logging.getLogger, ("apache_beam", "tokenmill"))]
    return {
        "hooks": (threading.excepthook, sys.excepthook, sys.unraisablehook),
        "logging": [(each.level, [*each.handlers], [*each.filters], each.manager.disable) for each in loggers],
        "meta_path": [finder for finder in sys.meta_path if type(finder).__name__ not in LIBRARIES_FINDERS],
        "path": [*sys.path],
        "environ": dict(os.environ),
        "threads of tokenizers": getattr(tokenizers, "get_max_threads", int)(),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "children": psutil.Process().children(recursive=True),
        "threads that delay the exit": [thread for thread in threading.enumerate() if not thread.daemon],
    }


def changes_to_beam():
    """The loggers of Beam that have a filter, and the names in its modules and classes that lead to tokenmill."""
    for name, module in list(sys.modules.items()):
        if name.startswith("apache_beam"):
            if logging.getLogger(name).filters:
                yield name
            classes = [value for value in vars(module).values() if isinstance(value, type)]
            for owner in (module, *classes):
                for key, value in vars(owner).items():
                    if callable(value) and str(getattr(value, "__module__", "")).startswith("tokenmill"):
                        yield f"{name}: {key}"


if __name__ == "__main__":
    name, workers, tokenizer, *texts = sys.argv[1:]
    runner, before = Runner(name=name, workers=int(workers)), settings()
    for number, text in enumerate(texts):
        Path("a.jsonl").write_text(json.dumps({"text": json.loads(text)}))
        sources, out = (Source(name="a", paths=("a.jsonl",)),), f"out-{number}"
        try:
            outcome = build(Recipe(sources=sources, tokenizer=tokenizer, out=out), runner).status
            assert verify(out, runner)
        except TokenmillError as error:
            outcome = f"{type(error).__name__}: {error}"
        changed = [key for key, value in settings().items() if value != before[key]]
        print(json.dumps([outcome, [*changed, *changes_to_beam()]]))
