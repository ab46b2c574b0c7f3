"""Works out where each stretch of tokens goes in its batch.

Many batches are planned at once, since that costs about as much as planning one.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tokenmill.reader.shard_arrays import PADDING, Spans
from tokenmill.reader.stretches import by_row, stretch_table
from tokenmill.schemas.keys import Array
from tokenmill.schemas.ragged import offsets_of


class BatchPlan(NamedTuple):
    """What one batch is made of. Flat indices count along its rows, of `length` places each."""

    places: Array
    sources: Array | None
    """Each row's source, where a row has only one."""
    spans: Spans
    """End to end, these give rows of `length` + 1 tokens."""
    label_starts: list[int]
    """The spans' starts without each row's first token."""
    firsts: Array
    """The flat index of each span's first token."""
    packed: Array
    """The flat indices of the inputs at which a packed stretch starts."""
    untrained: list[int]
    """The flat indices of the labels that follow a stretch which was cut."""
    short: list[tuple[int, int]]
    """Each row that has padding, and its number of labels."""
    edges: Array
    """The flat indices at which a row, its padding or a packed stretch starts, and lastly the batch's size."""


def plan_batches(
    stretches: Array, places: Array, sources: Array | None, batch_starts: Array, length: int
) -> list[BatchPlan]:
    """Divide rows into batches.

    Args:
        stretches: What the rows consist of. A filler row has no stretch.
        places: Each row's place in the run.
        sources: Each row's source, if every row has only one.
        batch_starts: The index of each batch's first row, and lastly the number of rows.
        length: The labels in a row.
    """
    batch_sizes = np.diff(batch_starts)
    row_in_batch = np.arange(len(places)) - batch_starts[:-1].repeat(batch_sizes)
    filled = np.bincount(stretches["row"], stretches["size"], len(places)).astype(np.int64)
    padded = np.flatnonzero(filled <= length)
    short = np.flatnonzero(filled < length)
    table = by_row([stretches, stretch_table(padded, shard=PADDING, size=length + 1 - filled[padded])])
    rows, shards, starts, sizes = (np.ascontiguousarray(table[name]) for name in ("row", "shard", "start", "size"))
    packed = table["packed"]
    cut = table["cut"]
    columns = offsets_of(sizes)[:-1] - rows * (length + 1)
    firsts = row_in_batch[rows] * length + columns

    def by_batch(values: Any, rows_of_values: Array) -> list[Any]:
        return _divided(values, rows_of_values.searchsorted(batch_starts))

    is_edge = (columns == 0) | packed | ((shards == PADDING) & (columns < length))
    edge_starts = rows[is_edge].searchsorted(batch_starts)
    edges = np.insert(firsts[is_edge], edge_starts[1:], batch_sizes * length)
    spans = [by_batch(values.tolist(), rows) for values in (shards, starts, starts + sizes)]
    short_rows = list(zip(row_in_batch[short].tolist(), filled[short].tolist(), strict=True))
    fields = {
        "places": _divided(places, batch_starts),
        "sources": [None] * len(batch_sizes) if sources is None else _divided(sources, batch_starts),
        "spans": list(map(Spans, *spans)),
        "label_starts": by_batch((starts + (columns == 0)).tolist(), rows),
        "firsts": by_batch(firsts, rows),
        "packed": by_batch(firsts[packed], rows[packed]),
        "untrained": by_batch((firsts + sizes - 1)[cut].tolist(), rows[cut]),
        "short": by_batch(short_rows, short),
        # One edge has been inserted for each earlier batch, which shifts the starts.
        "edges": _divided(edges, edge_starts + np.arange(len(edge_starts))),
    }
    return list(map(BatchPlan, *(fields[name] for name in BatchPlan._fields)))


def _divided(values: Any, starts: Array) -> list[Any]:
    return [values[start:stop] for start, stop in pairwise(starts.tolist())]
