"""Reads a conversation out of a record's fields: a list of messages, or a prompt and its completion."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tokenmill.formats.messages import NotAConversation, messages_in, objects_in, text_in
from tokenmill.schemas.conversation import (
    AFTER_PROMPT,
    ASSISTANT,
    BEFORE_PROMPT,
    SYSTEM,
    USER,
    Conversation,
    Message,
    encode_conversation,
)
from tokenmill.schemas.markup import parse_template
from tokenmill.schemas.source import Source

__all__ = ["NotAConversation", "conversation_json", "conversation_text", "fields_beside"]

MOST_MESSAGES = 5_000
TOOLS = "tools"
_SYSTEM_FIELDS = (SYSTEM, "system_prompt")
_BESIDE_ANY = (TOOLS, "functions", *_SYSTEM_FIELDS, "chat_template_kwargs", "documents")
PROMPT_PARTS = (*BEFORE_PROMPT, *AFTER_PROMPT)


def fields_beside(source: Source) -> tuple[str, ...]:
    """The top-level fields that a row need not have, and that belong to its conversation if it has them."""
    own = source.conversation_fields
    if not own:
        return ()
    names = _BESIDE_ANY if source.chat_field else (*_BESIDE_ANY, "history", *PROMPT_PARTS)
    return tuple(name for name in names if name not in own)


def conversation_text(values: Mapping[str, Any], source: Source, *, is_columnar: bool) -> str | None:
    """As `conversation_json`, for a reader. A source's function may still convert a record of the wrong form."""
    try:
        return conversation_json(values, source, is_columnar=is_columnar)
    except NotAConversation:
        if source.apply:
            return None
        raise


def conversation_json(values: Mapping[str, Any], source: Source, *, is_columnar: bool) -> str | None:
    """Return a Conversation as JSON, or None if a field that it needs is null.

    Args:
        values: The values of the source's `conversation_fields`, and of its `fields_beside`.
        source: The settings that name the fields.
        is_columnar: Whether the values come from a table that has padded its objects with nulls.

    Raises:
        NotAConversation: A value has the wrong form.
    """
    try:
        present = {name: value for name, value in values.items() if value is not None}
        conversation = _conversation(_without_nulls(present) if is_columnar else present, source)
        return None if conversation is None else encode_conversation(conversation).decode()
    except UnicodeEncodeError:
        raise NotAConversation("a message is not valid text") from None
    except (TypeError, RecursionError):
        raise NotAConversation("a message holds a value that JSON cannot") from None


def _conversation(values: dict[str, Any], source: Source) -> Conversation | None:
    own = [source.chat_field] if source.chat_field else source.conversation_fields
    beside = {name: value for name, value in values.items() if name not in own and not _is_empty(value)}
    conversation = _chat(values, beside, source.chat_field) if source.chat_field else _pair(values, beside, source)
    if conversation is None:
        return None
    if beside:
        _add_tools(conversation, beside)
        _add_system(conversation, beside)
        conversation.variables = _variables(beside) or None
    count = len(conversation.messages)
    if count > MOST_MESSAGES:
        raise NotAConversation(f"it has {count:,} messages, and the limit is {MOST_MESSAGES:,}")
    return conversation


def _is_empty(value: Any) -> bool:
    """Whether a field says nothing. pandas writes NaN for a cell that is empty."""
    return value in (None, [], {}) or value != value or (isinstance(value, str) and not value.strip())


def _without_nulls(value: Any) -> Any:
    """Remove null members from objects. Parquet and Arrow pad each object with the keys of the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _chat(values: dict[str, Any], beside: dict[str, Any], field: str) -> Conversation | None:
    if field not in values:
        return None
    messages = messages_in(values[field], field)
    # A system message that comes from the `system` field counts towards the conversation's identity. One that
    # `_add_system` adds later does not.
    system = values.get(SYSTEM)
    if isinstance(system, str) and system and messages and messages[0]["role"] != SYSTEM:
        messages.insert(0, {"role": SYSTEM, "content": system})
    return Conversation(messages, objects_in(beside.get(TOOLS), TOOLS) or None)


def _pair(values: dict[str, Any], beside: dict[str, Any], source: Source) -> Conversation | None:
    assert source.completion_field
    field = source.prompt_field or ""
    given = _filled(source.prompt_template, values) if source.prompt_template else values.get(field)
    if given is None or source.completion_field not in values:
        return None
    prompt = _side(given, field, USER)
    completion = _side(values[source.completion_field], source.completion_field, ASSISTANT)
    unscored = [message | {"weight": 0} if message["role"] == ASSISTANT else message for message in prompt]
    conversation = Conversation([*unscored, *completion], objects_in(beside.get(TOOLS), TOOLS) or None)
    repeated = _repeated(prompt, completion)
    if repeated:
        earlier = completion[: repeated - len(prompt)]
        earlier = [message | {"weight": 0} if message["role"] == ASSISTANT else message for message in earlier]
        _set_messages(conversation, [*earlier, *unscored, *completion[repeated:]])
    if "history" in beside:
        # A prompt's own system message stays first.
        first = 1 if prompt and prompt[0]["role"] == SYSTEM else 0
        messages = conversation.messages
        _set_messages(conversation, [*messages[:first], *_history(beside["history"]), *messages[first:]])
    said = "\n".join(message.get("content", "") for message in conversation.messages[:-1])
    unused = [name for name in PROMPT_PARTS if name in beside and not _is_within(beside[name], said)]
    conversation.unused_fields = unused or None
    return conversation


def _filled(template: str, values: dict[str, Any]) -> str | None:
    """A prompt from its template, or None if all its fields are empty. An empty field takes its separator with it."""
    prompt = ""
    has_value = follows_empty = False
    for literal, name in parse_template(template):
        is_empty = name is not None and _is_empty(values.get(name))
        is_separator = literal.isspace() and (is_empty or (follows_empty and not prompt))
        if not is_separator:
            prompt += literal
        if name is not None and not is_empty:
            if type(values[name]) not in (str, int, float):
                raise NotAConversation(f'"{name}" is neither text nor a number. Convert it with --apply')
            prompt += str(values[name])
            has_value = True
        follows_empty = is_empty
    return prompt if has_value else None


def _side(value: Any, name: str, role: str) -> list[Message]:
    if type(value) in (int, float) and value == value:
        value = str(value)
    return [{"role": role, "content": value}] if isinstance(value, str) else messages_in(value, name)


def _repeated(prompt: list[Message], completion: list[Message]) -> int:
    """If a completion is the whole conversation, as in UltraFeedback, the number of its messages before the answer."""
    if len(completion) <= len(prompt) or not prompt:
        return 0
    wanted, found = (
        [(message["role"], message.get("content", "").strip()) for message in messages]
        for messages in (prompt, completion[:-1])
    )
    # A prompt that is one string stands for the user's last message, or for the first.
    for start in (len(found) - len(wanted), 0, 1):
        if found[start : start + len(wanted)] == wanted:
            return start + len(wanted)
    return 0


def _history(value: Any) -> list[Message]:
    """LlamaFactory's earlier exchanges, each a prompt and its answer."""
    try:
        pairs = msgspec.convert(_decoded(value), list[tuple[str, str]])
    except msgspec.ValidationError:
        return messages_in(value, "history")
    messages: list[Message] = []
    for prompt, answer in pairs:
        messages += [{"role": USER, "content": prompt}, {"role": ASSISTANT, "content": answer}]
    return messages


def _is_within(value: Any, text: str) -> bool:
    items = value if isinstance(value, list) else [value]
    return all(str(item).strip() in text for item in items)


def _keep_identity(conversation: Conversation) -> None:
    if conversation.identified_by is None:
        conversation.identified_by = Conversation(conversation.messages, conversation.tools)


def _set_messages(conversation: Conversation, messages: list[Message]) -> None:
    _keep_identity(conversation)
    conversation.messages = messages


def _add_tools(conversation: Conversation, beside: dict[str, Any]) -> None:
    """OpenAI's older form has `functions` for `tools`."""
    functions = objects_in(beside.get("functions"), "functions")
    if functions and not conversation.tools:
        _keep_identity(conversation)
        conversation.tools = functions


def _add_system(conversation: Conversation, beside: dict[str, Any]) -> None:
    for name in _SYSTEM_FIELDS:
        messages = conversation.messages
        if name not in beside or not messages:
            continue
        system = text_in(beside[name], name)
        if messages[0]["role"] != SYSTEM:
            _set_messages(conversation, [{"role": SYSTEM, "content": system}, *messages])
        elif not _is_within(system, messages[0].get("content", "")):
            conversation.unused_fields = [*(conversation.unused_fields or ()), name]


def _variables(beside: dict[str, Any]) -> dict[str, Any]:
    given = _decoded(beside.get("chat_template_kwargs")) or {}
    if not isinstance(given, dict):
        raise NotAConversation('"chat_template_kwargs" is not an object')
    variables = {name: value for name, value in given.items() if value is not None}
    if "documents" in beside:
        variables["documents"] = _decoded(beside["documents"])
    return variables


def _decoded(value: Any) -> Any:
    """The value that a cell spells as JSON, or else the cell as it is."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except msgspec.DecodeError:
        return value
