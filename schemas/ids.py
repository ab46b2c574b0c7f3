"""Document ids. An id is only compared with ids of the same source.

Once a held-out text has had an id, no row with that id enters train.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tokenmill.schemas.keys import Array
from tokenmill.schemas.tables import HELD_OUT_IDS


def id_text(value: object) -> str | None:
    """A field's value as an id. A blank cell or a NaN is no id, or all such rows would share one."""
    if value is None or value != value:
        return None
    text = value.hex() if isinstance(value, bytes) else str(value).encode(errors="backslashreplace").decode()
    return text if text.strip() else None


def id_hashes(source: str, ids: pa.ChunkedArray) -> Array:
    """A 64-bit hash of each of a source's ids, none of which may be null."""
    seed = xxhash.xxh3_64_intdigest(source.encode())
    hashes = (xxhash.xxh3_64_intdigest(each, seed) for each in ids.cast(pa.binary()).to_pylist())
    return np.fromiter(hashes, np.uint64).view(np.int64)


@dataclass
class HeldOutIds:
    """Every id under which a held-out text has been read, as sorted rows of `source` and `id`."""

    table: pa.Table = field(default_factory=HELD_OUT_IDS.empty_table)

    def adding(self, *tables: pa.Table) -> "HeldOutIds":
        distinct = pa.concat_tables([self.table, *tables]).group_by(HELD_OUT_IDS.names, use_threads=False).aggregate([])
        return HeldOutIds(distinct.sort_by([(name, "ascending") for name in HELD_OUT_IDS.names]))

    @cached_property
    def by_source(self) -> dict[str, pa.Array]:
        sources = self.table["source"]
        ids = self.table["id"].combine_chunks()
        return {name: ids.filter(pc.equal(sources, name).combine_chunks()) for name in sources.unique().to_pylist()}

    def matches(self, rows: pa.Table) -> Array:
        """Which of these rows have one of the ids."""
        found = np.zeros(len(rows), bool)
        for source in self.by_source.keys() & rows["source"].unique().to_pylist():
            found |= pc.and_(pc.equal(rows["source"], source), pc.is_in(rows["id"], self.by_source[source])).to_numpy()
        return found
