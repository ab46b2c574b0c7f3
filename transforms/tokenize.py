"""Tokenize: each document alone and in one piece."""

import apache_beam as beam

from tokenmill.schemas.batch import TextBatch, TokenBatch
from tokenmill.schemas.errors import InputError
from tokenmill.tokenization.pinning import PinnedTokenizer
from tokenmill.transforms.batch_coder import coded
from tokenmill.transforms.grouping import PCollection


class Tokenize(beam.PTransform):
    """TextBatches → TokenBatches.

    With `max_document_bytes`, it refuses a text that would cost the tokenizer more memory than others of that size.
    """

    def __init__(self, tokenizer: PinnedTokenizer, max_document_bytes: int | None = None) -> None:
        super().__init__()
        self._tokenizer, self._limit = tokenizer, max_document_bytes

    def expand(self, batches: PCollection) -> PCollection:
        return coded(batches | beam.Map(tokenize, self._tokenizer, self._limit), TokenBatch)


def tokenize(batch: TextBatch, tokenizer: PinnedTokenizer, limit: int | None) -> TokenBatch:
    codec = tokenizer.load()
    for row, cause in codec.size_limit.refusals(batch.texts, batch.utf8, limit) if limit else ():
        raise InputError(f"{_place(batch, row)} {cause}")
    try:
        tokens, offsets = codec.encode(batch.texts)
    except InputError:
        for row, text in enumerate(batch.texts):
            if refusal := codec.refusal(text):
                raise InputError(f"at {_place(batch, row)}, {refusal}") from None
        raise
    return TokenBatch(text=batch, tokens=tokens, offsets=offsets)


def _place(batch: TextBatch, row: int) -> str:
    file = "".join([f" in {name}" for first, _, name in batch.raw.files if first <= row and name][-1:])
    return f"the text{file} that starts {batch.texts[row][:60]!r}"
