"""Finds what a template has left out of a conversation, and checks that each message is in the right turn.

A probe is a made-up conversation of the same shape, with a unique text in each message. It shows where each message
goes. Real texts cannot show that, since an answer may quote its question. The real rendering is checked too, for parts
that a template cuts from some texts only, such as reasoning.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenmill.schemas.conversation import ASSISTANT, INSTRUCTING_ROLES, SYSTEM, Conversation, Message, function_of
from tokenmill.tokenization.chat import probes
from tokenmill.tokenization.chat.failures import TAGGED_TEMPLATE, TemplateFailure
from tokenmill.tokenization.chat.probes import Shape
from tokenmill.tokenization.chat.turns import Input, Marked

REASONING = "reasoning"
REMARKS = "remarks"
TEXT = "text"
TOOLS = "tools"
DOCUMENTS = "documents"
_DESCRIPTIONS = {
    REASONING: "the reasoning of message {}",
    REMARKS: "the remark beside the tool call of message {}",
    TEXT: "some of the text of message {}",
    SYSTEM: "message {}, which is the system's",
    TOOLS: "the row's tools",
    DOCUMENTS: "the row's documents",
}
_WORD = re.compile(r"\w+")


class Gap(NamedTuple):
    """Something that a rendering lacks."""

    part: str
    """Its name for --allow-unused."""
    message: int = -1

    def __str__(self) -> str:
        return _DESCRIPTIONS[self.part].format(self.message)


def gaps_in_probe(shapes: Sequence[Shape], marked: Marked, *, has_tools: bool) -> list[Gap]:
    """What the rendering of a probe lacks. Raises TemplateFailure for a fault that nobody can allow."""
    written = set(probes.PATTERN.findall(marked.text))
    by_turn = {index: set(probes.PATTERN.findall(text)) for index, text in _turn_texts(marked).items()}
    scored = set().union(*by_turn.values())
    gaps = [Gap(TOOLS)] if has_tools and probes.TOOL_NAME not in written else []
    for index, shape in enumerate(shapes):
        own = by_turn.get(index, set())
        text = probes.text(index)
        reasoning = probes.reasoning(index)
        if any(probes.call_name(index, number) not in own for number in range(shape.calls)):
            raise TemplateFailure(f"the chat template leaves a tool call out of message {index}")
        if shape.role != ASSISTANT and text in scored:
            cause = f"the chat template writes the {shape.role}'s message in the assistant's turn"
            raise TemplateFailure(cause, TAGGED_TEMPLATE)
        if shape.role == ASSISTANT and ({text, reasoning} & written) - own:
            cause = f"the chat template writes message {index} outside the assistant's turn"
            raise TemplateFailure(cause, TAGGED_TEMPLATE)
        if shape.has_reasoning and reasoning not in written:
            gaps.append(Gap(REASONING, index))
        if shape.has_content and text not in written:
            if shape.role in INSTRUCTING_ROLES:
                gaps.append(Gap(SYSTEM, index))
            elif shape.calls:
                gaps.append(Gap(REMARKS, index))
            else:
                raise TemplateFailure(f'the chat template leaves out message {index}, whose role is "{shape.role}"')
    return gaps


def gaps_in_row(conversation: Conversation, given: Input, marked: Marked) -> Iterator[Gap]:
    """What the rendering of a real conversation lacks. `given` is the conversation as the template got it."""
    text = marked.text
    turns = _turn_texts(marked)
    position = 0
    for index, message in enumerate(conversation.messages):
        content = message["content"].strip()
        if message["role"] == ASSISTANT:
            own = turns.get(index, "")
            if len(message) > 2 or _find(own, content, 0) < 0:
                yield from _gaps_in_turn(message, given.messages[index], index, own)
            continue
        # Searching on from the last find keeps a long conversation's time linear.
        found = _find(text, content, position)
        if found >= 0:
            position = found
        elif not _holds(text, content):
            yield Gap(TEXT, index)
    for function in map(function_of, given.tools or ()):
        if not all(_holds(text, each) for each in _strings([function.get("name"), function.get("description")])):
            yield Gap(TOOLS)
    documents = (conversation.variables or {}).get(DOCUMENTS)
    if documents is None:
        return
    # A template may choose among a document's keys, such as its id. The longest value is its text.
    for document in documents if isinstance(documents, list) else [documents]:
        if not _holds(text, max(_strings(document), key=len, default="")):
            yield Gap(DOCUMENTS)


def _gaps_in_turn(message: Message, as_given: Message, index: int, turn: str) -> Iterator[Gap]:
    inline, _, answer = message["content"].rpartition("</think>")
    reasoning = [inline.replace("<think>", ""), *probes.reasoning_of(message)]
    if not all(_holds(turn, each) for each in reasoning):
        yield Gap(REASONING, index)
    if not _holds(turn, answer.replace("<think>", "")):
        yield Gap(REMARKS if "tool_calls" in message else TEXT, index)
    for function in map(function_of, as_given.get("tool_calls", ())):
        if not all(_holds(turn, each) for each in _strings([function["name"], function["arguments"]])):
            raise TemplateFailure(f"the chat template leaves a part of a tool call out of message {index}")


def _turn_texts(marked: Marked) -> dict[int, str]:
    texts: dict[int, str] = {}
    for index, start, stop in marked.turns:
        texts[index] = texts.get(index, "") + marked.text[start:stop]
    return texts


def _strings(value: Any) -> Iterator[str]:
    """The strings among a JSON value's values."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _find(text: str, piece: str, start: int) -> int:
    """Like `text.find`, which is slow to start for a long piece. So the piece's first characters are tried first."""
    guess = text.find(piece[:24], start)
    return guess if guess < 0 or text.startswith(piece, guess) else text.find(piece, guess)


def _holds(text: str, piece: str) -> bool:
    """Whether a text holds a piece: as it is, escaped as JSON, or with other spaces and marks between its words."""
    piece = piece.strip()
    if piece in text or json.dumps(piece)[1:-1] in text:
        return True
    position = 0
    for word in _WORD.findall(piece):
        position = text.find(word, position)
        if position < 0:
            return False
        position += len(word)
    return True
