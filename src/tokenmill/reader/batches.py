"""Builds batches. Where each stretch goes is worked out for many batches at once, and each array is then one join."""

import operator
from collections.abc import Collection
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tokenmill.reader.dataset import Dataset
from tokenmill.reader.rows import by_row, stretch_table
from tokenmill.reader.shard_arrays import PADDING, ShardArrays, Spans
from tokenmill.schemas.keys import Array
from tokenmill.schemas.ragged import offsets_of


class Batch(NamedTuple):
    """Contiguous arrays of shape (batch_size, sequence_length), but for `rows`. Labels are already shifted.

    In a batch of words, the first five have a further axis, for each word's bytes. A field that the loader's `fields`
    leave out is None.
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


_ARRAY_FIELDS = Batch._fields[:-1]


class Step(NamedTuple):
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


def steps_of(stretches: Array, places: Array, sources: Array | None, length: int) -> list[Step]:
    """Divide rows into batches. `places` and `sources` have a line for each batch, and filler rows no stretch."""
    batch_size, count = places.shape[1], places.size
    filled = np.bincount(stretches["row"], stretches["size"], count).astype(np.int64)
    padded = np.flatnonzero(filled <= length)
    table = by_row([stretches, stretch_table(padded, shard=PADDING, size=length + 1 - filled[padded])])
    rows, shards, starts, sizes = (np.ascontiguousarray(table[name]) for name in ("row", "shard", "start", "size"))
    columns = offsets_of(sizes)[:-1] - rows * (length + 1)
    firsts = rows % batch_size * length + columns

    def by_step(values: Any, rows: Array) -> list[Any]:
        edges = rows.searchsorted(np.arange(0, count + 1, batch_size)).tolist()
        return [values[start:stop] for start, stop in pairwise(edges)]

    packed, cut, short = table["packed"], table["cut"], np.flatnonzero(filled < length)
    is_edge = (columns == 0) | packed | ((shards == PADDING) & (columns < length))
    ends = np.arange(batch_size, count + 1, batch_size) - 1
    edge_rows = np.insert(rows[is_edge], at := rows[is_edge].searchsorted(ends, "right"), ends)
    return list(
        map(
            Step,
            places,
            [None] * len(places) if sources is None else sources,
            map(Spans, *(by_step(values.tolist(), rows) for values in (shards, starts, starts + sizes))),
            by_step((starts + (columns == 0)).tolist(), rows),
            by_step(firsts, rows),
            by_step(firsts[packed], rows[packed]),
            by_step((firsts + sizes - 1)[cut].tolist(), rows[cut]),
            by_step(list(zip((short % batch_size).tolist(), filled[short].tolist(), strict=True)), short),
            by_step(np.insert(firsts[is_edge], at, batch_size * length), edge_rows),
        )
    )


class Assembler:
    """Reads rows of `length` labels from a split, and makes a Batch with these `fields` of them."""

    def __init__(self, dataset: Dataset, split: str, length: int, fields: Collection[str], *, packed: bool) -> None:
        self._split, self._length, self._packed, self._fields = dataset[split], length, packed, frozenset(fields)
        self._source_ids = {name: index for index, name in enumerate(sorted(self._split.entry.sources))}
        tokenizer = dataset.manifest.tokenizer
        self._bos, self._eos = tokenizer.bos_id, tokenizer.eos_id if dataset.manifest.has_eos else None
        self._masked = dataset.manifest.has_mask
        conversations = dataset.manifest.conversation_sources
        self._conversation_ids = [index for name, index in self._source_ids.items() if name in conversations]
        self._numbered = bool(self._fields & {"position_ids", "segment_ids"})
        self._masks_loss = self._masked and "loss_mask" in fields
        searches = self._numbered and not packed and not self._conversation_ids
        self._needs_mask = "text_mask" in fields or self._masks_loss or searches
        # Where no text can hold a boundary's id, the ids tell the mask, and sooner than its file does.
        unknown = (dataset.vocabulary["unknown"][each].as_py() for each in (self._bos, self._eos) if each is not None)
        ids_tell_mask = not (self._masked or dataset.manifest.settings.allow_special or any(unknown))
        needed = {
            "tokens": True,
            "byte_lengths": "label_bytes" in fields
            or self._masks_loss
            or (searches and (self._masked or self._eos is not None)),
            "text_mask": self._needs_mask and not ids_tell_mask,
        }
        self.arrays = [name for name, is_needed in needed.items() if is_needed]
        """The shards' arrays that it reads."""
        # Writing a batch to memory is most of its cost, so each array is as narrow as PyTorch can use.
        lengths = np.int32 if self._split.sizes.has_wide_lengths else np.uint8
        self._padding: dict[str, Array] = {
            "tokens": np.full(length + 1, self._bos, tokenizer.dtype),
            "byte_lengths": np.zeros(length + 1, lengths),
            "text_mask": np.zeros(length + 1, bool),
        }
        self._indices = np.empty(0, np.int32)
        # After freeing a block this large, glibc keeps the pages of freed batches instead of faulting in new ones.
        np.empty(1 << 24, np.uint8)

    def assemble(self, step: Step, arrays: ShardArrays) -> Batch:
        length, shape, wanted = self._length, (len(step.places), self._length), self._fields
        tokens = self._read(arrays, "tokens", step.spans)
        arrays.check_ids(tokens, step.spans.shards, map(operator.sub, step.spans.stops, step.spans.starts))
        label_spans = Spans(step.spans.shards, step.label_starts, step.spans.stops)
        label_bytes = self._read(arrays, "byte_lengths", label_spans)
        text_mask = self._read(arrays, "text_mask", label_spans)
        if len(step.packed):
            # So the rest of a long document starts with a BOS too. Its first token was a label of the row before.
            tokens[step.packed + step.packed // length] = self._bos
            labels = step.packed[step.packed % length > 0] - 1
            for values in (label_bytes, text_mask):
                if len(values):
                    values[labels] = 0
        tokens = tokens.reshape(-1, length + 1)
        if self._needs_mask and not len(text_mask):
            text_mask = (tokens[:, 1:] != self._bos).ravel()
            if self._eos is not None:
                text_mask &= (tokens[:, 1:] != self._eos).ravel()

        made: dict[str, Any] = {}
        if "source_ids" in wanted or (self._masks_loss and self._conversation_ids):
            made["source_ids"] = self._sources(step)
        if "loss_mask" in wanted:
            made["loss_mask"] = self._loss_mask(step, tokens, label_bytes, text_mask, made.get("source_ids"))
        if self._numbered:
            edges = step.edges if self._packed else self._edges(step, tokens, label_bytes, text_mask)
            made["position_ids"], made["segment_ids"] = self._number(step, edges)
        # The wide arrays come last, since writing them pushes all else out of the CPU's cache.
        if "inputs" in wanted:
            made["inputs"] = tokens[:, :-1].astype(np.int32)
        if "labels" in wanted:
            made["labels"] = tokens[:, 1:].astype(np.int64)
        made["label_bytes"], made["text_mask"] = label_bytes, text_mask
        fields = [made[name].reshape(shape) if name in wanted else None for name in _ARRAY_FIELDS]
        return Batch._make([*fields, step.places.copy()])

    def _read(self, arrays: ShardArrays, name: str, spans: Spans) -> Array:
        """Join the spans of one array. The result is empty if no field needs it."""
        padding = self._padding[name]
        if name not in self.arrays:
            return padding[:0]
        slices = arrays.slices(name, spans, padding.data)
        if padding.dtype == np.int32:  # Shards differ in the type of their byte lengths.
            return np.concatenate(slices, dtype=np.int32, casting="unsafe")
        return np.frombuffer(bytearray().join(slices), padding.dtype)

    def _loss_mask(
        self, step: Step, tokens: Array, label_bytes: Array, text_mask: Array, source_ids: Array | None
    ) -> Array:
        shape = (len(tokens), self._length)
        mask = text_mask.reshape(shape).copy() if self._masked else np.ones(shape, bool)
        if self._masked:
            # A conversation has ended with its last turn, and what comes after is not the model's to predict.
            after_conversation = np.isin(-1 if source_ids is None else source_ids, self._conversation_ids)
            trained = (label_bytes.reshape(shape) == 0) & ~after_conversation
            for boundary in {self._bos, self._eos} - {None}:
                mask |= (tokens[:, 1:] == boundary) & trained
        for row, count in step.short:
            mask[row, count:] = False
        if step.untrained:
            mask.ravel()[step.untrained] = False
        return mask

    def _edges(self, step: Step, tokens: Array, label_bytes: Array, text_mask: Array) -> Array:
        """Return `step.edges`, with the flat indices of all other inputs that start a document."""
        is_edge = np.zeros(len(tokens) * self._length + 1, bool)
        if self._conversation_ids:  # A template may write the BOS's id at every turn, so the tables have to tell.
            for shard, start, stop, first in zip(*step.spans, step.firsts.tolist(), strict=True):
                if shard != PADDING:
                    offsets = self._split.shard(shard).outline.offsets
                    is_edge[offsets[slice(*offsets.searchsorted([start, stop]))] - start + first] = True
        elif self._masked or self._eos is not None:
            is_edge[self._find_documents(tokens, label_bytes, text_mask)] = True
        else:
            np.logical_not(text_mask, out=is_edge[1:])
        is_edge[step.edges] = True
        return is_edge.nonzero()[0]

    def _find_documents(self, tokens: Array, label_bytes: Array, text_mask: Array) -> Array:
        """Return the flat indices of the inputs that are a BOS. It may include those in padding."""
        rows, columns = np.divmod(np.flatnonzero(tokens == self._bos), self._length + 1)
        places = rows * self._length + columns
        # With --allow-special a text may hold the BOS's id, but there it has bytes.
        bare = (columns > 0) & ~text_mask[places - 1] & (label_bytes[places - 1] == 0)
        if self._eos == self._bos:
            bare[:-1] &= ~(bare[1:] & (np.diff(places) == 1))
        found: Array = places[bare]
        return found

    def _sources(self, step: Step) -> Array:
        if step.sources is not None:
            found = step.sources.astype(np.int32).repeat(self._length).reshape(-1, self._length)
        else:
            spans = np.concatenate([self._sources_in(*span) for span in zip(*step.spans, strict=True)], dtype=np.int32)
            found = spans.reshape(-1, self._length + 1)[:, :-1].copy()
        for row, count in step.short:
            found[row, count:] = -1
        return found

    def _sources_in(self, index: int, start: int, stop: int) -> Array:
        if index == PADDING:
            return np.full(stop - start, -1)
        shard = self._split.shard(index)
        ids = np.array([self._source_ids[name] for name in sorted(shard.entry.sources)])
        if len(ids) == 1:
            return ids.repeat(stop - start)
        offsets, sources, _ = shard.outline
        first, last = offsets.searchsorted([start, stop - 1], "right")
        return np.repeat(ids[sources[first - 1 : last]], np.diff(offsets[first - 1 : last + 1].clip(start, stop)))

    def _number(self, step: Step, edges: Array) -> tuple[Array, Array]:
        """Flat position and segment ids. Padding gets the segment id 0."""
        length, starts, sizes = self._length, edges[:-1], edges[1:] - edges[:-1]
        if len(indices := self._indices) < edges[-1]:
            indices = self._indices = np.arange(edges[-1], dtype=np.int32)
        numbers = np.arange(1, len(edges)) - starts.searchsorted(starts // length * length)
        positions = starts.astype(np.int32).repeat(sizes)
        np.subtract(indices[: len(positions)], positions, out=positions)
        segments = numbers.astype(np.int32).repeat(sizes)
        for row, count in step.short:
            segments[row * length + count : (row + 1) * length] = 0
        return positions, segments
