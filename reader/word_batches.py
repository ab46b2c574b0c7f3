"""Builds batches of words for hierarchical byte models, laid out as WeLT's are."""

from collections.abc import Sequence

import numpy as np

from tokenmill.reader.batches import Batch
from tokenmill.reader.dataset import Dataset
from tokenmill.reader.rows import Stretch
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.keys import Array
from tokenmill.schemas.ragged import offsets_of

START, END = 2, 3
"""The bytes around each word. The first is also a document's first word."""


class WordAssembler:
    """Reads rows of `length` words from a split, and makes a Batch of them."""

    def __init__(self, dataset: Dataset, split: str, length: int) -> None:
        if not (words := dataset.manifest.tokenizer.words):
            raise UsageError(f"{dataset.root} stores no words. Build it with --tokenizer bytes --words N.")
        self._split, self._length, self._width = dataset[split], length, words.max_bytes
        self._bos, self._sources = dataset.manifest.tokenizer.bos_id, sorted(self._split.entry.sources)
        self._conversations = set(dataset.manifest.conversation_sources)

    def assemble(self, rows: Sequence[tuple[list[Stretch], int]], places: Array, sources: Array | None) -> Batch:
        words, labels = (len(rows), self._length), (len(rows), self._length, self._width + 1)
        batch = Batch(
            inputs=np.zeros((*words, self._width + 2), np.int32),
            labels=np.zeros(labels, np.int64),
            label_bytes=np.zeros(labels, np.uint8),
            text_mask=np.zeros(labels, bool),
            loss_mask=np.zeros(labels, bool),
            position_ids=np.zeros(words, np.int32),
            segment_ids=np.zeros(words, np.int32),
            source_ids=np.full(words, -1, np.int32),
            rows=places,
        )
        for row, (stretches, _) in enumerate(rows):
            column = 0
            for segment, stretch in enumerate(stretches, 1):
                self._fill(batch, row, column, segment, stretch)
                column += stretch[2]
        np.logical_or(batch.loss_mask, batch.text_mask, out=batch.loss_mask)
        return batch

    def _fill(self, batch: Batch, row: int, column: int, segment: int, stretch: Stretch) -> None:
        """Write words of one document. If it goes on, the last has no label here: it is the first of the next row."""
        index, start, size = stretch
        shard = self._split.shard(index)
        lengths, first = shard.word_lengths[start : start + size].astype(np.int64), shard.word_start(start)
        offsets = offsets_of(lengths)
        span = slice(first, first + int(offsets[-1]))
        tokens, counts, mask = shard.tokens[span], shard.byte_lengths[span], shard.text_mask[span]
        words = column + np.arange(size)
        word, within = words.repeat(lengths), np.arange(len(tokens)) - offsets[:-1].repeat(lengths)
        batch.inputs[row, words, 0] = START
        batch.inputs[row, word, within + 1] = np.where(tokens == self._bos, START, tokens)
        batch.inputs[row, words, lengths + 1] = END

        labelled = slice(int(lengths[0]), None)
        for target, values in ((batch.labels, tokens), (batch.label_bytes, counts), (batch.text_mask, mask)):
            target[row, word[labelled] - 1, within[labelled]] = values[labelled]
        # Where a word ends is part of what the model has to predict about the text, so that label is scored with it.
        batch.labels[row, words[:-1], lengths[1:]] = END
        batch.text_mask[row, words[:-1], lengths[1:]] = mask[offsets[2:] - 1]

        document = int(shard.word_offsets.searchsorted(start, "right")) - 1
        source = sorted(shard.entry.sources)[shard.outline[1][document]]
        if start + size == shard.word_offsets[document + 1]:
            batch.labels[row, words[-1], 0] = END
            batch.loss_mask[row, words[-1], 0] = source not in self._conversations
        assert batch.source_ids is not None
        batch.position_ids[row, words], batch.segment_ids[row, words] = np.arange(size), segment
        batch.source_ids[row, words] = self._sources.index(source)
