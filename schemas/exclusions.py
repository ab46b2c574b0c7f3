"""Takedowns: the hashes and ids of documents that must be in no split, in this version or any later one."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.ids import HeldOutIds
from tokenmill.schemas.keys import Array, among
from tokenmill.schemas.tables import EXCLUSIONS, column


def parse_hash(text: str) -> bytes | None:
    """The hash that 32 hex digits stand for, or None for any other text."""
    return bytes.fromhex(text) if re.fullmatch("[0-9a-fA-F]{32}", text) else None


def _trimmed_ids(rows: pa.Table) -> pa.Table:
    """Blanks around a line of a list mean nothing, so those around an id cannot count either."""
    return pa.table({"source": rows["source"], "id": pc.utf8_trim_whitespace(rows["id"])})


@dataclass
class Exclusions:
    """Sorted rows of EXCLUSIONS. Each bars a `hash`, an `id`, or both."""

    table: pa.Table = field(default_factory=EXCLUSIONS.empty_table)

    @classmethod
    def of(cls, rows: Iterable[dict[str, object]]) -> "Exclusions":
        return cls().adding(pa.Table.from_pylist(list(rows), EXCLUSIONS))

    @classmethod
    def parse(cls, entries: Iterable[str], sources: Sequence[str]) -> "Exclusions":
        """An entry is an id in any source, or one of the `sources`, a tab and an id. It may be a hash as well."""

        def row(entry: str) -> dict[str, object]:
            source, tab, rest = entry.partition("\t")
            if tab and source in sources:
                return {"entry": entry, "found": False, "source": source, "id": rest}
            return {"entry": entry, "found": False, "hash": parse_hash(entry), "id": entry}

        return cls.of(map(row, entries))

    def adding(self, *tables: pa.Table) -> "Exclusions":
        distinct = pa.concat_tables([self.table, *tables]).group_by(EXCLUSIONS.names, use_threads=False).aggregate([])
        return Exclusions(distinct.sort_by([(name, "ascending") for name in EXCLUSIONS.names]))

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def _hashes(self) -> Array:
        return np.sort(column(self.table.select(["hash"]).drop_null(), "hash"))

    @cached_property
    def _ids(self) -> tuple[pa.Array, HeldOutIds]:
        """Those that count in any source, and those that count in one."""
        ids = _trimmed_ids(self.table)
        return ids.filter(pc.field("source").is_null())["id"].drop_null().combine_chunks(), HeldOutIds(ids.drop_null())

    def matches(self, rows: pa.Table) -> Array:
        """Which of these rows, with `hash`, `source` and `id`, are barred."""
        if not (len(self) and len(rows)):
            return np.zeros(len(rows), bool)
        (anywhere, by_source), ids = self._ids, _trimmed_ids(rows)
        found: Array = among(column(rows, "hash"), self._hashes) & rows["hash"].is_valid().to_numpy()
        found |= pc.is_in(ids["id"], anywhere).to_numpy() | by_source.matches(ids)
        return found

    @property
    def found(self) -> set[str]:
        """The entries that have matched a row."""
        return set(self.table.filter(pc.field("found"))["entry"].to_pylist())
