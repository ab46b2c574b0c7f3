"""The built-in tokenizer: each UTF-8 byte is its own id."""

from collections.abc import Iterator

import numpy as np

from tokenmill.schemas.keys import Array
from tokenmill.tokenization.family import REFERENCE, Family
from tokenmill.tokenization.interface import Vocabulary


class BytesTokenizer:
    vocabulary = Vocabulary(pieces=[bytes([value]) for value in range(256)])

    def encode(self, texts: list[str]) -> Iterator[Array]:
        return (np.frombuffer(text.encode(), np.uint8) for text in texts)

    def decode(self, ids: Array) -> bytes:
        return ids.astype(np.uint8).tobytes()


FAMILY = Family(
    load=lambda *_: BytesTokenizer(), from_name=lambda name: {REFERENCE: b"bytes"} if name == "bytes" else None
)
