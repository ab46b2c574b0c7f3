"""Go through the parent's dropped rows. Those of files that have changed or gone leave the ledger, and those
that are taken down get that as their reason."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.keys import Array
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.tables import DROPPED, table_of
from tokenmill.stages.registry import DELIBERATE, REASONS
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.write.dropped import Page, write_page

_AFTER_EXCLUDED = [status for status in REASONS if status > Status.EXCLUDED]


@transform
def RewriteDropped(
    pages: PCollection[Page], workspace: Workspace, restored: Sequence[PCollection[tuple[int, Array]]]
) -> tuple[PCollection[Page], PCollection[Array]]:
    """The pages that stay, and rows of a stale file's index and how many of its rows were dropped on purpose.

    `restored` has page numbers with the indices of rows that are being read again, which leave too.
    """
    rewrite = beam.FlatMap(_rewrite, workspace).with_outputs("excluded", main="pages")
    outputs = (pages, *restored) | beam.CoGroupByKey() | rewrite
    return outputs.pages, outputs.excluded


def _rewrite(joined: Any, workspace: Workspace) -> Iterator[Any]:
    number, ((page,), *restored) = joined
    read_again = [rows for group in restored for rows in group]
    if len(plans.read_stale(workspace)) or read_again or plans.read_exclusions(workspace):
        table = read_listed_table(workspace.root, page.file, DROPPED)
        stale_index = plans.file_index(table, plans.read_stale(workspace))
        leaving = stale_index >= 0
        excluded = np.unique(stale_index[leaving & has_reason(table, DELIBERATE)], return_counts=True)
        yield beam.pvalue.TaggedOutput("excluded", np.column_stack(excluded))
        for rows in read_again:
            leaving[rows] = True
        if leaving.all():
            return
        taken_down = plans.read_exclusions(workspace).matches(table) & has_reason(table, _AFTER_EXCLUDED)
        if leaving.any() or taken_down.any():
            columns = {
                "reason": pc.if_else(taken_down, REASONS[Status.EXCLUDED].name, table["reason"]),
                "cause": pc.if_else(taken_down, None, table["cause"]),
            }
            page = write_page(workspace, table_of(DROPPED, columns, table).filter(~leaving))
    yield number, page


def has_reason(page: pa.Table, statuses: Iterable[int]) -> Array:
    return pc.is_in(page["reason"], pa.array([REASONS[status].name for status in statuses])).to_numpy()
