"""Count bytes: compare each document's tokens with its text, and attach their byte lengths and the text mask."""

from collections.abc import Sequence

import apache_beam as beam
import numpy as np

from tokenmill.schemas.batch import CountedBatch, TokenBatch
from tokenmill.schemas.recipe import marker_pairs
from tokenmill.tokenization.pinning import PinnedTokenizer
from tokenmill.tokenization.spans import find_spans, mask_spans
from tokenmill.transforms.batch_coder import coded
from tokenmill.transforms.grouping import PCollection


class AttachByteLengths(beam.PTransform):
    """TokenBatches → CountedBatches."""

    def __init__(self, tokenizer: PinnedTokenizer, unscored_span: Sequence[str | Sequence[str]] | None = None) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self._markers = [(opening.encode(), closing.encode()) for opening, closing in marker_pairs(unscored_span)]

    def expand(self, batches: PCollection) -> PCollection:
        return coded(batches | beam.Map(count_bytes, self._tokenizer, self._markers), CountedBatch)


def count_bytes(batch: TokenBatch, tokenizer: PinnedTokenizer, markers: list[tuple[bytes, bytes]]) -> CountedBatch:
    texts, offsets, codec = batch.text.utf8, batch.offsets, tokenizer.load()
    lengths, exact = codec.measure(batch.tokens, offsets, texts)
    counted = CountedBatch(
        text=batch.text,
        tokens=batch.tokens,
        offsets=offsets,
        byte_lengths=lengths,
        text_mask=None,
        exact=exact,
        scored_tokens=np.diff(offsets),
        scored_bytes=np.fromiter(map(len, texts), np.int64, len(texts)),
        straddling_tokens=np.zeros(len(texts), np.int64),
        lost_bytes=np.zeros(len(texts), np.int64),
        id_lengths=codec.id_lengths if exact[np.diff(offsets) > 0].all() else None,
    )
    if markers:
        counted.text_mask = np.ones(len(lengths), bool)
        for row in (row for row, text in enumerate(texts) if any(opening in text for opening, _ in markers)):
            tokens = slice(offsets[row], offsets[row + 1])
            mask, counted.straddling_tokens[row] = mask_spans(find_spans(texts[row], markers), lengths[tokens])
            counted.text_mask[tokens] = mask
            counted.scored_tokens[row], counted.scored_bytes[row] = mask.sum(), lengths[tokens][mask].sum()
    counted.lost_bytes = codec.lost_bytes(batch.tokens, offsets, texts, lengths, exact, counted.text_mask)
    return counted
