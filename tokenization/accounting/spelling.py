"""What each id spells, and the comparison of a document's tokens with its text."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tokenmill.reader.lost_bytes import piece_lengths
from tokenmill.schemas import ragged
from tokenmill.schemas.keys import Array
from tokenmill.tokenization.accounting.kernel import ROW_BYTES, copy_row, kernel

# Stands for an id that spells no text. UTF-8 never holds this byte, so it matches nothing.
UNKNOWN = 0xFF

# A row holds all that most ids need: the first bytes of the piece and, at these places, its weight and its size.
_WEIGHT, _SIZE = ROW_BYTES - 2, ROW_BYTES - 1
# So much text is spelt at a time, and is compared while still in cache.
_GROUP_BYTES = 1 << 18

Tables = tuple[Array, Array, Array, Array]
"""For kernels: the rows and, for the pieces that are longer than those hold, all bytes, offsets and weights."""


class Spelling:
    def __init__(self, pieces: Sequence[bytes | None], textless: Collection[int]) -> None:
        spelt = [
            bytes([UNKNOWN]) if piece is None or index in textless else piece for index, piece in enumerate(pieces)
        ]
        data, offsets = np.frombuffer(b"".join(spelt), np.uint8), ragged.offsets_of(list(map(len, spelt)))
        self.weights = piece_lengths(spelt)
        """The byte length of each id wherever the tokens spell the text."""
        self.lengths_type = ragged.narrowest(int(self.weights.max()))
        rows = np.array(spelt, f"S{ROW_BYTES}").view(np.uint8).reshape(-1, ROW_BYTES)
        rows[:, _WEIGHT], rows[:, _SIZE] = self.weights.clip(max=255), np.diff(offsets).clip(max=255)
        self.tables: Tables = rows.ravel(), data, offsets, self.weights

    def spell(self, ids: Array) -> bytes:
        """The ids' bytes, joined. The ids must lie in the vocabulary."""
        return spell(ids, self.tables).tobytes()

    def starts_with_space(self, ids: Array) -> Array:
        return np.asarray(self.tables[0][::ROW_BYTES][ids] == ord(" "))

    def documents(
        self, ids: Array, starts: Array, stops: Array, sizes: Array, prefix: bool, lengths: Array
    ) -> Iterator[memoryview]:
        """What each ids[start:stop] spells, without a dummy space, or UNKNOWN if that is not of its size.

        Fills `lengths`, which are right only for the documents that spell their text.
        """
        # A text that starts with an allowed special token may get no dummy space.
        spaced = prefix & (stops > starts)
        spaced[spaced] = self.starts_with_space(ids[starts[spaced]])
        places = ragged.offsets_of(sizes + spaced)
        edges = [0, *(np.flatnonzero(np.diff(places[:-1] // _GROUP_BYTES)) + 1), len(sizes)]
        for rows in itertools.starmap(slice, itertools.pairwise(edges)):
            ends = places[rows.start : rows.stop + 1] - places[rows.start]
            spelt = np.empty(ends[-1] + ROW_BYTES + 1, np.uint8)
            fits = _spell_each(ids, starts[rows], stops[rows], ends, self.tables, spelt, lengths)
            lengths[starts[rows][fits & spaced[rows]]] -= 1
            spelt[-1] = UNKNOWN
            firsts, lasts = np.where(fits, [ends[:-1] + spaced[rows], ends[1:]], [[-1], [len(spelt)]]).tolist()
            yield from map(spelt.data.__getitem__, map(slice, firsts, lasts))

    def compare(self, ids: Array, offsets: Array, texts: list[bytes], prefix: bool, lengths: Array) -> Array:
        """Whether each document's tokens spell its text. Fills `lengths`, which are right only where they do."""
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        spelt = self.documents(ids, offsets[:-1], offsets[1:], sizes, prefix, lengths)
        # The sizes are equal, and == would compare a memoryview item by item.
        return np.fromiter(map(bytes.startswith, texts, spelt), bool, len(texts))


@kernel
def _spell_into(ids: Array, tables: Tables, spelt: Array, start: int, stop: int, lengths: Array) -> bool:
    """Whether the ids fill spelt[start:stop] exactly. Up to ROW_BYTES after it are overwritten."""
    # Unsigned indices spare Numba a test for negative ones.
    u: Any = np.uint64
    rows, data, offsets, weights = tables
    at = u(start)
    for index in range(len(ids)):
        token = u(ids[index])
        row = token * u(ROW_BYTES)
        size = u(rows[row + u(_SIZE)])
        if size <= _WEIGHT:
            copy_row(spelt, at, rows, row)
            lengths[index] = rows[row + u(_WEIGHT)]
        else:
            size = u(offsets[token + u(1)] - offsets[token])
            for byte in range(min(size, u(stop) - at)):
                spelt[at + u(byte)] = data[u(offsets[token]) + u(byte)]
            lengths[index] = weights[token]
        at += size
        if at > u(stop):
            return False
    return bool(at == u(stop))


@kernel
def _spell_each(
    ids: Array, starts: Array, stops: Array, ends: Array, tables: Tables, spelt: Array, lengths: Array
) -> Array:
    fits = np.empty(len(starts), np.bool_)
    for row in range(len(starts)):
        span = slice(starts[row], stops[row])
        fits[row] = _spell_into(ids[span], tables, spelt, ends[row], ends[row + 1], lengths[span])
    return fits


@kernel
def spell(ids: Array, tables: Tables) -> Array:
    offsets, size = tables[2], 0
    for token in ids:
        size += offsets[token + 1] - offsets[token]
    spelt = np.empty(size + ROW_BYTES, np.uint8)
    _spell_into(ids, tables, spelt, 0, size, np.empty(len(ids), np.uint8))
    return spelt[:size]
