"""Finds the assistant's turns in what a chat template writes: what it says, through the token that ends its turn.

A template's {% generation %} tags mark them. Without tags, a turn is what was written for an assistant's message, less
the header and the separator that the template shows on a probe conversation. Either way, the result is trusted only for
sequences of roles on which it puts probe texts on the right side.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from os.path import commonprefix
from typing import Any

from tokenmill.schemas.conversation import ASSISTANT, REASONING_KEYS, USER, Conversation, Message, function_of
from tokenmill.tokenization.chat.sandbox import Output, Stretch, Template, TemplateFailure

_PROBE_LIMIT = 1 << 24
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_PROBE_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "", "parameters": _PARAMETERS}}]
_CURE = "Give a --chat-template with {% generation %} tags"


def _probe_text(index: int) -> str:
    return f"Probe{index}Text"


def probe_messages(roles: Sequence[str]) -> list[Message]:
    return [{"role": role, "content": _probe_text(index)} for index, role in enumerate(roles)]


class Turns:
    """Renders conversations with one template, and finds the assistant's turns.

    Args:
        template: The template.
        control: Matches the spelling of any control token.
        eos: The spelling of the EOS, or an empty string.
        needs_tools: Whether the template is only for conversations with tools.

    Raises:
        TemplateFailure: The template cannot render a plain exchange, or does not show where a turn is.
    """

    def __init__(self, template: Template, control: re.Pattern[str], eos: str, needs_tools: bool = False) -> None:
        self._template, self._control, self._eos = template, control, eos
        self._tools = tools = _PROBE_TOOLS if needs_tools else None
        self._headers: list[str] = []
        self._separators: list[str] = []
        self._has_closer = True
        self._check_roles = lru_cache(4096)(lambda roles: self._check(probe_messages(roles), tools))
        exchange = probe_messages((USER, ASSISTANT))
        self.sample = template.run(exchange, tools, _PROBE_LIMIT)
        """The rendering of one exchange."""
        answer = self.sample.text.find(_probe_text(1))
        self._is_traced = any(at == 1 and start <= answer < stop for at, start, stop in self.sample.by_message)
        if not template.has_generation_tags:
            self._learn(exchange)
        self._check_roles((USER, ASSISTANT))

    def _learn(self, exchange: list[Message]) -> None:
        """See what surrounds an answer, both as the last turn and as an earlier one."""
        prompt = self._template.run(exchange[:1], self._tools, _PROBE_LIMIT, prompt=True).text
        has_prompt = prompt != self._template.run(exchange[:1], self._tools, _PROBE_LIMIT).text
        probes = [exchange, probe_messages((USER, ASSISTANT) * 2)]
        headers, separators = set[str](), set[str]()
        for messages in probes:
            text, stretches = self._by_message(messages, self._tools, _PROBE_LIMIT)
            for _, start, stop in (each for each in stretches if each.message == 1):
                before, found, after = text[start:stop].partition(_probe_text(1))
                if not found:
                    continue
                # The header is what the model is given when it is asked to answer. An earlier turn may lack its end,
                # such as an opening <think>.
                given = prompt[start:] if has_prompt else before.rstrip(" ")
                headers |= {given, re.sub(r"<[^<>]*\Z", "", commonprefix([given, before]))}  # noqa: RUF071
                closer = after[: after.find(self._eos) + len(self._eos)] if self._eos and self._eos in after else after
                self._has_closer = bool(closer.strip())
                separators.add(after[len(closer.rstrip()) :] if self._has_closer else "")
        if not headers:
            raise TemplateFailure("the chat template leaves out the assistant's text")
        self._headers, self._separators = (sorted(each, key=len, reverse=True) for each in (headers, separators))

    def render(self, conversation: Conversation, limit: int) -> tuple[str, list[Stretch]]:
        """Return the text, and the stretch of each of the assistant's messages. Raises TemplateFailure."""
        messages, tools = list(map(_for_template, conversation.messages)), conversation.tools
        found = self._turns(messages, tools, limit)
        if tools or any("tool_calls" in message for message in messages):
            probes = [_as_probe(message, at) for at, message in enumerate(messages)]
            self._check(probes, tools and _renamed(tools, "Tool"), limit + _PROBE_LIMIT)
        else:
            self._check_roles(tuple(message["role"] for message in messages))
        return found

    def _turns(self, messages: list[Message], tools: Any, limit: int) -> tuple[str, list[Stretch]]:
        answers = [at for at, message in enumerate(messages) if message["role"] == ASSISTANT]
        if self._template.has_generation_tags:
            output = self._template.run(messages, tools, limit)
            return output.text, _attributed(output, answers)
        text, stretches = self._by_message(messages, tools, limit)
        turns = []
        for at, start, stop in (each for each in stretches if messages[each.message]["role"] == ASSISTANT):
            if not at:  # The loop's first pass may also write a BOS or a default system prompt.
                places = (text.find(each, start, stop) for each in self._headers if each)
                start = min((place for place in places if place >= 0), default=start)
            header = next((each for each in self._headers if text.startswith(each, start, stop)), None)
            if header is None or (not header and at and messages[at - 1]["role"] != USER):
                # After a tool's result the header may be another one, which only that prompt itself shows.
                prompt = self._template.run(messages[:at], tools, limit, prompt=True).text
                header = prompt[start:] if text.startswith(prompt) and len(prompt) < stop else header
            if header is None:
                raise TemplateFailure(f"the chat template starts message {at} without its usual header. {_CURE}")
            turns.append(Stretch(at, start + len(header), self._end(text, start + len(header), stop)))
        return text, turns

    def _by_message(self, messages: list[Message], tools: Any, limit: int) -> tuple[str, list[Stretch]]:
        output = self._template.run(messages, tools, limit)
        if self._is_traced:
            return output.text, output.by_message

        # The template loops over copies of the messages, so only renderings of the first few tell where each ends.
        def end_of(count: int) -> int:
            text = self._template.run(messages[:count], tools, limit).text if count < len(messages) else output.text
            if not output.text.startswith(text):
                raise TemplateFailure(f"the chat template rewrites earlier turns, so they cannot be found. {_CURE}")
            return len(text)

        answers = (at for at, message in enumerate(messages) if message["role"] == ASSISTANT)
        return output.text, [Stretch(at, end_of(at), end_of(at + 1)) for at in answers]

    def _end(self, text: str, start: int, stop: int) -> int:
        stop -= next((len(each) for each in self._separators if text.endswith(each, start, stop)), 0)
        # Where nothing closes a turn, the model stops at the control token that opens the next one.
        if not self._has_closer and (following := self._control.match(text, stop)):
            return following.end()
        return stop

    def _check(self, probes: list[Message], tools: Any, limit: int = _PROBE_LIMIT) -> None:
        """Raise TemplateFailure unless every message is written, and only the assistant's are inside its turns."""
        text, turns = self._turns(probes, tools, limit)
        scored = dict.fromkeys(range(len(probes)), "")
        for at, start, stop in turns:
            scored[at] += text[start:stop]
        written, inside = (set(re.findall(r"Probe\d+Text", each)) for each in (text, "".join(scored.values())))
        for at, message in enumerate(probes):
            role, content, names = message["role"], message["content"], _names(message.get("tool_calls", ()))
            # Some templates leave out the remark that comes with a tool call.
            if content and content not in written and not names:
                raise TemplateFailure(f"the chat template leaves out message {at}, whose role is {role}")
            if role != ASSISTANT and content in inside:
                raise TemplateFailure(f"the chat template writes the {role}'s message in the assistant's turn. {_CURE}")
            if role == ASSISTANT and content in written and content not in scored[at]:
                raise TemplateFailure(f"the chat template writes message {at} outside the assistant's turn. {_CURE}")
            if role == ASSISTANT and not all(name in scored[at] for name in names):
                raise TemplateFailure(f"the chat template leaves a tool call out of message {at}")
        if not all(name in text for name in _names(tools or ())):
            raise TemplateFailure("the chat template leaves out the row's tools")


def _names(tools_or_calls: Sequence[dict[str, Any]]) -> list[str]:
    return [function_of(each)["name"] for each in tools_or_calls]


def _renamed(tools_or_calls: Sequence[dict[str, Any]], kind: str) -> list[dict[str, Any]]:
    """Copies with names that no template holds, and that every template writes as they are."""
    found = []
    for index, each in enumerate(tools_or_calls):
        function = function_of(each) | {"name": f"Probe{kind}{index}Name"}
        found.append(function if function_of(each) is each else each | {"function": function})
    return found


def _as_probe(message: Message, index: int) -> Message:
    calls = {"tool_calls": _renamed(message["tool_calls"], f"{index}Call")} if "tool_calls" in message else {}
    return message | {"content": message["content"] and _probe_text(index)} | calls


def _for_template(message: Message) -> Message:
    """Templates look for a message's reasoning under different names, so transformers gives it under both."""
    if len(message) > 2:
        for reasoning in (message[key] for key in REASONING_KEYS if key in message):
            return {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _attributed(output: Output, answers: list[int]) -> list[Stretch]:
    """The tagged stretches, each with its message."""
    if output.generated and output.generated[0].message >= 0:
        # One outside the loop, such as a last EOS, belongs to the turn before it.
        return list(
            accumulate(
                output.generated, lambda last, each: each if each.message >= 0 else each._replace(message=last.message)
            )
        )
    if len(output.generated) != len(answers):
        raise TemplateFailure(
            f"the chat template tags {len(output.generated)} stretches for {len(answers)} assistant's messages"
        )
    return [each._replace(message=at) for each, at in zip(output.generated, answers, strict=True)]
