"""Reads messages as OpenAI, ShareGPT, Anthropic, LlamaFactory and ms-swift write them, into one form."""

import json
from typing import Any

import msgspec

from tokenmill.schemas.conversation import ASSISTANT, RESULT_ROLES, TOOL, USER, Message

_ROLE_NAMES = {
    "human": USER,
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), ASSISTANT),
    **dict.fromkeys(("observation", "function_response", "tool_response"), TOOL),
}
_CALLING_ROLES = ("function_call", "tool_call")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")
_USUAL_KEYS = ["role", "content"]


class NotAConversation(Exception):
    """The message says what is wrong with the row."""


def objects_in(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects. CSV and Parquet files often hold such a list, or each of its items, as a string of JSON."""
    try:
        if isinstance(value, str):
            value = msgspec.json.decode(value or "null")
        if isinstance(value, list):
            value = [msgspec.json.decode(each) if isinstance(each, str) else each for each in value]
    except (msgspec.DecodeError, UnicodeEncodeError, RecursionError):
        raise NotAConversation(f'"{name}" holds text that is not JSON, where a list of objects belongs') from None
    if value is None:
        return []
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list) or not set(map(type, value)) <= {dict}:
        raise NotAConversation(f'"{name}" is not a list of objects')
    return value


def messages_in(value: Any, name: str) -> list[Message]:
    """The messages that the field `name` holds."""
    messages: list[Message] = []
    for given in objects_in(_as_rows(value), name):
        if list(given) == _USUAL_KEYS and given["role"] in (USER, ASSISTANT) and type(given["content"]) is str:
            messages.append(given)
            continue
        keys = {_SHAREGPT_KEYS.get(key, key): item for key, item in sorted(given.items()) if item is not None}
        role = keys.pop("role", None)
        if not isinstance(role, str):
            raise NotAConversation(f'a message of "{name}" has no "role" or "from". Convert it with --apply')
        role = role.strip().lower()
        message = _message(_ROLE_NAMES.get(role, role), keys, name)
        if role == "tool_call" and messages and messages[-1]["role"] == ASSISTANT:
            # ms-swift gives each call of a turn a message of its own, after that of the turn's text.
            calls = [*messages[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
            messages[-1] = message | messages[-1] | {"tool_calls": calls}
        else:
            messages.append(message)
    return messages


def _as_rows(value: Any) -> Any:
    """`datasets` stores a Sequence of objects as one object of lists."""
    if not isinstance(value, dict) or not isinstance(value.get("role", value.get("from")), list):
        return value
    if not all(isinstance(column, list) for column in value.values()) or len(set(map(len, value.values()))) > 1:
        return value
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def _message(role: str, keys: dict[str, Any], name: str) -> Message:
    """A message from its role and its other keys."""
    content = keys.pop("content", None)
    calls = objects_in(keys.pop("tool_calls", None), "tool_calls")
    older = keys.pop("function_call", None)  # OpenAI's form from before there could be several calls.
    if older and not calls:
        calls = _calls(older)
    if role in _CALLING_ROLES and content is not None:
        role = ASSISTANT
        calls = _calls(content)
        content = None
    if role == ASSISTANT and isinstance(content, list):
        content, reasoning, more_calls = _sorted_parts(content)
        calls = [*calls, *more_calls]
        if reasoning:
            keys["reasoning_content"] = text_in([keys.get("reasoning_content", ""), *reasoning], name)
    if role in RESULT_ROLES and content is not None and not _is_text(content):
        content = json.dumps(content, ensure_ascii=False)
    message: Message = {"role": role}
    if calls:
        return message | {"content": text_in(content or "", name)} | keys | {"tool_calls": calls}
    if content is not None:
        message["content"] = text_in(content, name)
    return message | keys


def _calls(functions: Any) -> list[dict[str, Any]]:
    return [{"type": "function", "function": each} for each in objects_in(functions, "function_call")]


def _sorted_parts(parts: list[Any]) -> tuple[list[Any], list[Any], list[dict[str, Any]]]:
    """The parts of an assistant's content, sorted into its text, its reasoning and its calls."""
    text = []
    reasoning = []
    calls: list[dict[str, Any]] = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _REASONING_PARTS:
            reasoning.append(_first_of(part, kind, "text", "value", "content"))
        elif kind == "tool_call" and "value" in part:
            calls += _calls(part["value"])
        else:
            text.append(part)
    return text, reasoning, calls


def _first_of(part: dict[str, Any], *keys: str) -> Any:
    return next((part[key] for key in keys if part.get(key) is not None), None)


def _texts(value: Any) -> list[Any]:
    """The text of each part of a content. A part of another kind stays as it is."""
    texts = []
    for part in value if isinstance(value, list) else [value]:
        is_text_part = isinstance(part, dict) and (part.get("type") or "text") in _TEXT_PARTS
        texts.append(_first_of(part, "text", "value") if is_text_part else part)
    return texts


def _is_text(value: Any) -> bool:
    """Whether a tool's result is text, and not data such as {"value": "7", "unit": "kg"}."""
    for part in value if isinstance(value, list) else [value]:
        is_text_part = isinstance(part, dict) and (part.get("type") in _TEXT_PARTS or list(part) == ["text"])
        if not (is_text_part or isinstance(part, str)):
            return False
    return True


def text_in(value: Any, name: str) -> str:
    """A content as one text. It is a string, a number, or a list of text parts."""
    if type(value) in (int, float) and value == value:
        return str(value)
    texts = _texts(value)
    if not set(map(type, texts)) <= {str}:
        raise NotAConversation(f'a message of "{name}" has content that is not text. Convert it with --apply')
    return "".join(texts)
