"""Probe conversations, whose texts no template holds and every template writes as they are."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenmill.schemas.conversation import ASSISTANT, REASONING_KEYS, TOOL, USER, Message

LIMIT = 1 << 24
"""The most characters that a probe's rendering may have."""
PATTERN = re.compile(r"Probe\d+(?:Text|Reasoning|Tool|Call\d+Name)")
ARGUMENT = "probekey"
_PARAMETERS = {"type": "object", "properties": {ARGUMENT: {"type": "string", "description": "A"}}, "required": []}
TOOL_NAME = "Probe0Tool"
TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": TOOL_NAME, "description": "A tool", "parameters": _PARAMETERS}}
]


class Shape(NamedTuple):
    """What a message is like, without its texts."""

    role: str
    has_content: bool = True
    has_reasoning: bool = False
    calls: int = 0


QUESTION = Shape(USER)
ANSWER = Shape(ASSISTANT)
RESULT = Shape(TOOL)
CALL = Shape(ASSISTANT, has_content=False, calls=1)
EXCHANGE = (QUESTION, ANSWER)
WITH_CALL = (QUESTION, CALL, RESULT, ANSWER)
_USUAL_SHAPES = {USER: QUESTION, ASSISTANT: ANSWER}


def shape_of(message: Message) -> Shape:
    if len(message) == 2 and message["role"] in _USUAL_SHAPES and message["content"].strip():
        return _USUAL_SHAPES[message["role"]]
    has_content = bool(message["content"]) and not message["content"].isspace()
    return Shape(message["role"], has_content, bool(reasoning_of(message)), len(message.get("tool_calls", ())))


def reasoning_of(message: Message) -> list[str]:
    """The reasoning that a message has under keys of its own."""
    values = (message.get(key) for key in REASONING_KEYS)
    return [value for value in values if isinstance(value, str) and value.strip()]


def text(index: int) -> str:
    return f"Probe{index}Text"


def reasoning(index: int) -> str:
    return f"Probe{index}Reasoning"


def call_name(index: int, number: int) -> str:
    return f"Probe{index}Call{number}Name"


def messages(shapes: Sequence[Shape]) -> list[Message]:
    found = []
    for index, shape in enumerate(shapes):
        message: Message = {"role": shape.role, "content": text(index) if shape.has_content else ""}
        if shape.has_reasoning:
            message["reasoning_content"] = reasoning(index)
        if shape.calls:
            functions = ({"name": call_name(index, n), "arguments": {ARGUMENT: "a"}} for n in range(shape.calls))
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        found.append(message)
    return found
