import pytest

from tokenmill.stages import tokenize


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that reach the tokenizer."""
    seen, real = [], tokenize.Batch
    monkeypatch.setattr(tokenize, "Batch", lambda **fields: seen.extend(fields["text"].texts) or real(**fields))
    return seen
