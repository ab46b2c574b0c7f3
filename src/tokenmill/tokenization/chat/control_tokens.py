"""Tells the control tokens that a template wrote from the same spellings inside messages, which are plain text."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import count, groupby

import numpy as np

from tokenmill.schemas.batch import Rendering
from tokenmill.schemas.conversation import Conversation, encode_conversation
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.keys import Array
from tokenmill.tokenization.codec import Codec

_NOTHING = "(?!)"
# No vocabulary merges this character with what follows it.
_PRIMER = "\U0010fffd"
_PROBE = " \n a b"


def pattern_of(tokens: Iterable[str], *, cut_off: bool = False) -> re.Pattern[str]:
    """Matches the longest of these tokens. With `cut_off`, also the start of one with which a string ends.

    It is a tree of prefixes, since Python's `re` would try each of a thousand tokens in turn.
    """

    def branch(endings: list[str], depth: int) -> str:
        options = [
            re.escape(first) + branch([each[1:] for each in group], depth + 1)
            for first, group in groupby(filter(None, endings), lambda each: each[0])
        ]
        options += [""] if "" in endings else [r"(?=\s*\Z)"] * (cut_off and depth > 1)
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    return re.compile(branch(ordered, 0) if (ordered := sorted(set(filter(None, tokens)))) else _NOTHING)


class Disguise:
    """Replaces the spellings of control tokens in a conversation with digits, which no template or filter changes."""

    def __init__(self, conversation: Conversation, typed: re.Pattern[str]) -> None:
        whole = encode_conversation(conversation)
        self._mark = next(mark for n in count() if (mark := f"9{n:08}7315").encode() not in whole)
        self.spellings: list[str] = []
        self.conversation = conversation.with_strings(lambda text: typed.sub(self._stand_in, text))

    def _stand_in(self, match: re.Match[str]) -> str:
        self.spellings.append(match[0])
        return f"{self._mark}{len(self.spellings) - 1:08}"

    def undo(self, text: str) -> str:
        return re.sub(rf"{self._mark}(\d{{8}})", lambda match: self.spellings[int(match[1])], text)


def encode_in_pieces(text: str, rendering: Rendering, plain: Codec) -> Array:
    """The ids of a conversation whose messages spell control tokens, with its `lead`.

    A tokenizer's library cuts a text at its control tokens and encodes each piece alone. This does the same, but cuts
    only where the template wrote one.
    """
    assert rendering.controls is not None
    text, at, before, found = rendering.lead + text, 0, "", []
    for start, stop in [*rendering.controls, (len(text), len(text))]:
        strips, primer = _treatment_after(before, plain) if before and start > at else (False, "")
        found.append(_encode_piece(text[at:start].lstrip() if strips else text[at:start], primer, plain))
        at, before = stop, text[start:stop]
        found.append(np.array([plain.special[before]] if before else [], plain.dtype))
    return np.concatenate(found)


def _encode_piece(piece: str, primer: str, codec: Codec) -> Array:
    """Behind a primer, a piece gets no dummy prefix."""
    return codec.encode([primer + piece])[0][len(codec.encode([primer])[0]) :]


@cache
def _treatment_after(control: str, plain: Codec) -> tuple[bool, str]:
    """Whether this control token swallows the whitespace after it, and the primer that gives the library's ids."""
    probes, with_controls = (_PROBE, _PROBE.lstrip()), plain.with_controls
    skipped = len(with_controls.encode([control])[0])
    wanted = [with_controls.encode([control + probe])[0][skipped:].tolist() for probe in probes]
    for strips in (False, True):
        for primer in ("", _PRIMER):
            if wanted == [_encode_piece(each.lstrip() if strips else each, primer, plain).tolist() for each in probes]:
                return strips, primer
    raise InputError(
        f"a message spells a control token, and this tokenizer cannot encode that as text after {control}. "
        "Leave such rows out with --where."
    )
