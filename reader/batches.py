"""Builds batches. A Python loop copies each row's tokens, and NumPy computes the rest for the whole batch at once."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from tokenmill.reader.arrays import RemoteArray
from tokenmill.reader.dataset import Dataset
from tokenmill.reader.rows import Stretch
from tokenmill.schemas.keys import Array
from tokenmill.storage import files
from tokenmill.storage.dataset.shard_reader import NPY_HEADER_BYTES

_Placed = tuple[int, int, int, int, int]
"""A Stretch, with its row and its first column."""


class Batch(NamedTuple):
    """Contiguous arrays of shape (batch_size, sequence_length), but for `rows`. Labels are already shifted.

    In a batch of words, the first five have a further axis, for each word's bytes.
    """

    inputs: Array
    """Token ids, as int32."""
    labels: Array
    """The token that follows each input, as int64."""
    label_bytes: Array
    """The source bytes of each label: 0 for BOS, EOS and padding."""
    text_mask: Array
    """Whether the label is text that is scored."""
    loss_mask: Array
    """False on padding and in unscored spans. Unlike `text_mask`, it is true for a BOS or EOS label, unless
    that follows a conversation."""
    position_ids: Array
    """From 0 at each BOS, and at the start of each row."""
    segment_ids: Array
    """The input's document within its row, from 1. Padding is 0."""
    source_ids: Array | None
    """The input's source, as an index into the loader's `sources`; -1 on padding. Evaluation and weights fill it."""
    rows: Array
    """Each row's place in the order that all ranks share, or -1 for a filler row."""


class Assembler:
    """Reads rows of `length` labels from a split, and makes a Batch of them."""

    def __init__(self, dataset: Dataset, split: str, length: int, *, packed: bool, find_sources: bool) -> None:
        self._split, self._length, self._packed, self._find_sources = dataset[split], length, packed, find_sources
        self._root = dataset.root
        self._source_ids = {name: index for index, name in enumerate(sorted(self._split.entry.sources))}
        tokenizer = dataset.manifest.tokenizer
        self._bos, self._dtype = tokenizer.bos_id, np.dtype(tokenizer.dtype)
        self._eos = tokenizer.eos_id if dataset.manifest.has_eos else None
        self._masked = dataset.manifest.has_mask
        conversations = dataset.manifest.conversation_sources
        self._conversation_ids = [index for name, index in self._source_ids.items() if name in conversations]
        # Writing a batch to memory is most of its cost, so each array is as narrow as PyTorch can use.
        narrow = all(each.files.byte_lengths.bytes == NPY_HEADER_BYTES + each.tokens for each in self._split.entries())
        self._bytes_type = np.uint8 if narrow else np.int32
        self._columns = np.arange(length, dtype=np.int32)
        # After freeing a block this large, glibc keeps the pages of freed batches instead of faulting in new ones.
        np.empty(1 << 24, np.uint8)

    def assemble(self, rows: Sequence[tuple[list[Stretch], int]], places: Array, sources: Array | None) -> Batch:
        length, shape = self._length, (len(rows), self._length)
        placed = []
        for row, (stretches, _) in enumerate(rows):
            column = 0
            for shard, start, size in stretches:
                placed.append((shard, start, size, row, column))
                column += size
        labelled = np.array([count for _, count in rows])
        label_bytes, text_mask = np.zeros(shape, self._bytes_type), np.zeros(shape, bool)
        tokens = np.full((len(rows), length + 1), self._bos, self._dtype)
        self._read(placed, tokens.ravel(), label_bytes.ravel(), text_mask.ravel())
        if self._packed:
            opens = np.array([row * length + column for _, _, _, row, column in placed], np.int64)
        elif self._conversation_ids:  # A template may write the BOS's id at every turn.
            opens = self._look_up_documents(placed)
        else:
            opens = self._find_documents(tokens, label_bytes.ravel(), text_mask.ravel())

        loss_mask = text_mask.copy() if self._masked else np.ones(shape, bool)
        source_ids = self._sources(placed, tokens.shape) if self._find_sources or self._conversation_ids else None
        if self._masked:
            # A conversation has ended with its last turn, and what comes after is not the model's to predict.
            trained = (label_bytes == 0) & ~np.isin(-1 if source_ids is None else source_ids, self._conversation_ids)
            for boundary in {self._bos, self._eos} - {None}:
                loss_mask |= (tokens[:, 1:] == boundary) & trained
        if sources is not None:
            source_ids = sources.astype(np.int32).repeat(length).reshape(shape)
        for row, (_, count) in enumerate(rows):
            if count < length:
                loss_mask[row, count:] = False
                if source_ids is not None:
                    source_ids[row, count:] = -1

        # The wide arrays come last, since writing them pushes all else out of the CPU's cache.
        position_ids, segment_ids = _number(opens, labelled, self._columns)
        inputs, labels = tokens[:, :-1].astype(np.int32), tokens[:, 1:].astype(np.int64)
        return Batch(inputs, labels, label_bytes, text_mask, loss_mask, position_ids, segment_ids, source_ids, places)

    def _read(self, placed: list[_Placed], tokens: Array, label_bytes: Array, text_mask: Array) -> None:
        """Copy the stretches into the flat arrays. A row's first token is no label, so it gets no length or mask.

        With packing, a stretch's first token is skipped, which leaves the BOS that `tokens` was filled with. So the
        rest of a long document starts with a BOS too. The skipped token was the last label of the row before.
        """
        spans: dict[int, list[tuple[int, int, int, int, int]]] = {}
        for index, start, size, row, column in placed:
            if self._packed:
                start, size, column = start + 1, size - 1, column + 1
            label = row * self._length + column - 1
            spans.setdefault(index, []).append((start, size, label + row + 1, label, column == 0))
        if not files.backend(self._root).is_disk:
            self._fetch(spans, {"tokens": tokens, "byte_lengths": label_bytes, "text_mask": text_mask})
            return
        for index, listed in spans.items():
            shard = self._split.shard(index)
            ids, lengths, mask = shard.tokens, shard.byte_lengths, shard.text_mask
            for start, size, place, label, first in listed:
                tokens[place : place + size] = ids[start : start + size]
                source, target = slice(start + first, start + size), slice(label + first, label + size)
                label_bytes[target], text_mask[target] = lengths[source], mask[source]

    def _fetch(self, spans: dict[int, list[tuple[int, int, int, int, int]]], targets: dict[str, Array]) -> None:
        def fetch(shard: int, name: str) -> None:
            wanted = [
                (start, size, place) if name == "tokens" else (start + first, size - first, label + first)
                for start, size, place, label, first in spans[shard]
            ]
            array: RemoteArray = getattr(self._split.shard(shard), name)
            array.scatter(targets[name], [span for span in wanted if span[1]])

        files.map_requests(self._root, lambda pair: fetch(*pair), product(spans, targets))

    def _look_up_documents(self, placed: list[_Placed]) -> Array:
        """Return the flat indices of the inputs at which the shards' tables start a document."""
        found = [np.empty(0, np.int64)]
        for index, start, size, row, column in placed:
            offsets = self._split.shard(index).outline[0]
            first, last = offsets.searchsorted([start, start + size])
            found.append(offsets[first:last] - start + row * self._length + column)
        return np.concatenate(found)

    def _find_documents(self, tokens: Array, label_bytes: Array, text_mask: Array) -> Array:
        """Return the flat indices of the inputs that are a BOS. It may include those in column 0 or in padding."""
        if not self._masked and self._eos is None:
            return (~text_mask).nonzero()[0] + 1
        rows, columns = np.divmod(np.flatnonzero(tokens == self._bos), self._length + 1)
        places = rows * self._length + columns
        # With --allow-special a text may hold the BOS's id, but there it has bytes.
        bare = (columns > 0) & ~text_mask[places - 1] & (label_bytes[places - 1] == 0)
        if self._eos == self._bos:
            bare[:-1] &= ~(bare[1:] & (np.diff(places) == 1))
        found: Array = places[bare]
        return found

    def _sources(self, placed: list[_Placed], shape: tuple[int, ...]) -> Array:
        found = np.full(shape, -1, np.int32)
        for index, start, size, row, column in placed:
            shard = self._split.shard(index)
            ids = np.array([self._source_ids[name] for name in sorted(shard.entry.sources)])
            if len(ids) > 1:
                offsets, sources = shard.outline
                first, last = offsets.searchsorted([start, start + size - 1], "right")
                sizes = np.diff(offsets[first - 1 : last + 1].clip(start, start + size))
                ids = np.repeat(ids[sources[first - 1 : last]], sizes)
            found[row, column : column + size] = ids
        return found[:, :-1].copy()


def _number(opens: Array, labelled: Array, columns: Array) -> tuple[Array, Array]:
    """Position and segment ids, from the flat places where documents open. Padding gets the segment id 0."""
    length, shape = len(columns), (len(labelled), len(columns))
    firsts = np.arange(0, (len(labelled) + 1) * length, length)
    edges = np.concatenate([firsts, opens, firsts[:-1] + labelled])
    edges.sort()
    starts, sizes = edges[:-1], edges[1:] - edges[:-1]
    starts, sizes = starts[sizes > 0], sizes[sizes > 0]
    rows, offsets = np.divmod(starts, length)
    numbers = (np.arange(1, len(starts) + 1) - starts.searchsorted(firsts)[rows]) * (offsets < labelled[rows])
    positions = offsets.astype(np.int32).repeat(sizes).reshape(shape)
    np.subtract(columns, positions, out=positions)
    return positions, numbers.astype(np.int32).repeat(sizes).reshape(shape)
