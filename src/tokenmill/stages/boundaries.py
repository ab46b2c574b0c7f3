"""Add boundaries: a BOS before each document, and an EOS after it if asked. They go in by id, and count no bytes."""

import numpy as np

from tokenmill.schemas.batch import CountedBatch
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.ragged import enclose
from tokenmill.stages.stage import Stage
from tokenmill.tokenization.pinning import PinnedTokenizer


class AddBoundaries(Stage, frozen=True, kw_only=True):
    tokenizer: PinnedTokenizer
    eos: bool

    def __post_init__(self) -> None:
        if self.eos and self.tokenizer.entry.eos_id is None:
            raise UsageError("eos=True needs an EOS, and this tokenizer declares none. Pin it with an eos_token.")

    def apply(self, batch: CountedBatch) -> CountedBatch:
        entry = self.tokenizer.entry
        offsets = batch.offsets
        id_lengths = batch.id_lengths
        tail = [entry.eos_id] if self.eos and entry.eos_id is not None else []
        tail_zeros = [0] * len(tail)
        if id_lengths is not None:
            id_lengths = np.pad(id_lengths, (0, entry.vocab_size - len(id_lengths)))
            id_lengths[[entry.bos_id, *tail]] = 0
        return batch.replace(
            tokens=enclose(batch.tokens.astype(entry.dtype, copy=False), offsets, [entry.bos_id], tail),
            byte_lengths=enclose(batch.byte_lengths, offsets, [0], tail_zeros),
            text_mask=None if batch.text_mask is None else enclose(batch.text_mask, offsets, [0], tail_zeros),
            offsets=offsets + np.arange(len(offsets)) * (1 + len(tail)),
            id_lengths=id_lengths,
            boundaries=1 + len(tail),
        )
