"""TokenMonster's capcode, in which markers say "capitalize what follows" or "delete the next character".

A marker at the end of one token can delete the space that starts the next token, so each id has two spellings. The
markers for capitals move no character, so they are left out, and the aligner sees the text as lower-cased.
"""

from collections.abc import Sequence

import numpy as np

from tokenmill.schemas.keys import Array

_KEEPS_STATE = -1


class Capcode:
    def __init__(self, pieces: Sequence[bytes | None], level: int) -> None:
        self._delete, self._capitals = (ord("D"), b"CW") if level == 2 else (0x7F, b"")
        plain, after_marker = ([self._spell(piece or b"", deleting) for piece in pieces] for deleting in (False, True))
        self.pieces = [spelt for spelt, _ in plain + after_marker]
        """Each id's spelling, and then each id's spelling after a marker that deletes."""
        # For each id, `_leaves` says whether the next token's first byte is deleted. It is _KEEPS_STATE if the id
        # only passes on the state that it found.
        states = zip(plain, after_marker, strict=True)
        self._leaves = np.array([one if one == other else _KEEPS_STATE for (_, one), (_, other) in states], np.int8)

    def _spell(self, piece: bytes, deleting: bool) -> tuple[bytes, bool]:
        spelt = bytearray()
        for byte in piece.translate(None, self._capitals):
            if byte != self._delete and not deleting:
                spelt.append(byte)
            deleting = byte == self._delete
        return bytes(spelt), deleting

    def in_context(self, ids: Array, offsets: Array) -> Array:
        """For each token, the index of its spelling in `pieces`."""
        starts = offsets[:-1][np.diff(offsets) > 0]
        deleting = np.roll(self._leaves[ids], 1)
        deleting[starts] = 0
        while len(undecided := np.flatnonzero(deleting == _KEEPS_STATE)):  # Runs of such tokens are one or two long.
            deleting[undecided] = deleting[undecided - 1]
        return ids.astype(np.uint32) + deleting.astype(np.uint32) * np.uint32(len(self._leaves))
