"""Count bytes: compare each document's tokens with its text, and attach their byte lengths and the text mask."""

from collections.abc import Sequence

import numpy as np

from tokenmill.schemas.batch import Batch
from tokenmill.schemas.recipe import marker_pairs
from tokenmill.stages.stage import Stage
from tokenmill.tokenization.accounting.spans import find_spans, mask_spans
from tokenmill.tokenization.pinning import PinnedTokenizer


class CountBytes(Stage, frozen=True, kw_only=True):
    tokenizer: PinnedTokenizer
    unscored_span: Sequence[str | Sequence[str]] | None

    def apply(self, batch: Batch) -> Batch:
        texts, offsets, codec = batch.utf8, batch.offsets, self.tokenizer.load()
        lengths, exact = codec.measure(batch.tokens, offsets, texts)
        markers = [(opening.encode(), closing.encode()) for opening, closing in marker_pairs(self.unscored_span)]
        counted = batch.replace(
            byte_lengths=lengths,
            text_mask=np.ones(len(lengths), bool) if markers else None,
            exact=exact,
            scored_tokens=np.diff(offsets),
            scored_bytes=batch.text_bytes.copy(),
            straddling_tokens=np.zeros(len(texts), np.int64),
            id_lengths=codec.id_lengths if exact[np.diff(offsets) > 0].all() else None,
        )
        if counted.text_mask is not None:
            for row in (row for row, text in enumerate(texts) if any(opening in text for opening, _ in markers)):
                tokens = slice(offsets[row], offsets[row + 1])
                mask, counted.straddling_tokens[row] = mask_spans(find_spans(texts[row], markers), lengths[tokens])
                counted.text_mask[tokens] = mask
                counted.scored_tokens[row], counted.scored_bytes[row] = mask.sum(), lengths[tokens][mask].sum()
        counted.lost_bytes = codec.lost_bytes(batch.tokens, offsets, texts, lengths, exact, counted.text_mask)
        return counted
