import pytest

from tokenmill.tokenization.families.raw_bytes import BytesTokenizer


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that reach the `bytes` tokenizer."""
    seen, encode = [], BytesTokenizer.encode
    monkeypatch.setattr(BytesTokenizer, "encode", lambda self, texts: seen.extend(texts) or encode(self, texts))
    return seen
