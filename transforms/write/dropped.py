"""Record drops: every dropped row goes into the ledger, and bad rows into a rejects file as well."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

import apache_beam as beam
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import DroppedPage
from tokenmill.schemas.part import Segment
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.tables import DROPPED, column, parquet_bytes, table_of
from tokenmill.stages.registry import REASONS, in_order
from tokenmill.storage.work.segments import read_table
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import PrefixSums, prefix_sums

PAGE_ROWS = 1_000_000
# A bad row has a cause and an excerpt, and takes as much memory as this many other rows.
_BAD_ROW_WEIGHT = 20
_NAMES = pa.array([REASONS[code].name if code in REASONS else None for code in range(256)])

Page = tuple[int, DroppedPage]
"""A page of the ledger, with a number that sorts it among the others."""


@dataclass(frozen=True)
class Drops:
    """The dropped rows of a part or a shard, which themselves stay in storage, or those of a small table."""

    position: int
    segment: Segment | pa.Table
    status: Array
    causes: pa.Array | None = None

    def table(self) -> pa.Table:
        rows = np.flatnonzero(self.status >= Status.BAD_ROW)
        whole = read_table(self.segment) if isinstance(self.segment, Segment) else self.segment
        table, status = whole.take(rows), self.status[rows]
        columns = {name: pa.nulls(len(rows)) for name in DROPPED.names if name not in table.column_names}
        columns["reason"] = _NAMES.take(status)
        columns["id"] = table["id"].fill_null("")
        if "text_bytes" in table.column_names:
            columns["hash"] = table["hash"].take(pa.array(np.arange(len(rows)), mask=column(table, "text_bytes") == 0))
        if self.causes is not None:
            of_bad_rows = columns["cause"] if "cause" in columns else table["cause"]
            columns["cause"] = pc.coalesce(self.causes.take(rows).cast(pa.string()), of_bad_rows.cast(pa.string()))
        return table_of(DROPPED, columns, table)


@transform
def RecordDrops(drops: PCollection[Drops], workspace: Workspace) -> PCollection[Page]:
    """Write the dropped rows in input order, as pages of about PAGE_ROWS."""
    paged = drops | beam.Map(_by_page, prefix_sums(drops, "rows", _weight))
    return paged | beam.GroupByKey() | beam.Map(_write, workspace)


def _weight(drops: Drops) -> int:
    dropped, bad = np.count_nonzero(drops.status > Status.BAD_ROW), np.count_nonzero(drops.status == Status.BAD_ROW)
    return int(dropped + _BAD_ROW_WEIGHT * bad)


def _by_page(drops: Drops, rows: PrefixSums) -> tuple[int, Drops]:
    return rows.before(drops.position) // PAGE_ROWS, drops


def _write(page: tuple[int, Iterable[Drops]], workspace: Workspace) -> Page:
    tables = [drops.table() for drops in sorted(page[1], key=attrgetter("position"))]
    return page[0], write_page(workspace, pa.concat_tables(tables))


def write_page(workspace: Workspace, table: pa.Table) -> DroppedPage:
    bad = table.filter(pc.equal(table["reason"], "bad_row")).drop_columns(["hash", "reason", "id"])
    rejects = b"".join(msgspec.json.Encoder().encode_lines(batch.to_pylist()) for batch in bad.to_batches(4096))
    counts = {item["values"]: item["counts"] for item in pc.value_counts(table["reason"]).to_pylist()}
    return DroppedPage(
        dropped=in_order(counts),
        file=workspace.publish("ledger/dropped-{}.parquet", parquet_bytes(table)),
        rejects=workspace.publish("ledger/rejects-{}.jsonl", rejects) if rejects else None,
    )
