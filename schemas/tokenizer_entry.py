"""What a manifest says about its tokenizer."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tokenmill.schemas.listed_file import File, Hex
from tokenmill.schemas.settings import Count


class ChatEntry(msgspec.Struct, frozen=True, kw_only=True):
    """How a dataset's conversations are rendered."""

    files: list[File]
    """The template, and perhaps another for conversations with tools."""
    variables: dict[str, str]
    writes_bos: bool
    """Whether the template starts with the dataset's BOS. If not, that boundary is no part of the model's input."""


class WordsEntry(msgspec.Struct, frozen=True, kw_only=True):
    """How a word stream's words are found."""

    max_bytes: Annotated[int, Meta(ge=1, le=255)]
    rule: str
    probe_digest: Hex


class TokenizerEntry(msgspec.Struct, frozen=True, kw_only=True):
    kind: str
    sha256: Hex
    revision: str | None = None
    probe_digest: Hex
    unicode_digest: Hex | None = None
    """None if no library's Unicode tables affect the ids, or if release 0.1 wrote this version."""
    vocab_size: Annotated[int, Meta(ge=1, le=2**32)]
    dtype: Literal["uint16", "uint32"]
    bos_id: Count
    eos_id: Count | None
    synthetic_bos: bool
    dummy_prefix: bool
    context_free: bool
    files: list[File]
    vocabulary: File
    chat: ChatEntry | None = None
    words: WordsEntry | None = None

    @property
    def stored_files(self) -> list[File]:
        return [*self.files, self.vocabulary, *(self.chat.files if self.chat else ())]
