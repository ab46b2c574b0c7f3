"""Sums up the sizes of a shard's documents for its entry in the manifest."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.keys import Array
from tokenmill.schemas.packed_rows import PackedRows, count_rows

# The sizes themselves serve every row length, but a real shard has thousands of distinct ones. Those would swell the
# manifest and take the loader milliseconds for each shard, so such a shard records its rows for the usual lengths.
_MOST_SIZES = 32
_USUAL_LENGTHS = [2**power for power in range(7, 18)]


def packed_rows_of(documents: pa.Table) -> list[PackedRows]:
    """Return the records for a shard. Its table needs `source`, `tokens` and any `word_count`."""
    columns = [name for name in ("tokens", "word_count") if name in documents.column_names]
    sources = sorted(pc.unique(documents["source"]).to_pylist())
    records = []
    for name in columns:
        in_words = name == "word_count"
        sizes = documents[name].to_numpy()
        records.append(_record(None, sizes, in_words))
        if len(sources) > 1:
            for source in sources:
                is_own = pc.equal(documents["source"], source).to_numpy()
                records.append(_record(source, sizes[is_own], in_words))
    return records


def _record(source: str | None, sizes: Array, in_words: bool) -> PackedRows:
    counts = size_counts(sizes)
    record = PackedRows(source=source, in_words=in_words, longest=max(counts))
    if len(counts) <= _MOST_SIZES:
        return msgspec.structs.replace(record, sizes=counts)
    rows = {length: count_rows(counts, length, in_words) for length in _USUAL_LENGTHS}
    return msgspec.structs.replace(record, rows=rows)


def size_counts(sizes: Array) -> dict[int, int]:
    """Return how often each size occurs."""
    distinct, counts = np.unique(sizes, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))
