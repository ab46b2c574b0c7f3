"""From a tokenizer's files to its family's object."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from tokenmill.schemas.errors import InputError, TokenmillError
from tokenmill.tokenization.families.raw_bytes import BytesTokenizer
from tokenmill.tokenization.finding import REFERENCE, TokenizerFiles
from tokenmill.tokenization.interface import Tokenizer, Vocabulary

_FAMILIES = {
    "huggingface": "hugging_face:HuggingFaceTokenizer",
    "sentencepiece": "sentence_piece:SentencePieceTokenizer",
    "tiktoken": "tik_token:TiktokenTokenizer",
    "tokenmonster": "token_monster:TokenMonsterTokenizer",
}


@contextmanager
def reporting(failure: str) -> Iterator[None]:
    """Turn whatever a tokenizer's library raises into one message."""
    try:
        yield
    except (TokenmillError, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:  # A panic in Rust is no Exception.
        raise InputError(f"{failure}: {type(error).__name__}: {str(error)[:500]}") from error


def load_tokenizer(found: TokenizerFiles, allowed: frozenset[str]) -> Tokenizer:
    if found.kind == "bytes":
        return BytesTokenizer()
    with reporting(f"the {found.kind} tokenizer does not load"):
        if found.kind == "python":
            tokenizer = _users_class(found.files[REFERENCE].decode())(allowed)
        else:
            tokenizer = pkgutil.resolve_name(f"tokenmill.tokenization.families.{_FAMILIES[found.kind]}")(
                found.files, allowed
            )
        if not isinstance(tokenizer.vocabulary, Vocabulary):
            raise InputError("the tokenizer's `vocabulary` must be a tokenmill.tokenization.Vocabulary.")
    return cast(Tokenizer, tokenizer)


def _users_class(reference: str) -> Any:
    try:
        found = pkgutil.resolve_name(reference.removeprefix("python:"))
    except ModuleNotFoundError as error:
        raise InputError(f"{reference} does not load: {error}. Install it, or put its folder on PYTHONPATH.") from None
    # The name may come from a dataset that someone else made, so nothing but a tokenizer is ever called.
    if not (isinstance(found, type) and hasattr(found, "encode") and hasattr(found, "decode")):
        raise InputError(f"{reference} is not a class with encode and decode methods. Give python:MODULE:CLASS.")
    return found
