"""Whole jobs. Importing this does not import Beam: a job starts its workers first, and they load side by side."""

from tokenmill.pipelines.inputs.recipes import load_recipe
from tokenmill.pipelines.jobs.build import build
from tokenmill.pipelines.jobs.export import export
from tokenmill.pipelines.jobs.overlap import overlap
from tokenmill.pipelines.jobs.own_pipeline import pin_tokenizer, write_dataset
from tokenmill.pipelines.jobs.refresh import refresh
from tokenmill.pipelines.jobs.submit import Outcome
from tokenmill.pipelines.jobs.subset import subset
from tokenmill.pipelines.jobs.verify import verify
from tokenmill.pipelines.runners import Runner
from tokenmill.pipelines.runners.launcher import Watcher
from tokenmill.schemas.verdict import Audit, Exported, Verdict
from tokenmill.storage.dataset.gc import Collection, gc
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
    "overlap",
    "pin_tokenizer",
    "refresh",
    "subset",
    "verify",
    "write_dataset",
]
