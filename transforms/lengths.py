"""Count bytes: compare each document's tokens with its text, and attach their byte lengths and the text mask."""

import apache_beam as beam
import numpy as np

from tokenmill.schemas.batch import CountedBatch, TokenBatch
from tokenmill.schemas.errors import UsageError
from tokenmill.tokenization.pinning import PinnedTokenizer
from tokenmill.tokenization.spans import find_spans, mask_spans
from tokenmill.transforms.batch_coder import coded
from tokenmill.transforms.grouping import PCollection


class AttachByteLengths(beam.PTransform):
    """TokenBatches → CountedBatches."""

    def __init__(self, tokenizer: PinnedTokenizer, unscored_span: tuple[str, str] | None = None) -> None:
        super().__init__()
        if unscored_span is not None and (len(unscored_span) != 2 or not all(unscored_span)):
            raise UsageError(f"unscored_span takes two markers, neither empty, not {unscored_span!r}.")
        self._tokenizer, self._span = tokenizer, unscored_span

    def expand(self, batches: PCollection) -> PCollection:
        return coded(batches | beam.Map(count_bytes, self._tokenizer, self._span), CountedBatch)


def count_bytes(batch: TokenBatch, tokenizer: PinnedTokenizer, span: tuple[str, str] | None = None) -> CountedBatch:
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
        id_lengths=codec.id_lengths if exact[np.diff(offsets) > 0].all() else None,
    )
    if span:
        opening, closing = (marker.encode() for marker in span)
        counted.text_mask = np.ones(len(lengths), bool)
        for row in (row for row, text in enumerate(texts) if opening in text):
            tokens = slice(offsets[row], offsets[row + 1])
            mask, counted.straddling_tokens[row] = mask_spans(find_spans(texts[row], opening, closing), lengths[tokens])
            counted.text_mask[tokens] = mask
            counted.scored_tokens[row], counted.scored_bytes[row] = mask.sum(), lengths[tokens][mask].sum()
    return counted
