"""The allowed rank files: those with a known pattern and a token for every byte."""

from tokenmill.tokenization.engines import form, patterns
from tokenmill.tokenization.engines.form import Form
from tokenmill.tokenization.families.hugging_face_parts import TO_LATIN_1
from tokenmill.tokenization.families.tik_token import TiktokenTokenizer

_FROM_LATIN_1 = {value: code for code, value in TO_LATIN_1.items()}
BYTE_CHARACTERS = "".join(chr(_FROM_LATIN_1.get(value, value)) for value in range(256))
"""How a byte-level tokenizer.json writes each byte."""
UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]
"""The bytes that can occur in a text."""


def form_of(tokenizer: TiktokenTokenizer) -> Form | None:
    pattern = dict(patterns.RANK_PATTERNS.values()).get(tokenizer.pattern)
    vocabulary = tokenizer.vocabulary
    special = tokenizer.special_tokens
    allowed = tokenizer.allowed
    # Where two special tokens start at one place, tiktoken may take either.
    overlap = any(a != b and (a.startswith(b) or b.startswith(a)) for a in allowed for b in special)
    if not pattern or overlap:
        return None
    vocab = {
        piece.decode("latin-1").translate(BYTE_CHARACTERS): index
        for index, piece in enumerate(vocabulary.pieces)
        if piece and index not in vocabulary.special
    }
    if any(BYTE_CHARACTERS[value] not in vocab for value in UTF8_BYTES):
        return None
    added = {token: special[token] for token in allowed}
    return form.byte_level(vocab, form.merges_of(vocab, vocab), [pattern], added, whole_words=True)
