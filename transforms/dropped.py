"""Record drops: every dropped row goes into the ledger, and bad rows into a rejects file as well."""

from collections.abc import Iterable, Iterator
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
from tokenmill.schemas.tables import DROPPED, REASONS, Fate, parquet_bytes, table_of
from tokenmill.storage.segments import read_table
from tokenmill.storage.workspace import Workspace
from tokenmill.transforms.grouping import GroupByKey, PCollection, RunningTotal, running_total

PAGE_ROWS = 1_000_000
# A bad row has a cause and an excerpt, and takes as much memory as this many other rows.
_BAD_ROW_WEIGHT = 20


@dataclass(frozen=True)
class Drops:
    """The dropped rows of a part or a shard. The rows themselves stay in storage."""

    position: int
    segment: Segment
    fate: Array

    def table(self) -> pa.Table:
        rows = np.flatnonzero(self.fate >= Fate.BAD_ROW)
        table, fate = read_table(self.segment).take(rows), self.fate[rows]
        columns = {name: pa.nulls(len(rows)) for name in DROPPED.names if name not in table.column_names}
        columns["reason"] = pa.array(REASONS).take(fate - Fate.BAD_ROW)
        columns["hash"] = table["hash"].take(pa.array(np.arange(len(rows)), mask=fate < Fate.HELD_OUT_COPY))
        return table_of(DROPPED, columns, table)


class RecordDrops(beam.PTransform):
    """Drops → (number, DroppedPage)."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace

    def expand(self, drops: PCollection) -> PCollection:
        paged = drops | beam.Map(_by_page, running_total(drops, "rows", _weight))
        return paged | GroupByKey() | beam.FlatMap(_write, self._workspace)


def _weight(drops: Drops) -> tuple[int, int]:
    dropped, bad = np.count_nonzero(drops.fate > Fate.BAD_ROW), np.count_nonzero(drops.fate == Fate.BAD_ROW)
    return drops.position, int(dropped + _BAD_ROW_WEIGHT * bad)


def _by_page(drops: Drops, rows: RunningTotal) -> tuple[int, Drops]:
    return rows.before(drops.position) // PAGE_ROWS, drops


def _write(page: tuple[int, Iterable[Drops]], workspace: Workspace) -> Iterator[tuple[int, DroppedPage]]:
    tables = [drops.table() for drops in sorted(page[1], key=attrgetter("position"))]
    yield page[0], write_page(workspace, pa.concat_tables(tables))


def count_reasons(table: pa.Table) -> dict[str, int]:
    counts = {item["values"]: item["counts"] for item in pc.value_counts(table["reason"]).to_pylist()}
    return {reason: counts[reason] for reason in REASONS if reason in counts}


def write_page(workspace: Workspace, table: pa.Table) -> DroppedPage:
    bad = table.filter(pc.equal(table["reason"], "bad_row")).drop_columns(["hash", "reason"])
    rejects = b"".join(msgspec.json.Encoder().encode_lines(batch.to_pylist()) for batch in bad.to_batches(4096))
    return DroppedPage(
        dropped=count_reasons(table),
        file=workspace.publish("ledger/dropped-{}.parquet", parquet_bytes(table)),
        rejects=workspace.publish("ledger/rejects-{}.jsonl", rejects) if rejects else None,
    )
