"""Finds the documents in rows, and takes out those that have been removed or are to be skipped.

A row that loses a document closes up and is padded at its end. No other row changes, so nothing repeats or is missed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill.reader.layout import NEVER
from tokenmill.reader.rows import Rows
from tokenmill.reader.stretches import joined, split_at
from tokenmill.schemas.keys import Array, groups
from tokenmill.schemas.ragged import offsets_of

Skipped = Callable[[int], Array]
"""Given a shard's index in the opened version, returns the indices of its documents that are to be skipped."""


class Pieces(NamedTuple):
    """Stretches that each lie within one document. Each array has an item for each stretch."""

    stretches: Array
    """These point into the opened version. The shard and start of a removed document mean nothing."""
    documents: Array
    """The document's index in its shard of the opened version."""
    offsets: Array
    """Where the stretch starts within its document."""
    sources: Array
    """Indices into the layout's sources."""
    removed_in: Array
    """The version that removed the document, or NEVER."""

    def take(self, indices: Array) -> "Pieces":
        return Pieces._make(values.take(indices) for values in self)


def pieces_of(rows: Rows, stretches: Array, edition: int, skipped: Skipped | None = None) -> Pieces:
    """Split stretches of `rows` by document, without those that an edition no longer has and those that are skipped."""
    pieces = _by_document(rows, stretches)
    is_kept = pieces.removed_in > edition
    if skipped:
        is_there = pieces.removed_in == NEVER
        for shard in np.unique(pieces.stretches["shard"][is_there]).tolist():
            is_in_shard = is_there & (pieces.stretches["shard"] == shard)
            is_kept &= ~(is_in_shard & np.isin(pieces.documents, skipped(shard)))
    return _closed_up(pieces, is_kept, rows.length)


def readable_stretches(rows: Rows, stretches: Array, edition: int, skipped: Skipped | None) -> Array:
    """Return the stretches of the opened version that hold what is left of these stretches of `rows`."""
    layout = rows.layout
    if layout.is_current and not skipped:
        return stretches
    shards = np.unique(stretches["shard"])
    has_lost = (layout.changed_in[shards] != NEVER).any()
    if has_lost or (skipped and any(len(skipped(shard)) for shard in layout.current[shards].tolist())):
        return pieces_of(rows, stretches, edition, skipped).stretches
    found = stretches.copy()
    found["shard"] = layout.current[stretches["shard"]]
    return found


def emptied_rows(rows: Rows, shard: int, edition: int) -> Array:
    """Return the indices of a shard's rows of which an edition has nothing left."""
    indices = np.arange(rows.counts(np.array([shard]))[0])
    if not len(indices):
        return indices
    stretches = rows.stretches(np.full(len(indices), shard), indices)
    return np.setdiff1d(indices, pieces_of(rows, stretches, edition).stretches["row"])


def _by_document(rows: Rows, stretches: Array) -> Pieces:
    # For a while, each stretch's row is its own index, by which the pieces are put back in order.
    numbered = stretches.copy()
    numbered["row"] = np.arange(len(stretches))
    parts = [_in_shard(rows, shard, numbered.take(chosen)) for shard, chosen in groups(stretches["shard"])]
    tables, *columns = zip(*parts, strict=True)
    pieces = Pieces._make([joined(tables), *map(np.concatenate, columns)])
    pieces = pieces.take(np.argsort(pieces.stretches["row"], kind="stable"))
    pieces.stretches["row"] = stretches["row"][pieces.stretches["row"]]
    return pieces


def _in_shard(rows: Rows, shard: int, stretches: Array) -> Pieces:
    layout = rows.layout.shard(shard)
    sizes = rows.sizes(shard)
    starts_then = offsets_of(sizes)
    table, documents = split_at(stretches, starts_then)
    offsets = table["start"] - starts_then[documents]
    is_there = layout.removed_in == NEVER
    table["shard"] = rows.layout.current[shard]
    table["start"] = offsets_of(sizes * is_there)[documents] + offsets
    indices_now = offsets_of(is_there)[documents]
    return Pieces(table, indices_now, offsets, layout.sources[documents], layout.removed_in[documents])


def _closed_up(pieces: Pieces, is_kept: Array, length: int) -> Pieces:
    """Drop the pieces that are not kept.

    A full row's last token is only a label. Once the row closes up, that token is an input whose own label belongs to
    the next row, so its stretch counts as cut. If the stretch is just a BOS, the padding stands in for it.
    """
    table = pieces.stretches
    row = table["row"]
    is_full = np.bincount(row, table["size"]) > length
    has_lost = np.bincount(row, ~is_kept) > 0
    is_last = np.append(row[1:] != row[:-1], True)
    has_moved_last_token = is_last & (is_full & has_lost)[row]
    table["cut"] |= has_moved_last_token
    return pieces.take(np.flatnonzero(is_kept & ~(has_moved_last_token & (table["size"] == 1))))
