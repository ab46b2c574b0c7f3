"""Tables of stretches. A stretch is a slice of a shard, and a row is a few stretches end to end."""

from collections.abc import Sequence

import numpy as np

from tokenmill.schemas.keys import Array
from tokenmill.schemas.ragged import offsets_of

# The stretches of one `row` stand together and in order. In a `packed` stretch, a BOS takes the place of the first
# token. A `cut` stretch stops inside a document, so the BOS that follows it is no label to train on.
STRETCH = np.dtype(
    [("row", int), ("shard", int), ("start", int), ("size", int), ("packed", bool), ("cut", bool)], align=True
)


def stretch_table(row: Array, **columns: Array | int) -> Array:
    """Return a table with these columns, and zeros in the others."""
    table = np.zeros(len(row), STRETCH)
    for name, values in {"row": row, **columns}.items():
        table[name] = values
    return table


def ranges(firsts: Array, counts: Array) -> Array:
    """Return so many consecutive numbers from each first one, end to end."""
    found: Array = np.arange(counts.sum()) + np.repeat(firsts - offsets_of(counts)[:-1], counts)
    return found


def split_at(table: Array, edges: Array) -> tuple[Array, Array]:
    """Split stretches at these ascending positions. Also returns the index of the edge before each piece."""
    first_edges = edges.searchsorted(table["start"], "right") - 1
    counts = edges.searchsorted(table["start"] + table["size"]) - first_edges
    pieces = table.repeat(counts)
    edges_before = ranges(first_edges, counts)
    stops = np.minimum(pieces["start"] + pieces["size"], edges[edges_before + 1])
    pieces["start"] = np.maximum(pieces["start"], edges[edges_before])
    pieces["size"] = stops - pieces["start"]
    is_real = pieces["size"] > 0
    return pieces.compress(is_real), edges_before[is_real]


def joined(tables: Sequence[Array]) -> Array:
    """Return tables of stretches end to end."""
    # NumPy joins and indexes records field by field, which is ten times slower than joining bytes and using `take`.
    return np.frombuffer(bytearray().join(each.view(np.uint8).data for each in tables), STRETCH)


def by_row(tables: Sequence[Array]) -> Array:
    """Join tables and sort them by row. The stretches of a row keep their order."""
    table = joined(tables)
    return table.take(np.argsort(table["row"], kind="stable"))
