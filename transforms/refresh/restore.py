"""Deduplication across versions: when the copy of a text that train had leaves, a duplicate is read in its place."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.formats.planning import unit_name
from tokenmill.schemas.keys import Array, among, groups, halves, mix
from tokenmill.schemas.plan import Piece, Unit
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.tables import DROPPED, column
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import GroupAll
from tokenmill.transforms.refresh.dropped import has_reason
from tokenmill.transforms.select.deduplicate import COPY, KEPT, Bucket, bucketed, ranked
from tokenmill.transforms.write.dropped import Page

_ROW_BITS = 40
# In place of a file's number, marks a text that its source has no room for.
_OVER_BUDGET = -2


def _staying(page: Page, workspace: Workspace, *statuses: Status) -> tuple[pa.Table, Array]:
    table = read_listed_table(workspace.root, page[1].file, DROPPED)
    leaving = plans.is_stale(workspace, table) | plans.read_exclusions(workspace).matches(table)
    indices = np.flatnonzero(has_reason(table, statuses) & ~leaving)
    return table.take(indices), indices


def unusable_copies(page: Page, workspace: Workspace, buckets: int) -> Iterator[Bucket]:
    """The texts whose first copy was dropped for its tokens. Any other copy would be too, and stays a duplicate."""
    if page[1].dropped.keys() & {"no_tokens", "lossy"}:
        yield from bucketed(column(_staying(page, workspace, Status.NO_TOKENS, Status.LOSSY)[0], "hash"), buckets)


@transform
def RestoreDuplicates(
    pages: PCollection[Page],
    workspace: Workspace,
    recipe: Recipe,
    buckets: int,
    existing: Sequence[PCollection[Bucket]],
    digests: dict[str, str],
    first_unit: int,
) -> tuple[PCollection[Unit], PCollection[tuple[int, Array]]]:
    """Units that read again duplicates of the texts with no `existing` copy, and the pages and indices of those rows.

    The first duplicate in each source is read, as its source may have room in its budget. In a source with ids all
    are, as any of them may turn out to have a held-out id. `digests` name each source's parts.
    """
    sources = [source.name for source in recipe.sources]
    with_ids = list(map(sources.index, recipe.sources_with_ids))
    duplicates = pages | beam.FlatMap(_duplicates, workspace, buckets, sources, with_ids)
    replacements = beam.FlatMap(_replacements, with_ids).with_outputs("in_ledger", main="in_file")
    found = (duplicates, *existing) | "By hash" >> GroupAll() | replacements
    return found.in_file | "By file" >> beam.GroupByKey() | beam.Map(
        _unit, workspace, digests, first_unit
    ), found.in_ledger


def _duplicates(
    page: Page, workspace: Workspace, buckets: int, sources: list[str], with_ids: list[int]
) -> Iterator[Bucket]:
    if page[1].dropped.keys() & {"duplicate", "over_budget"}:
        table, indices = _staying(page, workspace, Status.DUPLICATE, Status.OVER_BUDGET)
        numbers = plans.file_index(table, plans.read_inputs(workspace))
        fields = {
            "source": pc.index_in(table["source"], pa.array(sources)).to_numpy(),
            "file": np.where(has_reason(table, [Status.OVER_BUDGET]), _OVER_BUDGET, numbers),
            "batch": column(table, "row"),
            "index": (page[0] << _ROW_BITS) + indices,
        }
        for bucket, records in bucketed(column(table, "hash"), buckets, **fields):
            yield bucket, _contenders([records], with_ids).tobytes()


def _contenders(records: Iterable[bytes], with_ids: list[int]) -> Array:
    """Drop the duplicates that another row of their source stands for: an earlier one, or one that is over budget."""
    copies = ranked(records)[0]
    high, low = halves(copies["hash"])
    _, first, group = np.unique(mix(mix(high, copies["source"]), low), return_index=True, return_inverse=True)
    wanted = np.isin(copies["source"], with_ids) & (copies["file"][first][group] >= 0)
    wanted[first] = True
    contenders: Array = copies[wanted]
    return contenders


def _replacements(bucket: tuple[int, Iterable[bytes]], with_ids: list[int]) -> Iterator[Any]:
    copies = np.frombuffer(b"".join(bucket[1]), COPY)
    kept = copies["file"] == KEPT
    orphans = copies[~among(copies["hash"], np.sort(copies["hash"][kept]))]
    chosen = _contenders([orphans.tobytes()], with_ids)
    chosen = chosen[chosen["file"] >= 0]
    for file, rows in groups(chosen["file"]):
        yield file, chosen["batch"][rows]
    for page, rows in groups(chosen["index"] >> _ROW_BITS):
        yield beam.pvalue.TaggedOutput("in_ledger", (page, chosen["index"][rows] % (1 << _ROW_BITS)))


def _unit(group: tuple[int, Iterable[Array]], workspace: Workspace, digests: dict[str, str], first_unit: int) -> Unit:
    number, rows = group[0], np.sort(np.concatenate(list(group[1]))).tolist()
    file = plans.input_file(workspace, number)
    pieces = [Piece(number, file, 0, file.size)]
    return Unit(
        number=first_unit + number, name=unit_name(digests[file.source], pieces, rows), pieces=pieces, only_rows=rows
    )
