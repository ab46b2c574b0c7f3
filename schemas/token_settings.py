"""The settings that turn a text or a conversation into tokens."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.markup import marker_pairs, template_variables
from tokenmill.schemas.settings import Settings, Word, about
from tokenmill.schemas.source import Source

PLAIN = "plain"


class TokenSettings(Settings, frozen=True, kw_only=True):
    """The part of a recipe that decides a document's tokens and its mask. All versions of a dataset share it."""

    tokenizer: Annotated[Word, about('A Hub name, a file or folder, or "bytes".', "NAME|PATH")]
    bos_token: Annotated[Word | None, about("The special token that goes before each document.", "S")] = None
    synthetic_bos: Annotated[bool, about("Add a BOS to the vocabulary, at the highest id + 1.")] = False
    eos: Annotated[bool, about("Also put an EOS after each document.")] = False
    eos_token: Annotated[Word | None, about("The EOS, in place of the one that the tokenizer declares.", "S")] = None
    add_token: Annotated[tuple[Word, ...] | None, about("Add this special token at the next id. Repeatable.", "S")] = (
        None
    )
    allow_special: Annotated[tuple[Word, ...], about("Encode this special token's spelling as its id.", "S")] = ()
    unscored_span: Annotated[
        tuple[str | tuple[str, ...], ...] | None,
        about("Mask the text after OPEN, through the next CLOSE. There may be several pairs.", ("OPEN", "CLOSE")),
    ] = None
    chat_template: Annotated[
        Word | None, about('A chat template in place of the tokenizer\'s own; "plain" for none.', "FILE")
    ] = None
    template_variable: Annotated[
        tuple[Word, ...] | None, about("Set a variable of the chat template for all rows. Repeatable.", "NAME=VALUE")
    ] = None
    score: Annotated[
        Literal["all", "last"] | None, about("Which of the assistant's turns to score. Unset, all are.")
    ] = None
    words: Annotated[
        Annotated[int, Meta(ge=1, le=255)] | None, about("With the tokenizer bytes, also store words of up to N bytes.")
    ] = None
    word_rule: Annotated[Word | None, about("How to find them: welt, spaces or python:MODULE:CLASS.", "RULE")] = None

    def __post_init__(self) -> None:
        # A single pair has one stored form, so that recipes with the same meaning compare equal.
        pairs = marker_pairs(self.unscored_span)
        msgspec.structs.force_setattr(self, "unscored_span", pairs[0] if len(pairs) == 1 else pairs or None)
        msgspec.structs.force_setattr(self, "score", None if self.score == "all" else self.score)
        if isinstance(self.add_token, str) or isinstance(self.template_variable, str):
            raise UsageError("add_token and template_variable each take a list.")
        msgspec.structs.force_setattr(self, "add_token", tuple(dict.fromkeys(self.add_token or ())) or None)
        msgspec.structs.force_setattr(self, "template_variable", tuple(sorted(self.template_variable or ())) or None)
        template_variables(self.template_variable)
        if self.bos_token and self.synthetic_bos:
            raise UsageError("give --bos-token or --synthetic-bos, not both.")
        if self.word_rule and not self.words:
            raise UsageError("--word-rule needs --words, the most bytes that a word may have.")
        if self.words and self.tokenizer not in ("bytes", "-"):
            raise UsageError("a word stream is made of bytes, so --words needs --tokenizer bytes.")

    def check_against(self, sources: Sequence[Source]) -> None:
        """Raise UsageError for a setting that none of these sources could use."""
        is_for_conversations = self.chat_template or self.score or self.template_variable
        if is_for_conversations and sources and not any(each.conversation_fields for each in sources):
            raise UsageError(
                "--chat-template, --template-variable and --score apply to conversations. "
                "Give --chat-field or --prompt-field."
            )
