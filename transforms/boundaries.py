"""Insert BOS: one before each document, and an EOS after it if asked. They go in by id, and count no bytes."""

from dataclasses import replace

import apache_beam as beam
import numpy as np

from tokenmill.schemas.batch import CountedBatch
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.manifest import TokenizerEntry
from tokenmill.schemas.ragged import enclose
from tokenmill.tokenization.pinning import PinnedTokenizer
from tokenmill.transforms.batch_coder import coded
from tokenmill.transforms.grouping import PCollection


class InsertBoundaries(beam.PTransform):
    """CountedBatches → CountedBatches."""

    def __init__(self, tokenizer: PinnedTokenizer, *, eos: bool = False) -> None:
        super().__init__()
        if eos and tokenizer.entry.eos_id is None:
            raise UsageError("eos=True needs an EOS, and this tokenizer declares none. Pin it with an eos_token.")
        self._tokenizer, self._eos = tokenizer.entry, eos

    def expand(self, batches: PCollection) -> PCollection:
        return coded(batches | beam.Map(insert_boundaries, self._tokenizer, self._eos), CountedBatch)


def insert_boundaries(batch: CountedBatch, tokenizer: TokenizerEntry, eos: bool) -> CountedBatch:
    offsets = batch.offsets
    tail = [tokenizer.eos_id] if eos and tokenizer.eos_id is not None else []
    zeros = [0], [0] * len(tail)
    id_lengths = batch.id_lengths
    if id_lengths is not None:
        id_lengths = np.pad(id_lengths, (0, tokenizer.vocab_size - len(id_lengths)))
        id_lengths[[tokenizer.bos_id, *tail]] = 0
    return replace(
        batch,
        tokens=enclose(batch.tokens.astype(tokenizer.dtype, copy=False), offsets, [tokenizer.bos_id], tail),
        byte_lengths=enclose(batch.byte_lengths, offsets, *zeros),
        text_mask=None if batch.text_mask is None else enclose(batch.text_mask, offsets, *zeros),
        offsets=offsets + np.arange(len(offsets)) * (1 + len(tail)),
        id_lengths=id_lengths,
        boundaries=1 + len(tail),
    )
