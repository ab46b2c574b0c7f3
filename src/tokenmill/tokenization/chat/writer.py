"""Writes a conversation with one template, and refuses it if the template leaves out anything that it says."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec

from tokenmill.schemas.conversation import (
    ASSISTANT,
    EARLIER_REASONING,
    INSTRUCTING_ROLES,
    LEFT_OUT,
    ROLES,
    SYSTEM,
    USER,
    Conversation,
)
from tokenmill.schemas.markup import RESERVED_VARIABLES
from tokenmill.tokenization.chat import probes
from tokenmill.tokenization.chat.dialect import Dialect
from tokenmill.tokenization.chat.failures import Allowance, TemplateFailure, UnknownRole, flags
from tokenmill.tokenization.chat.left_out import REASONING, TOOLS, Gap, gaps_in_probe, gaps_in_row
from tokenmill.tokenization.chat.probes import Shape
from tokenmill.tokenization.chat.sandbox import Template
from tokenmill.tokenization.chat.setup import RowSettings
from tokenmill.tokenization.chat.stops import Stops
from tokenmill.tokenization.chat.turns import Input, Marked, Turns

# A row's variable may switch the template to other headers. A longer string is taken for text, and not for a switch.
_LONGEST_SWITCH = 20

Switches = tuple[tuple[str, Any], ...]


class Written(NamedTuple):
    conversation: Conversation
    """Without the system messages that the template cannot write, where that is allowed."""
    marked: Marked
    remarks: list[str]
    added_stops: list[int]
    """The messages whose stop token is not the template's own."""


class _Mode:
    """How a template writes turns under one setting of its switches."""

    def __init__(self, turns: Turns, stops: Stops) -> None:
        self.turns = turns
        self._stops = stops
        self.gaps_in_shape = lru_cache(4096)(self._gaps_in_shape)

    def mark(self, given: Input) -> tuple[Marked, list[int]]:
        return self._stops.closed(given, self.turns.find(given))

    def _gaps_in_shape(self, shapes: tuple[Shape, ...], has_tools: bool) -> list[Gap]:
        marked, _ = self.mark(self.turns.probe(shapes, with_tools=has_tools))
        return gaps_in_probe(shapes, marked, has_tools=has_tools)


class Writer:
    """Writes conversations with one template.

    Args:
        template: The template.
        control: Matches the spelling of any control token.
        eos: The spelling of the EOS, or an empty string.
        needs_tools: Whether the template is only for conversations with tools.

    Raises:
        TemplateFailure: The template cannot render a plain exchange, or does not show where a turn is.
    """

    def __init__(self, template: Template, control: re.Pattern[str], eos: str, *, needs_tools: bool = False) -> None:
        self.template = template
        self._control = control
        self._eos = eos
        self._usual_tools = probes.TOOLS if needs_tools else None
        self._dialect = Dialect(template, self._usual_tools)
        self._mode = lru_cache(256)(self._new_mode)
        self._mode(()).gaps_in_shape(probes.EXCHANGE, False)

    def _new_mode(self, switches: Switches) -> _Mode:
        probe = Input([], self._usual_tools, dict(switches), probes.LIMIT)
        turns = Turns(self.template, self._dialect, self._control, self._eos, probe)
        return _Mode(turns, Stops(turns, self._control, self._eos))

    def probe_text(self, shapes: Sequence[Shape]) -> str:
        """What the template itself writes for a probe, which has tools if it has a call."""
        given = self._mode(()).turns.probe(shapes, with_tools=any(shape.calls for shape in shapes))
        return self.template.run(given.messages, given.tools, given.limit).text

    def text_of(self, conversation: Conversation, limit: int) -> str:
        """The text that `write` gives, without its checks."""
        mode, given = self._prepared(conversation, limit)
        return mode.mark(given)[0].text

    def write(self, conversation: Conversation, settings: RowSettings) -> Written:
        """Raises TemplateFailure if the template fails, or leaves out what `settings` do not allow it to."""
        count = len(conversation.messages)
        conversation = self._with_writable_roles(conversation, settings.allowance)
        mode, given = self._prepared(conversation, settings.limit)
        marked, added_stops = mode.mark(given)
        shapes = tuple(map(probes.shape_of, conversation.messages))
        gaps = [*mode.gaps_in_shape(shapes, bool(conversation.tools)), *gaps_in_row(conversation, given, marked)]
        remarks = [LEFT_OUT] * (count - len(conversation.messages))
        if gaps:
            remarks += self._remarks_on(gaps, conversation, settings.allowance)
        return Written(conversation, marked, remarks, added_stops)

    def _prepared(self, conversation: Conversation, limit: int) -> tuple[_Mode, Input]:
        variables: dict[str, Any] = {}
        switches: Switches = ()
        if conversation.variables:
            read = self.template.names.difference(RESERVED_VARIABLES)
            variables = {name: value for name, value in conversation.variables.items() if name in read}
            switches = tuple(sorted(item for item in variables.items() if _is_switch(item[1])))
        messages = self._dialect.messages(conversation.messages, conversation.tools)
        return self._mode(switches), Input(messages, self._dialect.tools(conversation.tools), variables, limit)

    def _with_writable_roles(self, conversation: Conversation, allowance: Allowance) -> Conversation:
        roles = {message["role"] for message in conversation.messages} - {USER, ASSISTANT}
        if not roles:
            return conversation
        unwritable = sorted(role for role in roles if self._dialect.role_for(role) is None)
        for role in unwritable:
            if role not in ROLES:
                raise UnknownRole(f'the chat template cannot write the role "{role[:40]}"')
        # A tool's result may be written in a place that the probes did not try, so only the rendering can tell.
        unwritable = [role for role in unwritable if role in INSTRUCTING_ROLES]
        if not unwritable:
            return conversation
        if SYSTEM not in allowance.names:
            raise TemplateFailure("the chat template cannot write a system message", _cure([SYSTEM]))
        messages = [message for message in conversation.messages if message["role"] not in unwritable]
        return msgspec.structs.replace(conversation, messages=messages)

    def _remarks_on(self, gaps: list[Gap], conversation: Conversation, allowance: Allowance) -> list[str]:
        """Return a remark for each gap that is meant or allowed, and raise TemplateFailure for any other."""
        whole_messages = {gap.message for gap in gaps if gap.part == SYSTEM}
        remarks = []
        refused = []
        for gap in dict.fromkeys(gaps):
            if gap.part != SYSTEM and gap.message in whole_messages:
                continue
            if gap.part == REASONING and self._drops_on_purpose(conversation, gap.message):
                remarks.append(EARLIER_REASONING)
            # Without its tools or its system message a row may make no sense, so `*` does not stand for those.
            elif gap.part in allowance.names or (gap.part not in (TOOLS, SYSTEM) and allowance.covers(gap.part)):
                remarks.append(LEFT_OUT)
            else:
                refused.append(gap)
        if refused:
            raise TemplateFailure(f"the chat template leaves out {refused[0]}", _cure([gap.part for gap in refused]))
        return remarks

    def _drops_on_purpose(self, conversation: Conversation, index: int) -> bool:
        """Whether a turn is an earlier one, and the template knows reasoning in the form that the turn has it."""
        messages = conversation.messages
        is_earlier = any(messages[later]["role"] in (USER, ASSISTANT) for later in range(index + 1, len(messages)))
        return is_earlier and (self._writes_reasoning or not probes.reasoning_of(messages[index]))

    @cached_property
    def _writes_reasoning(self) -> bool:
        for last in (probes.ANSWER, probes.CALL):
            try:
                if probes.reasoning(1) in self.probe_text((probes.QUESTION, last._replace(has_reasoning=True))):
                    return True
            except TemplateFailure:
                continue
        return False


def _is_switch(value: Any) -> bool:
    return isinstance(value, bool | int) or (isinstance(value, str) and len(value) <= _LONGEST_SWITCH)


def _cure(parts: list[str]) -> str:
    return (
        "Give a --chat-template that writes it, move it with --apply, or give "
        f"{flags('--allow-unused', sorted(set(parts)))} to train without it."
    )
