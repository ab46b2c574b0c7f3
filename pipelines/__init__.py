"""Whole jobs. Importing this does not import Beam: a job starts its workers first, and they load side by side."""

from tokenmill.pipelines.building import build
from tokenmill.pipelines.engine import Watcher
from tokenmill.pipelines.exporting import Exported, export
from tokenmill.pipelines.own_pipeline import pin_tokenizer, write_dataset
from tokenmill.pipelines.recipes import load_recipe
from tokenmill.pipelines.refreshing import refresh
from tokenmill.pipelines.runners import Runner
from tokenmill.pipelines.submitting import Outcome
from tokenmill.pipelines.verifying import verify
from tokenmill.schemas.verdict import Audit, Verdict
from tokenmill.storage.collecting import Collection, gc
from tokenmill.tokenization.pinning import PinnedTokenizer

__all__ = [
    "Audit",
    "Collection",
    "Exported",
    "Outcome",
    "PinnedTokenizer",
    "Runner",
    "Verdict",
    "Watcher",
    "build",
    "export",
    "gc",
    "load_recipe",
    "pin_tokenizer",
    "refresh",
    "verify",
    "write_dataset",
]
