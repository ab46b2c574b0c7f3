"""Measure how much of some texts the train shards of a stored version hold."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam
import msgspec
import numpy as np

from tokenmill.overlap.stored import shard_words
from tokenmill.schemas.part import Extent, StoredShard
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import column
from tokenmill.storage import files
from tokenmill.storage.work.workspace import Workspace
from tokenmill.tokenization.pinning import PinnedTokenizer
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import Merge
from tokenmill.transforms.select.measure_overlap import merged_findings, meter_of
from tokenmill.transforms.select.text_tables import matcher_of
from tokenmill.transforms.stored import ListShards


@transform
def MeasureShards(
    pipeline: Any, version: int, recipe: Recipe, tokenizer: PinnedTokenizer, texts: Extent, workspace: Workspace
) -> PCollection[None]:
    """Write the figures to the workspace, where the launcher finds them."""
    findings = pipeline | ListShards(recipe.out, version) | beam.FlatMap(_measure, recipe, tokenizer, texts, workspace)
    return findings | Merge(merged_findings) | beam.Map(_report, texts, workspace)


def _measure(
    stored: StoredShard, recipe: Recipe, tokenizer: PinnedTokenizer, texts: Extent, workspace: Workspace
) -> Iterator[Any]:
    if stored.split != TRAIN:
        return
    _, matcher = matcher_of(texts)
    for table, words in shard_words(recipe.out, stored.shard, recipe, tokenizer.load()):
        rows = np.arange(len(table))
        matches = matcher.find(words, rows, identities=column(table, "hash"))
        yield meter_of(texts).measure(words, rows, table, matches)
        workspace.beat(input_bytes=int(column(table, "text_bytes").sum()))


def _report(findings: Any, texts: Extent, workspace: Workspace) -> None:
    meter = meter_of(texts)
    figures = meter.figures(findings)
    for number, name in enumerate(meter.groups.names):
        if meter.groups.is_benchmark(number):
            items, fields = meter.groups.findings(number, findings.copied), meter.groups.fields(number)
            figures[name] = msgspec.structs.replace(figures[name], items=items, fields=fields)
    files.write(workspace.own("overlap.json"), msgspec.json.encode(figures), workspace.scratch)
