"""The held-out documents of a version, with the ids and groups that also keep a row out of train."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from tokenmill.schemas.ids import HeldOutIds
from tokenmill.schemas.keys import Array, among, groups
from tokenmill.schemas.manifest import QuotaResult
from tokenmill.schemas.part import Part
from tokenmill.schemas.tables import HELD_OUT, column, padded
from tokenmill.selection.rows import file_numbers
from tokenmill.storage.work.parts import rows_of

# `position` and `index` name the part and the row in it. They are null for a document that has no row any more.
CANDIDATES = pa.schema(
    [
        *HELD_OUT,
        *((name, pa.int64()) for name in ("position", "index", "file_number", "source_bytes")),
        *((name, pa.uint64()) for name in ("key", "group")),
        ("named", pa.bool_()),
        # Whether this run has withdrawn the document for a takedown.
        ("excluded", pa.bool_()),
    ]
)


@dataclass
class HeldOut:
    """Every document ever held out, in the order of its split. This is a side input, so it must fit in memory."""

    table: pa.Table = field(default_factory=CANDIDATES.empty_table)
    ids: HeldOutIds = field(default_factory=HeldOutIds)
    quotas: list[QuotaResult] = field(default_factory=list)
    groups: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    """The hashes of the documents' groups."""

    @cached_property
    def identities(self) -> Array:
        return np.sort(column(self.table, "identity"))

    @cached_property
    def _all_hashes(self) -> Array:
        source_hashes = column(self.table.select(["source_hash"]).drop_null(), "source_hash")
        return np.sort(np.concatenate([self.identities, source_hashes]))

    def has_text_of(self, rows: pa.Table) -> Array:
        """Tell which rows have a held-out text. What a row said before its source's function ran counts too.

        So a held-out row stays out of train when that function is added, changed or removed.
        """
        found = among(column(rows, "identity"), self._all_hashes)
        if "source_hash" in rows.column_names:
            found |= among(column(rows, "source_hash"), self._all_hashes)
        return found

    @cached_property
    def _by_part(self) -> dict[int, Array]:
        return dict(groups(self.table["position"].fill_null(-1).to_numpy()))

    def in_part(self, part: Part) -> tuple[Array, Array]:
        """Return a part's held-out documents: their ranks in this table, and their rows in the part."""
        ranks = self._by_part.get(part.position, np.empty(0, np.int64))
        return ranks, self.table["index"].take(ranks).to_numpy()


def groups_of(documents: pa.Table) -> Array:
    """Return the sorted hashes of the groups that these documents are in."""
    return np.setdiff1d(documents["group"].fill_null(0).to_numpy(), np.zeros(1, np.uint64))


def candidates(part: Part, rows: Array, split: str, keys: Array | None = None) -> pa.Table:
    """Return these rows of a part as a table of CANDIDATES. Without keys, they count as named by the user."""
    table, _ = rows_of(part)
    columns = {
        "split": pa.repeat(split, len(rows)),
        "state": pa.repeat("present", len(rows)),
        "position": np.full(len(rows), part.position),
        "index": rows,
        "file_number": file_numbers(part, table)[rows],
        "key": np.zeros(len(rows), np.uint64) if keys is None else keys,
        "named": np.full(len(rows), keys is None),
    }
    return padded(
        CANDIDATES, columns, table.select([n for n in CANDIDATES.names if n in table.column_names]).take(rows)
    )
