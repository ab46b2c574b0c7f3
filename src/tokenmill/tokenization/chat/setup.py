"""What goes to the helper process that renders conversations, and what comes back. The helper has no tokenizer."""

from typing import NamedTuple

import msgspec

from tokenmill.tokenization.chat.failures import Allowance

DEFAULT = "chat_template.jinja"
TOOL_USE = "chat_template_tool_use.jinja"


class ChatSetup(msgspec.Struct, frozen=True, kw_only=True):
    """All that rendering needs to know of a dataset."""

    sources: tuple[tuple[str, bytes], ...]
    """The templates, by the names of their files."""
    variables: bytes
    """As a JSON object: the variables that all rows get, such as `eos_token`."""
    special: tuple[str, ...]
    """The special tokens that a template may write."""
    markers: tuple[str, ...]
    """The added tokens that the templates hold, and that the tokenizer does not mark as special."""
    allow_special: tuple[str, ...]
    """The control tokens that any message may hold too."""
    bos: str
    """The spelling of the dataset's BOS, or an empty string if it has none."""
    loses_space: bool
    """Whether a reader would take a space after the BOS for the dummy prefix, so that the text must do without it."""


class RowSettings(NamedTuple):
    score: str | None
    allowance: Allowance
    limit: int
    """The most bytes that a document may have."""
    prompt: str = ""
    """In a source of prompts and completions, the prompt as a template, such as {instruction}."""


class Trial(NamedTuple):
    """What the templates show on probe conversations."""

    writes_bos: bool
    variables: frozenset[str]
    """The variables that they read."""
    unknown_tokens: list[str]
    """What they write that is spelt as control tokens are, and is none."""
    unknown_stop: bool
    """Whether one of those ends the assistant's turn."""


class Document(msgspec.Struct, array_like=True, gc=False):
    """A rendered conversation. `lead`, `scored` and `controls` are those of its Rendering."""

    text: str
    lead: str
    scored: list[int]
    controls: list[tuple[int, int]] | None
    remarks: list[str]
    """The name of a remark for each time that it applies."""
    spelt: list[str]
    """The special tokens that its scored messages spell as text."""
