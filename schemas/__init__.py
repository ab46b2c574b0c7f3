"""The shapes of tokenmill's data: recipes, manifests, tables and batches. Nothing here does I/O."""

from tokenmill.schemas.benchmark import Benchmark
from tokenmill.schemas.errors import (
    ConflictError,
    DatasetError,
    InputError,
    JobError,
    StorageError,
    TokenmillError,
    UsageError,
)
from tokenmill.schemas.export import Export
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.source import Source
from tokenmill.schemas.splits import Quota, Split
from tokenmill.schemas.weights import Phase

__all__ = [
    "Benchmark",
    "ConflictError",
    "DatasetError",
    "Export",
    "InputError",
    "JobError",
    "Manifest",
    "Phase",
    "Quota",
    "Recipe",
    "Source",
    "Split",
    "StorageError",
    "TokenmillError",
    "UsageError",
]
