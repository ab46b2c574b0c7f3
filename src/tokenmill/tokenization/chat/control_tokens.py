"""Tells the control tokens that a template wrote from the same spellings inside messages, which are plain text."""

import re
from collections.abc import Iterable
from functools import partial
from itertools import count, groupby
from typing import Any

import msgspec

from tokenmill.schemas.conversation import ASSISTANT, INSTRUCTING_ROLES, Conversation, encode_conversation, with_strings
from tokenmill.tokenization.chat.setup import ChatSetup

_NOTHING = "(?!)"


def pattern_of(tokens: Iterable[str], *, cut_off: bool = False) -> re.Pattern[str]:
    """Matches the longest of these tokens. With `cut_off`, also the start of one with which a string ends.

    It is a tree of prefixes, since Python's `re` would try each of a thousand tokens in turn.
    """

    def branch(endings: list[str], depth: int) -> str:
        options = [
            re.escape(first) + branch([each[1:] for each in group], depth + 1)
            for first, group in groupby(filter(None, endings), lambda each: each[0])
        ]
        if "" in endings:
            options.append("")
        elif cut_off and depth > 1:
            options.append(r"(?=\s*\Z)")
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    ordered = sorted(set(filter(None, tokens)))
    return re.compile(branch(ordered, 0) if ordered else _NOTHING)


class ControlTokens:
    """Which spellings stay text in which messages.

    A special token stays text in every message. So does a marker that frames turns, such as DeepSeek's for the user.
    Other markers, such as <think> or <tool_call>, are the assistant's to write and the system's to explain, so they
    stay text only in what users and tools say.

    Args:
        setup: The tokens.
        sample: What the template writes for plain exchanges.
    """

    def __init__(self, setup: ChatSetup, sample: str) -> None:
        allowed = set(setup.allow_special)
        framing = [marker for marker in setup.markers if marker in sample and "think" not in marker]
        self._untrusted = pattern_of({*setup.special, *setup.markers} - allowed, cut_off=True)
        self._trusted = pattern_of({*setup.special, *framing} - allowed, cut_off=True)
        self._special = pattern_of(set(setup.special) - allowed)

    def _typed_by(self, role: str) -> re.Pattern[str]:
        return self._trusted if role == ASSISTANT or role in INSTRUCTING_ROLES else self._untrusted

    def may_be_typed_in(self, conversation: Conversation) -> bool:
        """A quick test, which is never false where `disguise` would find a spelling."""
        if conversation.tools or conversation.variables:
            return True
        for message in conversation.messages:
            if len(message) > 2 or self._typed_by(message["role"]).search(message["content"]):
                return True
        return False

    def spelt_in(self, texts: Iterable[str]) -> list[str]:
        """The special tokens that these texts spell, and that stay text."""
        return sorted({token for text in texts for token in self._special.findall(text)})

    def disguise(self, conversation: Conversation) -> "Disguise":
        disguise = Disguise(conversation)
        disguise.conversation = msgspec.structs.replace(
            conversation,
            messages=[disguise.hide(each, self._typed_by(each["role"])) for each in conversation.messages],
            tools=disguise.hide(conversation.tools, self._trusted),
            variables=disguise.hide(conversation.variables, self._untrusted),
        )
        return disguise


class Disguise:
    """Replaces the spellings of control tokens in a conversation with digits, which no template or filter changes."""

    def __init__(self, conversation: Conversation) -> None:
        whole = encode_conversation(conversation)
        marks = (f"9{number:08}7315" for number in count())
        self._mark = next(mark for mark in marks if mark.encode() not in whole)
        self.spellings: list[str] = []
        self.conversation = conversation

    def hide(self, value: object, typed: re.Pattern[str]) -> Any:
        """A copy of a JSON value with digits in place of what the pattern matches."""
        return with_strings(value, partial(typed.sub, self._stand_in))

    def _stand_in(self, match: re.Match[str]) -> str:
        self.spellings.append(match[0])
        return f"{self._mark}{len(self.spellings) - 1:08}"

    def undo(self, text: str) -> str:
        return re.sub(rf"{self._mark}(\d{{8}})", lambda match: self.spellings[int(match[1])], text)
