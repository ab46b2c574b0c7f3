"""Builds batches of tokens from their plans. Each array is one join of slices of the shards."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenmill.reader.batch_plans import BatchPlan
from tokenmill.reader.dataset import Dataset
from tokenmill.reader.shard_arrays import PADDING, ShardArrays, Spans
from tokenmill.schemas.keys import Array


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
    """False on padding and in unscored spans. Unlike `text_mask`, this is true for a BOS or EOS label, unless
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
# This stands in for an array that no field needs.
_NOT_READ: Array = np.empty(0, np.uint8)


class BatchFormat(NamedTuple):
    """What the batches of all of a loader's datasets have in common."""

    length: int
    fields: Collection[str]
    """The fields to fill."""
    has_wide_lengths: bool
    """Whether any token stands for more than 255 bytes."""


class Assembler:
    """Reads rows from a split, and makes a Batch of them.

    Args:
        dataset: The dataset to read.
        split: The split's name.
        form: The batch's length and fields.
        source_ids: The id of each of the split's sources.
        packed: Whether each stretch is one document.
    """

    def __init__(
        self, dataset: Dataset, split: str, form: BatchFormat, source_ids: Mapping[str, int], *, packed: bool
    ) -> None:
        tokenizer = dataset.manifest.tokenizer
        self._split = dataset[split]
        self._length = form.length
        self._fields = frozenset(form.fields)
        self._source_ids = source_ids
        self._packed = packed
        self._bos = tokenizer.bos_id
        self._eos = tokenizer.eos_id if dataset.manifest.has_eos else None
        self._boundaries = [self._bos] if self._eos in (None, self._bos) else [self._bos, self._eos]
        self._has_unscored_text = dataset.manifest.has_mask
        self._has_conversations = bool(dataset.conversation_sources(split))
        self._is_numbered = bool(self._fields & {"position_ids", "segment_ids"})
        self._masks_loss = self._has_unscored_text and "loss_mask" in self._fields
        # In windows, the documents' starts are found from the mask, unless conversations make the tables necessary.
        self._searches_starts = self._is_numbered and not packed and not self._has_conversations
        self._needs_mask = "text_mask" in self._fields or self._masks_loss or self._searches_starts
        self.arrays = self._needed_arrays(dataset)
        """The names of the shards' arrays that are read."""
        # Writing a batch to memory is most of its cost, so each array is as narrow as PyTorch can use.
        self._padding: dict[str, Array] = {
            "tokens": np.full(form.length + 1, self._bos, tokenizer.dtype),
            "byte_lengths": np.zeros(form.length + 1, np.int32 if form.has_wide_lengths else np.uint8),
            "text_mask": np.zeros(form.length + 1, bool),
        }
        self._flat_indices = np.empty(0, np.min_scalar_type(form.length))
        # After freeing a block this large, glibc keeps the pages of freed batches instead of faulting in new ones.
        np.empty(1 << 24, np.uint8)

    def _needed_arrays(self, dataset: Dataset) -> list[str]:
        names = ["tokens"]
        mask_shows_starts = not self._has_unscored_text and self._eos is None
        if "label_bytes" in self._fields or self._masks_loss or (self._searches_starts and not mask_shows_starts):
            names.append("byte_lengths")
        # If no text can contain a boundary's id, the mask follows from the ids. Computing it is faster than reading its
        # file.
        is_boundary_unknown = any(dataset.vocabulary["unknown"][each].as_py() for each in self._boundaries)
        text_may_hold_boundary = bool(dataset.manifest.settings.allow_special) or is_boundary_unknown
        if self._needs_mask and (self._has_unscored_text or text_may_hold_boundary):
            names.append("text_mask")
        return names

    def assemble(self, plan: BatchPlan, arrays: ShardArrays) -> Batch:
        tokens, label_bytes, text_mask = self._read_rows(plan, arrays)
        wanted = self._fields
        made: dict[str, Any] = {"label_bytes": label_bytes, "text_mask": text_mask}
        if "source_ids" in wanted:
            made["source_ids"] = self._sources(plan)
        if "loss_mask" in wanted:
            made["loss_mask"] = self._loss_mask(plan, tokens, label_bytes, text_mask)
        if self._is_numbered:
            edges = plan.edges if self._packed else self._edges(plan, tokens, label_bytes, text_mask)
            made["position_ids"], made["segment_ids"] = self._number(plan, edges)
        # The wide arrays come last, since writing them pushes all else out of the CPU's cache.
        if "inputs" in wanted:
            made["inputs"] = tokens[:, :-1].astype(np.int32)
        if "labels" in wanted:
            made["labels"] = tokens[:, 1:].astype(np.int64)
        shape = (len(plan.places), self._length)
        fields = [made[name].reshape(shape) if name in wanted else None for name in _ARRAY_FIELDS]
        return Batch._make([*fields, plan.places.copy()])

    def _read_rows(self, plan: BatchPlan, arrays: ShardArrays) -> tuple[Array, Array, Array]:
        """Return rows of `length` + 1 tokens, and their labels' flat byte lengths and mask, if those are needed."""
        length = self._length
        tokens = self._read(arrays, "tokens", plan.spans)
        arrays.check_ids(tokens, plan.spans)
        label_bytes = text_mask = _NOT_READ
        if len(self.arrays) > 1:
            label_spans = Spans(plan.spans.shards, plan.label_starts, plan.spans.stops)
            if "byte_lengths" in self.arrays:
                label_bytes = self._read(arrays, "byte_lengths", label_spans)
            if "text_mask" in self.arrays:
                text_mask = self._read(arrays, "text_mask", label_spans)
        if len(plan.packed):
            # The rest of a long document starts with a BOS too. Its first token was a label of the row before.
            tokens[plan.packed + plan.packed // length] = self._bos
            labels = plan.packed[plan.packed % length > 0] - 1
            for values in (label_bytes, text_mask):
                if len(values):
                    values[labels] = 0
        tokens = tokens.reshape(-1, length + 1)
        if self._needs_mask and not len(text_mask):
            # Comparing whole rows and then copying is faster than comparing rows that are not contiguous.
            is_text = tokens != self._bos
            if self._eos is not None:
                is_text &= tokens != self._eos
            text_mask = is_text[:, 1:].ravel()
        return tokens, label_bytes, text_mask

    def _read(self, arrays: ShardArrays, name: str, spans: Spans) -> Array:
        """Join the spans of one array."""
        padding = self._padding[name]
        slices = arrays.slices(name, spans, padding.data)
        if padding.dtype == np.int32:  # Shards differ in the type of their byte lengths.
            return np.concatenate(slices, dtype=np.int32, casting="unsafe")
        return np.frombuffer(bytearray().join(slices), padding.dtype)

    def _loss_mask(self, plan: BatchPlan, tokens: Array, label_bytes: Array, text_mask: Array) -> Array:
        shape = (len(tokens), self._length)
        if self._has_unscored_text:
            mask = text_mask.reshape(shape).copy()
            # A boundary is trained on. The same id within a text has bytes.
            is_trained = label_bytes.reshape(shape) == 0
            if self._has_conversations:
                # A conversation has ended with its last turn, and what comes after is not the model's to predict.
                is_trained &= ~self._in_conversations(plan)
            for boundary in self._boundaries:
                mask |= (tokens[:, 1:] == boundary) & is_trained
        else:
            mask = np.empty(shape, bool)
            mask.fill(True)
        for row, count in plan.short:
            mask[row, count:] = False
        if plan.untrained:
            mask.ravel()[plan.untrained] = False
        return mask

    def _in_conversations(self, plan: BatchPlan) -> Array:
        """Tell which inputs belong to a conversation."""
        found = np.zeros(len(plan.places) * (self._length + 1), bool)
        position = 0
        for shard, start, stop in zip(*plan.spans, strict=True):
            if shard != PADDING:
                outline = self._split.shard(shard).outline
                span = slice(position, position + stop - start)
                if outline.conversation_count == len(outline.conversations):
                    found[span] = True
                elif outline.conversation_count:
                    found[span] = _for_each_token(outline.conversations, outline.offsets, start, stop)
            position += stop - start
        return found.reshape(-1, self._length + 1)[:, :-1]

    def _edges(self, plan: BatchPlan, tokens: Array, label_bytes: Array, text_mask: Array) -> Array:
        """Return `plan.edges`, with the flat indices of all other inputs that start a document."""
        is_edge = np.zeros(len(tokens) * self._length + 1, bool)
        if self._has_conversations:  # A template may write the BOS's id at every turn, so the tables have to tell.
            for shard, start, stop, first in zip(*plan.spans, plan.firsts.tolist(), strict=True):
                if shard != PADDING:
                    offsets = self._split.shard(shard).outline.offsets
                    first_document, stop_document = offsets.searchsorted([start, stop])
                    is_edge[offsets[first_document:stop_document] - start + first] = True
        elif self._has_unscored_text or self._eos is not None:
            is_edge[self._find_documents(tokens, label_bytes, text_mask)] = True
        else:
            np.logical_not(text_mask, out=is_edge[1:])
        is_edge[plan.edges] = True
        return is_edge.nonzero()[0]

    def _find_documents(self, tokens: Array, label_bytes: Array, text_mask: Array) -> Array:
        """Return the flat indices of the inputs that are a BOS. They may include those in padding."""
        rows, columns = np.divmod(np.flatnonzero(tokens == self._bos), self._length + 1)
        places = rows * self._length + columns
        # With --allow-special a text may hold the BOS's id, but there it has bytes.
        bare = (columns > 0) & ~text_mask[places - 1] & (label_bytes[places - 1] == 0)
        if self._eos == self._bos:  # Of two such ids in a row, the first is the EOS.
            bare[:-1] &= ~(bare[1:] & (np.diff(places) == 1))
        found: Array = places[bare]
        return found

    def _sources(self, plan: BatchPlan) -> Array:
        if plan.sources is not None:
            found = plan.sources.astype(np.int32).repeat(self._length).reshape(-1, self._length)
        else:
            spans = np.concatenate([self._sources_in(*span) for span in zip(*plan.spans, strict=True)], dtype=np.int32)
            found = spans.reshape(-1, self._length + 1)[:, :-1].copy()
        for row, count in plan.short:
            found[row, count:] = -1
        return found

    def _sources_in(self, index: int, start: int, stop: int) -> Array:
        if index == PADDING:
            return np.full(stop - start, -1)
        shard = self._split.shard(index)
        ids = np.array([self._source_ids[name] for name in sorted(shard.entry.sources)])
        if len(ids) == 1:
            return ids.repeat(stop - start)
        return ids[_for_each_token(shard.outline.sources, shard.outline.offsets, start, stop)]

    def _number(self, plan: BatchPlan, edges: Array) -> tuple[Array, Array]:
        """Return the position ids and the segment ids. Padding gets the segment id 0."""
        length = self._length
        starts = edges[:-1]
        sizes = edges[1:] - starts
        first_in_row = starts.searchsorted(starts - starts % length)
        segments = (np.arange(1, len(edges)) - first_in_row).astype(np.int32).repeat(sizes)
        # A position is a flat index minus its document's start. Both may wrap around in a type that is narrow, and so
        # faster. Their difference is still right, since it is less than the row's length.
        indices = self._flat_indices
        if len(indices) < edges[-1]:
            indices = np.arange(edges[-1]).astype(indices.dtype)
            self._flat_indices = indices
        positions = starts.astype(indices.dtype).repeat(sizes)
        np.subtract(indices[: len(positions)], positions, out=positions)
        for row, count in plan.short:
            segments[row * length + count : (row + 1) * length] = 0
        return positions.astype(np.int32), segments


def _for_each_token(values: Array, offsets: Array, start: int, stop: int) -> Array:
    """Given a value for each of a shard's documents, return one for each of the tokens from `start` to `stop`."""
    first, last = offsets.searchsorted([start, stop - 1], "right") - 1
    if first == last:
        return values[first : first + 1].repeat(stop - start)
    return np.repeat(values[first : last + 1], np.diff(offsets[first : last + 2].clip(start, stop)))
