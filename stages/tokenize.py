"""Tokenize: each document alone and in one piece."""

from tokenmill.schemas.batch import Batch
from tokenmill.schemas.errors import InputError
from tokenmill.stages.stage import Stage
from tokenmill.tokenization.pinning import PinnedTokenizer


class Encode(Stage, frozen=True, kw_only=True):
    tokenizer: PinnedTokenizer
    max_document_bytes: int | None = None
    """Refuse a text that would cost the tokenizer more memory than others of this size."""

    def apply(self, batch: Batch) -> Batch:
        codec, limit = self.tokenizer.load(), self.max_document_bytes
        for row, cause in codec.size_limit.refusals(batch.texts, batch.utf8, limit) if limit else ():
            raise InputError(f"{_place(batch, row)} {cause}")
        try:
            tokens, offsets = codec.encode(batch.texts)
        except InputError:
            for row, text in enumerate(batch.texts):
                if refusal := codec.refusal(text):
                    raise InputError(f"at {_place(batch, row)}, {refusal}") from None
            raise
        return batch.replace(tokens=tokens, offsets=offsets)


def _place(batch: Batch, row: int) -> str:
    file = "".join([f" in {name}" for first, _, name in batch.files if first <= row and name][-1:])
    return f"the text{file} that starts {batch.texts[row][:60]!r}"
