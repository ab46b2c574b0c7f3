"""Reads a conversation out of a record's fields: OpenAI's messages, ShareGPT's, or a prompt and its completion."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tokenmill.schemas.conversation import ASSISTANT, USER, Conversation, Message, encode_conversation
from tokenmill.schemas.source import Source

TOOLS, SYSTEM = "tools", "system"
"""Fields of a row that belong to its conversation, if it has them."""
MOST_MESSAGES = 5_000
_ROLE_NAMES = {
    "human": USER,
    **dict.fromkeys(("gpt", "chatgpt", "model"), ASSISTANT),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_USUAL_KEYS = ["role", "content"]


class NotAConversation(Exception):
    """The message says what is wrong with the row."""


def fields_beside(source: Source) -> tuple[str, ...]:
    """The top-level fields that a row need not have, and that belong to its conversation if it has them."""
    return (TOOLS, SYSTEM) if source.conversation_fields else ()


def conversation_text(values: Mapping[str, Any], source: Source, *, is_columnar: bool) -> str | None:
    """A Conversation as JSON, from the values of TOOLS, SYSTEM and the source's `conversation_fields`.

    Raises:
        NotAConversation: A value has the wrong form.
    """
    if any(values[name] is None for name in source.conversation_fields):
        return None
    values = {name: _without_nulls(value) for name, value in values.items()} if is_columnar else values
    if source.chat_field:
        messages = _messages(values[source.chat_field], source.chat_field)
        if isinstance(system := values[SYSTEM], str) and system and messages and messages[0]["role"] != SYSTEM:
            messages.insert(0, {"role": SYSTEM, "content": system})
    else:
        assert source.prompt_field and source.completion_field
        prompt = _side(values[source.prompt_field], source.prompt_field, USER)
        completion = _side(values[source.completion_field], source.completion_field, ASSISTANT)
        messages = [*(each | {"weight": 0} if each["role"] == ASSISTANT else each for each in prompt), *completion]
    if len(messages) > MOST_MESSAGES:
        raise NotAConversation(f"it has {len(messages):,} messages, and the limit is {MOST_MESSAGES:,}")
    try:
        return encode_conversation(Conversation(messages, _objects(values[TOOLS], TOOLS) or None)).decode()
    except (UnicodeEncodeError, TypeError, RecursionError) as error:
        cause = "is not valid text" if isinstance(error, UnicodeEncodeError) else "holds a value that JSON cannot"
        raise NotAConversation(f"a message {cause}") from None


def _without_nulls(value: Any) -> Any:
    """In Parquet and Arrow, each object has the keys of all the others in its column, with null for those it lacks."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _side(value: Any, name: str, role: str) -> list[Message]:
    if type(value) in (int, float) and value == value:
        value = str(value)
    return [{"role": role, "content": value}] if isinstance(value, str) else _messages(value, name)


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects. CSV and Parquet files often hold such a list, or each of its items, as a string of JSON."""
    try:
        value = msgspec.json.decode(value or "null") if isinstance(value, str) else value
        value = [] if value is None else value
        if isinstance(value, list):
            value = [msgspec.json.decode(each) if isinstance(each, str) else each for each in value]
    except (msgspec.DecodeError, UnicodeEncodeError, RecursionError):
        raise NotAConversation(f'"{name}" holds text that is not JSON, where a list of objects belongs') from None
    if not isinstance(value, list) or not set(map(type, value)) <= {dict}:
        raise NotAConversation(f'"{name}" is not a list of objects')
    return value


def _messages(value: Any, name: str) -> list[Message]:
    return [_message(given, name) for given in _objects(value, name)]


def _message(given: dict[str, Any], name: str) -> Message:
    if list(given) == _USUAL_KEYS and given["role"] in (USER, ASSISTANT) and type(given["content"]) is str:
        return given
    rest = {_SHAREGPT_KEYS.get(key, key): value for key, value in sorted(given.items()) if value is not None}
    role, content = rest.pop("role", None), rest.pop("content", None)
    if not isinstance(role, str):
        raise NotAConversation(f'a message of "{name}" has no "role" or "from"')
    role = _ROLE_NAMES.get(role.lower(), role.lower())
    calls = _objects(rest.pop("tool_calls", []), "tool_calls")
    if older := rest.pop("function_call", None):  # OpenAI's form from before there could be several calls.
        calls = calls or [{"type": "function", "function": each} for each in _objects([older], "function_call")]
    if role == "function_call" and isinstance(content, str):
        functions = _objects(content if content.lstrip().startswith("[") else [content], "function_call")
        role, content, calls = ASSISTANT, None, [{"type": "function", "function": each} for each in functions]
    message: Message = {"role": role}
    if content is not None or calls:
        message["content"] = _content(content or "" if calls else content, name)
    return message | rest | ({"tool_calls": calls} if calls else {})


def _content(value: Any, name: str) -> str:
    parts = value if isinstance(value, list) else [value]
    texts: list[Any] = [
        part.get("text") if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS else part
        for part in parts
    ]
    if not set(map(type, texts)) <= {str}:
        raise NotAConversation(f'a message of "{name}" has content that is not text')
    return "".join(texts)
