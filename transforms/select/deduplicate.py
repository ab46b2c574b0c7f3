"""Deduplicate: of the train documents with one identity, keep the one that the dataset has, or else the first."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
import numpy as np

from tokenmill.schemas.keys import Array, bucket_of, groups, halves
from tokenmill.schemas.part import Part
from tokenmill.schemas.reasons import Status
from tokenmill.selection.duplicates import COPY, are_duplicates, copies_of
from tokenmill.selection.job import Job
from tokenmill.selection.rows import dropping
from tokenmill.storage.work import plans
from tokenmill.storage.work.parts import rows_of
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection
from tokenmill.transforms.select.step import ApplyDrops, Drop, Selection


def is_needed(job: Job) -> bool:
    # Fuzzy deduplication finds the exact copies too.
    return job.recipe.dedup and not job.recipe.fuzzy_dedup


def select(parts: PCollection[Part], selection: Selection) -> PCollection[Part]:
    workspace, buckets = selection.job.workspace, selection.job.hash_buckets
    outputs = parts | beam.FlatMap(_within_part, workspace, buckets).with_outputs("copies", main="parts")
    drops = outputs.copies | beam.GroupByKey() | beam.FlatMap(_within_bucket, workspace)
    return outputs.parts | ApplyDrops(drops)


def _has_budget(workspace: Workspace) -> Array:
    return np.array([source.token_budget is not None for source in plans.read_plan(workspace).recipe.sources])


def _within_part(part: Part, workspace: Workspace, buckets: int) -> Iterator[Any]:
    """Drop a part's own repeats first, so that a text with millions of copies does not fill one worker's memory."""
    table, status = rows_of(part)
    copies = copies_of(part, table, np.flatnonzero(status == Status.TRAIN), plans.read_plan(workspace))
    repeats = are_duplicates(copies, _has_budget(workspace))
    yield dropping(part, copies["index"][repeats], "duplicate")
    copies = copies[~repeats]
    for bucket, rows in groups(bucket_of(halves(copies["identity"])[0], buckets)):
        yield beam.pvalue.TaggedOutput("copies", (bucket, copies[rows].tobytes()))


def _within_bucket(bucket: tuple[int, Iterable[bytes]], workspace: Workspace) -> Iterator[tuple[int, Any]]:
    copies = np.frombuffer(b"".join(bucket[1]), COPY)
    repeats = copies[are_duplicates(copies, _has_budget(workspace))]
    for position, rows in groups(repeats["position"]):
        yield position, Drop(repeats["index"][rows], "duplicate")
