"""The training side. It needs NumPy, pyarrow and fsspec, and imports neither Beam nor a tokenizer library."""

from tokenmill.reader.batches import Batch
from tokenmill.reader.comparing import Difference, diff
from tokenmill.reader.dataset import Dataset, Document, ShardReader, SplitReader
from tokenmill.reader.epoch_rows import EpochRows
from tokenmill.reader.evaluation import EvalLoader
from tokenmill.reader.loader import Loader
from tokenmill.reader.scoring import BitsPerByte, Score
from tokenmill.reader.tracing import TracedDocument

__all__ = [
    "Batch",
    "BitsPerByte",
    "Dataset",
    "Difference",
    "Document",
    "EpochRows",
    "EvalLoader",
    "Loader",
    "Score",
    "ShardReader",
    "SplitReader",
    "TracedDocument",
    "diff",
]
