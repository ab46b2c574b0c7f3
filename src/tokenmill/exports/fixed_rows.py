"""Rows of one length that each start with a BOS, for the formats that take `sequence_length`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from tokenmill.schemas.keys import Array


@contextmanager
def fixed_rows(length: int, bos: int, write: Callable[[Array, Array], object]) -> Iterator[Callable[[Array], None]]:
    """Give a function that takes documents' tokens, end to end, and cuts them into rows.

    A row that starts within a document gets a BOS, and BOS ids pad the last. `write` is called with some rows at a
    time, as int32, and with the number of each one's tokens before its padding.
    """
    rest: Array = np.empty(0, np.int32)

    def without_bos(tokens: Array) -> Array:
        """Remove a document's BOS from the start of a row, since `write_rows` puts one there."""
        return tokens[1:] if tokens[0] == bos else tokens

    def write_rows(rows: list[Array]) -> None:
        tokens = np.full((len(rows), length), bos, np.int32)
        for target, row in zip(tokens, rows, strict=True):
            target[1 : 1 + len(row)] = row
        write(tokens, np.array([1 + len(row) for row in rows], np.int32))

    def add(tokens: Array) -> None:
        nonlocal rest
        rest = np.concatenate([rest, tokens])
        rows = []
        while len(rest) >= length:
            rest = without_bos(rest)
            rows.append(rest[: length - 1])
            rest = rest[length - 1 :]
        if rows:
            write_rows(rows)

    yield add
    if len(rest):
        write_rows([without_bos(rest)])
