"""Split words: for a word stream, find the length of each word of each document."""

from tokenmill.schemas import ragged
from tokenmill.schemas.batch import CountedBatch
from tokenmill.stages.stage import Stage
from tokenmill.tokenization.pinning import PinnedTokenizer


class SplitWords(Stage, frozen=True, kw_only=True):
    tokenizer: PinnedTokenizer

    def apply(self, batch: CountedBatch) -> CountedBatch:
        # Numba takes a while to import, and commands that only list the stages do without it.
        from tokenmill.tokenization.word_streams.rules import splitter_of

        assert self.tokenizer.entry.words
        lengths, offsets = splitter_of(self.tokenizer.entry.words).lengths(batch.texts, batch.utf8)
        return batch.replace(word_lengths=ragged.as_binary(lengths, offsets))
