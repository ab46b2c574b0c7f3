"""A conversation, in the one form that every way of writing it is read into. Its hash is part of the format."""

from collections.abc import Callable
from typing import Any

import msgspec

Message = dict[str, Any]
"""As chat templates take it: a `role`, and a `content` or `tool_calls` or both."""

ASSISTANT, USER = "assistant", "user"
INSTRUCTING_ROLES = ("system", "developer")
ROLES = frozenset({*INSTRUCTING_ROLES, USER, ASSISTANT, "tool", "ipython", "function"})
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Conversation(msgspec.Struct, omit_defaults=True, gc=False):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    def scored_turns(self) -> list[int]:
        """The indices of the assistant's messages, without those that have a `weight` of 0."""
        return [at for at, each in enumerate(self.messages) if each["role"] == ASSISTANT and each.get("weight") != 0]

    def own_text(self) -> str:
        """What is said, without the instructions and tools that many conversations share."""
        said = []
        for message in self.messages:
            if message["role"] not in INSTRUCTING_ROLES:
                said.append(message.get("content"))
                said += (msgspec.json.encode(function_of(call)).decode() for call in message.get("tool_calls", ()))
        return "\n".join(filter(None, said))

    def essentials(self) -> "Conversation":
        """Without the ids, weights and other notes that two copies of one conversation may differ in."""

        def essential(message: Message) -> Message:
            kept = {key: message[key] for key in ("role", "content", *REASONING_KEYS) if key in message}
            calls = map(function_of, message.get("tool_calls", ()))
            named = [{key: call.get(key) for key in ("name", "arguments")} for call in calls]
            return kept | {"tool_calls": named} if named else kept

        return Conversation(list(map(essential, self.messages)), self.tools)

    def with_strings(self, change: Callable[[str], str]) -> "Conversation":
        """A copy in which every string has been changed, keys included."""

        def changed(value: Any) -> Any:
            if isinstance(value, dict):
                return {change(key): changed(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(changed, value))
            return change(value) if isinstance(value, str) else value

        return Conversation(changed(self.messages), changed(self.tools))


def function_of(tool_or_call: dict[str, Any]) -> dict[str, Any]:
    """The part with the `name`, which OpenAI's format wraps in one more object."""
    inner = tool_or_call.get("function")
    return inner if isinstance(inner, dict) else tool_or_call


EARLIER_REASONING, LEFT_OUT = "earlier_reasoning", "left_out"
"""The names of the remarks that rendering counts."""
_REMARKS = {
    EARLIER_REASONING: "The chat template leaves out the reasoning of {turns} before the user's last message.",
    LEFT_OUT: "The chat template leaves out a part of {turns}, as --allow-left-out lets it.",
}


def describe_remark(name: str, count: int) -> str:
    """Return the summary's sentence for the total of one of a batch's `remarks`."""
    turns = "1 turn" if count == 1 else f"{count:,} turns"
    # A later release may have stored a remark that this one does not know.
    return _REMARKS[name].format(turns=turns) if name in _REMARKS else f"{name}: {count:,}"


encode_conversation = msgspec.json.Encoder().encode
decode_conversation = msgspec.json.Decoder(Conversation).decode
