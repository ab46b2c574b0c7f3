"""Builds batches of words for hierarchical byte models, laid out as WeLT's are."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenmill.reader.arrays import TokenArray
from tokenmill.reader.batch_plans import BatchPlan
from tokenmill.reader.batches import Batch, BatchFormat
from tokenmill.reader.dataset import OPEN_SHARDS, Dataset
from tokenmill.reader.shard_arrays import PADDING, ShardArrays, Spans
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.keys import Array
from tokenmill.schemas.ragged import offsets_of

START, END = 2, 3
"""The bytes around each word. The first is also a document's first word."""
# The position of every such word is kept, and the others' are summed from there.
_INDEXED_WORDS = 1024


class _Piece(NamedTuple):
    """Consecutive words of one document, and where they go in a batch."""

    shard: int
    start: int
    stop: int
    row: int
    column: int
    segment: int


class WordAssembler:
    """Reads rows of words from a split, and makes a Batch of them. The arguments are those of an Assembler."""

    arrays = ("tokens", "byte_lengths", "text_mask", "word_lengths")
    """The names of the shards' arrays that are read."""

    def __init__(self, dataset: Dataset, split: str, form: BatchFormat, source_ids: Mapping[str, int]) -> None:
        words = dataset.manifest.tokenizer.words
        if not words:
            raise UsageError(f"{dataset.root} stores no words. Build it with --tokenizer bytes --words N.")
        self._split = dataset[split]
        self._length = form.length
        self._width = words.max_bytes
        self._bos = dataset.manifest.tokenizer.bos_id
        self._source_ids = source_ids
        self._unwanted: dict[str, Any] = dict.fromkeys(set(Batch._fields) - {*form.fields, "rows"})
        self._indexes: dict[int, Array] = {}

    def assemble(self, plan: BatchPlan, arrays: ShardArrays) -> Batch:
        words = (len(plan.places), self._length)
        labels = (*words, self._width + 1)
        batch = Batch(
            inputs=np.zeros((*words, self._width + 2), np.int32),
            labels=np.zeros(labels, np.int64),
            label_bytes=np.zeros(labels, np.uint8),
            text_mask=np.zeros(labels, bool),
            loss_mask=np.zeros(labels, bool),
            position_ids=np.zeros(words, np.int32),
            segment_ids=np.zeros(words, np.int32),
            source_ids=np.full(words, -1, np.int32),
            rows=plan.places.copy(),
        )
        segment = 0
        for shard, start, stop, first in zip(*plan.spans, plan.firsts.tolist(), strict=True):
            if shard != PADDING:
                row, column = divmod(first, self._length)
                segment = segment + 1 if column else 1
                self._fill(batch, arrays, _Piece(shard, start, stop, row, column, segment))
        np.logical_or(batch.loss_mask, batch.text_mask, out=batch.loss_mask)
        return batch._replace(**self._unwanted)

    def _first_token(self, shard: int, word_lengths: TokenArray, word: int) -> int:
        """The position among a shard's tokens at which its word of this index starts."""
        index = self._indexes.get(shard)
        if index is None:
            blocks = word_lengths[: len(word_lengths) - len(word_lengths) % _INDEXED_WORDS].reshape(-1, _INDEXED_WORDS)
            index = offsets_of(blocks.sum(1))
            latest = list(self._indexes.items())[-OPEN_SHARDS:]
            self._indexes = dict(latest) | {shard: index}
        block, rest = divmod(word, _INDEXED_WORDS)
        return int(index[block]) + int(word_lengths[word - rest : word].sum())

    def _fill(self, batch: Batch, arrays: ShardArrays, piece: _Piece) -> None:
        """Write a piece. If its document goes on, the last word has no label here, and starts the next row."""
        index, start, stop, row, column, segment = piece
        shard = self._split.shard(index)
        size = stop - start
        word_lengths = arrays.array(index, "word_lengths")
        lengths = word_lengths[start:stop].astype(np.int64)
        first = self._first_token(index, word_lengths, start)
        offsets = offsets_of(lengths)
        tokens, counts, mask = (arrays.array(index, name)[first : first + int(offsets[-1])] for name in self.arrays[:3])
        arrays.check_ids(tokens, Spans([index], [first], [first + len(tokens)]))
        words = column + np.arange(size)
        # These give each token's word, and its index within that word.
        word = words.repeat(lengths)
        within = np.arange(len(tokens)) - offsets[:-1].repeat(lengths)
        batch.inputs[row, words, 0] = START
        batch.inputs[row, word, within + 1] = np.where(tokens == self._bos, START, tokens)
        batch.inputs[row, words, lengths + 1] = END

        labelled = slice(int(lengths[0]), None)
        for target, values in ((batch.labels, tokens), (batch.label_bytes, counts), (batch.text_mask, mask)):
            target[row, word[labelled] - 1, within[labelled]] = values[labelled]
        # Where a word ends is part of what the model has to predict about the text, so that label is scored with it.
        batch.labels[row, words[:-1], lengths[1:]] = END
        batch.text_mask[row, words[:-1], lengths[1:]] = mask[offsets[2:] - 1]

        document = int(shard.outline.word_offsets.searchsorted(start, "right")) - 1
        source = sorted(shard.entry.sources)[shard.outline.sources[document]]
        if stop == shard.outline.word_offsets[document + 1]:
            batch.labels[row, words[-1], 0] = END
            batch.loss_mask[row, words[-1], 0] = not shard.outline.conversations[document]
        assert batch.source_ids is not None
        batch.position_ids[row, words] = np.arange(size)
        batch.segment_ids[row, words] = segment
        batch.source_ids[row, words] = self._source_ids[source]
