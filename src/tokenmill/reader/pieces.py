"""Finds the documents in rows, and takes out those that have been removed, are to be skipped or have been used.

A row that loses a document closes up and is padded at its end. No other row changes, so nothing repeats or is missed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill.reader.layout import NEVER
from tokenmill.reader.rows import Rows
from tokenmill.reader.stretches import joined, split_at
from tokenmill.reader.used import Ranges, Used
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
    ids: Array
    """The document's id in the layout."""

    @property
    def inputs(self) -> Ranges:
        """The inputs whose labels lie within the pieces."""
        return Ranges(self.ids, self.offsets, self.offsets + self.stretches["size"] - 1)

    def take(self, indices: Array) -> "Pieces":
        return Pieces._make(values.take(indices) for values in self)


def pieces_of(
    rows: Rows, stretches: Array, edition: int, skipped: Skipped | None = None, used: Used | None = None
) -> Pieces:
    """Split stretches of `rows` by document, without what an edition no longer has, is skipped or has been used."""
    pieces = _by_document(rows, stretches)
    was_full = np.bincount(pieces.stretches["row"], pieces.stretches["size"]) > rows.length
    is_last = np.append(pieces.stretches["row"][1:] != pieces.stretches["row"][:-1], True)
    is_kept = pieces.removed_in > edition
    if skipped:
        is_there = pieces.removed_in == NEVER
        for shard in np.unique(pieces.stretches["shard"][is_there]).tolist():
            is_in_shard = is_there & (pieces.stretches["shard"] == shard)
            is_kept &= ~(is_in_shard & np.isin(pieces.documents, skipped(shard)))
    kept = np.flatnonzero(is_kept)
    pieces = pieces.take(kept)
    ends_full_row = is_last[kept] & was_full[pieces.stretches["row"]]
    if used:
        pieces, origins = _unused(pieces, used)
        ends_full_row = ends_full_row[origins]
    return _closed_up(pieces, ends_full_row, rows.length)


def inputs_of(rows: Rows, stretches: Array) -> Ranges:
    """Return the inputs of each document that these stretches of `rows` had when the rows were cut."""
    return _by_document(rows, stretches).inputs


def readable_stretches(rows: Rows, stretches: Array, edition: int, skipped: Skipped | None, used: Used | None) -> Array:
    """Return the stretches of the opened version that hold what is left of these stretches of `rows`."""
    layout = rows.layout
    if layout.is_current and not skipped and not used:
        return stretches
    shards = np.unique(stretches["shard"])
    has_lost = (layout.changed_in[shards] != NEVER).any()
    if used:
        has_lost |= np.isin(layout.numbers[shards], used.shard_numbers).any()
    if has_lost or (skipped and any(len(skipped(shard)) for shard in layout.current[shards].tolist())):
        return pieces_of(rows, stretches, edition, skipped, used).stretches
    found = stretches.copy()
    found["shard"] = layout.current[stretches["shard"]]
    return found


def emptied_rows(rows: Rows, shard: int, edition: int, used: Used | None) -> Array:
    """Return the indices of a shard's rows of which an edition has nothing left that is not used."""
    indices = np.arange(rows.counts(np.array([shard]))[0])
    if not len(indices):
        return indices
    stretches = rows.stretches(np.full(len(indices), shard), indices)
    return np.setdiff1d(indices, pieces_of(rows, stretches, edition, used=used).stretches["row"])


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
    return Pieces(
        table, indices_now, offsets, layout.sources[documents], layout.removed_in[documents], layout.ids[documents]
    )


def _unused(pieces: Pieces, used: Used) -> tuple[Pieces, Array]:
    """Take the used parts out of pieces. Also returns the index of the piece from which each result is.

    What follows a used part starts from a BOS, and what precedes one counts as cut.
    """
    is_touched = used.touches(pieces.ids)
    touched = np.flatnonzero(is_touched)
    indices, unused = used.unused(pieces.take(touched).inputs)
    origins = np.sort(np.concatenate([np.flatnonzero(~is_touched), touched[indices]]))
    found = pieces.take(origins)
    parts = np.flatnonzero(is_touched[origins])
    whole = found.take(parts).inputs
    table = found.stretches
    table["start"][parts] += unused.starts - whole.starts
    table["size"][parts] = unused.stops - unused.starts + 1
    table["packed"][parts] |= unused.starts > whole.starts
    table["cut"][parts] |= unused.stops < whole.stops
    found.offsets[parts] = unused.starts
    return found, origins


def _closed_up(pieces: Pieces, ends_full_row: Array, length: int) -> Pieces:
    """Mend the ends of rows that have become shorter. `ends_full_row` tells which pieces were last in a full row.

    A full row's last token is only a label. Once the row closes up, that token is an input whose own label belongs to
    the next row, so its stretch counts as cut. If the stretch is just a BOS, the padding stands in for it.
    """
    table = pieces.stretches
    is_shorter = np.bincount(table["row"], table["size"])[table["row"]] <= length
    has_moved_last_token = ends_full_row & is_shorter
    table["cut"] |= has_moved_last_token
    return pieces.take(np.flatnonzero(~(has_moved_last_token & (table["size"] == 1))))
