"""The tokenizer families. Each is one module that defines a `Family`, and one line below."""

from tokenmill.schemas.registry import Registry
from tokenmill.tokenization.family import Family

FAMILIES: Registry[Family] = Registry(
    __name__,
    {
        "bytes": "raw_bytes:FAMILY",
        "python": "python_class:FAMILY",
        "huggingface": "hugging_face:FAMILY",
        "sentencepiece": "sentence_piece:FAMILY",
        "tiktoken": "tik_token:FAMILY",
        "tokenmonster": "token_monster:FAMILY",
        "tekken": "tekken:FAMILY",
        "merges": "vocab_merges:FAMILY",
    },
)
"""Each family by the name that manifests store as the tokenizer's `kind`. They are tried in this order."""
