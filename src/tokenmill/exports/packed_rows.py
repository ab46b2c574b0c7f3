"""Rows that hold several whole conversations, in the columns that TRL gives its own packed datasets."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from tokenmill.reader.rows import pack
from tokenmill.schemas.keys import Array
from tokenmill.schemas.ragged import offsets_of

IGNORED_LABEL = -100
"""The label that PyTorch's cross-entropy skips."""
# Documents are packed together until they have this many tokens. That bounds the memory, and wastes little room.
_TOKENS_AT_ONCE = 1 << 22


def lists_of(values: Array, offsets: Array) -> pa.Array:
    """Return a column whose rows are the stretches of `values` between the offsets."""
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), pa.array(values))


def model_inputs(ids: Array, scored: Array, offsets: Array, attended: Array | None = None) -> dict[str, pa.Array]:
    """Return the columns by which transformers, TRL and Axolotl recognise tokenized data. Labels are not shifted."""
    attention = np.ones(len(ids), np.int8) if attended is None else attended.astype(np.int8)
    return {
        "input_ids": lists_of(ids, offsets),
        "labels": lists_of(np.where(scored, ids, IGNORED_LABEL), offsets),
        "attention_mask": lists_of(attention, offsets),
    }


class Packer:
    """Packs documents into rows of at most `length` tokens, and passes the rows to `write`. Call `flush` at the end."""

    def __init__(self, length: int, bos: int, write: Callable[[pa.Table], object]) -> None:
        self._length = length
        self._bos = bos
        self._write = write
        self._ids: list[Array] = []
        self._scored: list[Array] = []
        self._waiting_tokens = 0

    def add(self, ids: Array, scored: Array) -> None:
        """Add a document. Only a plain text may be longer than a row. It is cut, and each piece starts with a BOS."""
        self._add_sequence(ids[: self._length], scored[: self._length])
        for start in range(self._length, len(ids), self._length - 1):
            piece = slice(start, start + self._length - 1)
            self._add_sequence(np.insert(ids[piece], 0, self._bos), np.insert(scored[piece], 0, False))

    def _add_sequence(self, ids: Array, scored: Array) -> None:
        self._ids.append(ids)
        self._scored.append(scored)
        self._waiting_tokens += len(ids)
        if self._waiting_tokens >= _TOKENS_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        """Pack and write the documents that are waiting."""
        if not self._ids:
            return
        sizes = np.array([len(ids) for ids in self._ids])
        rows = pack(sizes, self._length)
        order = np.argsort(rows, kind="stable")
        ids = np.concatenate([self._ids[index] for index in order])
        scored = np.concatenate([self._scored[index] for index in order])
        sequence_offsets = offsets_of(sizes[order])
        # A sequence's first token must not be predicted from the sequence before it.
        scored[sequence_offsets[:-1]] = False
        first_sequences = offsets_of(np.bincount(rows))
        columns = model_inputs(ids, scored, sequence_offsets[first_sequences])
        columns["seq_lengths"] = lists_of(sizes[order].astype(np.int32), first_sequences)
        self._write(pa.table(columns))
        self._ids = []
        self._scored = []
        self._waiting_tokens = 0
