"""Tokenize: each document alone and in one piece."""

from tokenmill.schemas.batch import Batch
from tokenmill.schemas.errors import InputError, JobError
from tokenmill.stages.stage import Stage
from tokenmill.tokenization.engines.engine import fast_engine
from tokenmill.tokenization.pinning import PinnedTokenizer


class Encode(Stage, frozen=True, kw_only=True):
    tokenizer: PinnedTokenizer
    max_document_bytes: int | None = None
    """Refuse a text that would cost the tokenizer more memory than others of this size."""
    fast: bool = True
    """Use the fast engine, if it is proven for this tokenizer."""

    def apply(self, batch: Batch) -> Batch:
        codec, limit = self.tokenizer.load_to_encode(), self.max_document_bytes
        for row, cause in codec.size_limit.refusals(batch.texts, batch.utf8, limit) if limit else ():
            raise InputError(f"{_place(batch, row)} {cause}")
        engine = fast_engine(codec) if self.fast else None
        try:
            tokens, offsets = engine.encode(batch.utf8) if engine else codec.encode(batch.texts)
        except InputError:
            for row, text in enumerate(batch.texts):
                if refusal := codec.refusal(text):
                    raise InputError(f"at {_place(batch, row)}, {refusal}") from None
            raise
        if engine and (differing := engine.first_difference(batch.texts)) is not None:
            raise JobError(
                f"{engine.name} and the tokenizer's own library give different ids for {_place(batch, differing)}. "
                "Run the same command with --engine reference, and report this as a bug of tokenmill."
            )
        return batch.replace(tokens=tokens, offsets=offsets)


def _place(batch: Batch, row: int) -> str:
    file = "".join([f" in {name}" for first, _, name in batch.files if first <= row and name][-1:])
    return f"the text{file} that starts {batch.texts[row][:60]!r}"
