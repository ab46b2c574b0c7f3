"""Brings messages and tools to the form that one template needs, which probe conversations show.

This is the only place that changes a conversation for a template. Its identity does not depend on it.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import xxhash

from tokenmill.schemas.conversation import (
    ASSISTANT,
    REASONING_KEYS,
    RESULT_ROLES,
    SYSTEM,
    TOOL,
    USER,
    Message,
    function_of,
)
from tokenmill.tokenization.chat import probes
from tokenmill.tokenization.chat.failures import TemplateFailure
from tokenmill.tokenization.chat.probes import ANSWER, CALL, EXCHANGE, QUESTION, WITH_CALL, Shape
from tokenmill.tokenization.chat.sandbox import Template

Tools = list[dict[str, Any]] | None
# A role that a template cannot write is tried under the name that other templates have for it.
_SYNONYMS = {"developer": (SYSTEM,), TOOL: ("ipython", "function"), "ipython": (TOOL,), "function": (TOOL,)}
_REPAIR = "Repair the rows with --apply."


class CallForm(NamedTuple):
    """How a template takes tool calls."""

    arguments: Literal["object", "string", "either"]
    ids: Literal["as given", "filled in", "short"]
    """Whether each call and its result need an id, and whether that must have nine characters, as Mistral's."""


class Dialect:
    """The forms that one template takes.

    Args:
        template: The template.
        usual_tools: The tools that every probe gets, if the template is only for conversations with tools.
    """

    def __init__(self, template: Template, usual_tools: Tools) -> None:
        self._template = template
        self._usual_tools = usual_tools
        self._takes_parts = False
        if probes.text(1) not in self._rendering(probes.messages(EXCHANGE), usual_tools):
            # Some templates of models that also see images take only lists of parts.
            in_parts = list(map(_with_parts, probes.messages(EXCHANGE)))
            self._takes_parts = probes.text(1) in self._rendering(in_parts, usual_tools)
        self.role_for = lru_cache(256)(self._role_for)

    def tools(self, tools: Tools) -> Tools:
        """The tools, each in OpenAI's wrapper and without a table's padding."""
        if not tools:
            return None
        return [_wrapped(tool, _without_padding(function_of(tool))) if _is_function(tool) else tool for tool in tools]

    def messages(self, messages: Sequence[Message], tools: Tools) -> list[Message]:
        """The messages as the template takes them, one for each that is given. Raises TemplateFailure."""
        found = []
        has_calls = False
        for message in messages:
            if message["role"] not in (USER, ASSISTANT):
                message = message | {"role": self.role_for(message["role"]) or message["role"]}
            if len(message) > 2:
                message = self._with_known_keys(message)
                has_calls = has_calls or "tool_calls" in message
            found.append(message)
        if has_calls:
            found = _with_calls(found, tools, self._call_form)
        return list(map(_with_parts, found)) if self._takes_parts else found

    def _with_known_keys(self, message: Message) -> Message:
        """Templates look for reasoning, and for a remark beside a call, under different names."""
        message = dict(message)
        message.pop("tool_responses", None)  # Gemma would write these inside the assistant's turn.
        given = [message[key] for key in REASONING_KEYS if isinstance(message.get(key), str)]
        if given:
            reasoning = next(filter(None, given), "")
            message |= {key: message.get(key) or reasoning for key in REASONING_KEYS}
        if "tool_calls" in message and "tool_plan" in self._template.words:
            message.setdefault("tool_plan", message["content"])
        return message

    def _rendering(self, messages: list[Message], tools: Tools) -> str:
        """What the template writes for a probe, or nothing if it refuses that."""
        if self._takes_parts:
            messages = list(map(_with_parts, messages))
        with suppress(TemplateFailure):
            return self._template.run(messages, tools, probes.LIMIT).text
        return ""

    def _role_for(self, role: str) -> str | None:
        """The name under which the template writes a role, or None if it cannot."""
        return next((name for name in (role, *_SYNONYMS.get(role, ())) if self._writes(name)), None)

    def _writes(self, role: str) -> bool:
        own = Shape(role)
        for shapes in ((own, *EXCHANGE), (*EXCHANGE, own, ANSWER), (QUESTION, CALL, own, ANSWER)):
            messages = probes.messages(shapes)
            tools = self._usual_tools
            if CALL in shapes:
                messages = _with_calls(messages, None, self._call_form)
                tools = probes.TOOLS
            text = self._rendering(messages, tools)
            # A template's last branch may take any role for the assistant's, so the role must be known or written.
            is_named = role in (SYSTEM, TOOL) or role in self._template.words or role in text.lower()
            if is_named and probes.text(shapes.index(own)) in text:
                return True
        return False

    @cached_property
    def _call_form(self) -> CallForm:
        def rendering(form: CallForm, shapes: Sequence[Shape] = WITH_CALL[:2]) -> str:
            text = self._rendering(_with_calls(probes.messages(shapes), None, form), probes.TOOLS)
            # A template that needs a string would write an object as Python spells it.
            return "" if f"{{'{probes.ARGUMENT}'" in text else text

        as_object, as_string = (rendering(CallForm(kind, "short")) for kind in ("object", "string"))
        if as_object == as_string:
            form = CallForm("either", "as given")
        else:
            form = CallForm("object" if as_object else "string", "as given")
        with_ids = form._replace(ids="filled in")
        if as_object + as_string and not rendering(with_ids):
            return form._replace(ids="short")
        # Some templates need ids only to match results with calls. Ids are made up for those, but not for a template
        # that writes them into the text.
        needs_ids = not rendering(form) or "call_0" not in rendering(with_ids, WITH_CALL)
        return with_ids if "tool_call_id" in self._template.words and needs_ids else form


def _with_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _is_function(tool: dict[str, Any]) -> bool:
    """Whether a tool is a function with a name, unlike those built into a service."""
    return isinstance(function_of(tool).get("name"), str)


def _wrapped(given: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call in OpenAI's wrapper, with this function. A bare one's id and type belong to the wrapper."""
    if function_of(given) is not given:
        outer = {key: value for key, value in given.items() if value is not None}
        return (outer if "type" in outer else {"type": "function"} | outer) | {"function": function}
    inner = {key: value for key, value in function.items() if key not in ("id", "type")}
    outer = {"id": given["id"]} if given.get("id") is not None else {}
    return outer | {"type": "function", "function": inner}


def _without_padding(schema: Any) -> Any:
    """A tool's schema without the nulls that a table gave it for other tools' keys."""
    if isinstance(schema, dict):
        kept = (key for key, value in schema.items() if value is not None or key in ("default", "const"))
        return {key: _without_padding(schema[key]) for key in kept}
    return list(map(_without_padding, schema)) if isinstance(schema, list) else schema


def _with_calls(messages: list[Message], tools: Tools, form: CallForm) -> list[Message]:
    found = []
    for message in messages:
        if "tool_calls" in message:
            message = message | {"tool_calls": [_call(call, tools, form) for call in message["tool_calls"]]}
        found.append(message)
    return found if form.ids == "as given" else list(_with_ids(found, is_short=form.ids == "short"))


def _call(call: dict[str, Any], tools: Tools, form: CallForm) -> dict[str, Any]:
    function = dict(function_of(call))
    if not isinstance(function.get("name"), str):
        raise TemplateFailure('a tool call has no "name"', _REPAIR)
    if function.get("arguments") is None:
        function["arguments"] = function.pop("parameters", None) or {}
    arguments = function["arguments"]
    if not isinstance(arguments, str):
        arguments = _without_null_arguments(arguments, _required(function["name"], tools))
        function["arguments"] = json.dumps(arguments, ensure_ascii=False) if form.arguments == "string" else arguments
    elif form.arguments == "object":
        try:
            function["arguments"] = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            raise TemplateFailure(f'the arguments of the call of "{function["name"]}" are not JSON', _REPAIR) from None
    return _wrapped(call, function)


def _required(name: str, tools: Tools) -> list[str]:
    """The arguments that a call of this tool must have."""
    for function in map(function_of, tools or ()):
        parameters = function.get("parameters")
        if function.get("name") == name and isinstance(parameters, dict):
            required = parameters.get("required")
            return required if isinstance(required, list) else []
    return []


def _without_null_arguments(value: Any, required: Sequence[str] = ()) -> Any:
    """Remove a tool call's null arguments, unless the tool requires them.

    Parquet and Arrow pad each call with a null for every argument that any other call has.
    """
    if isinstance(value, dict):
        kept = (key for key, item in value.items() if item is not None or key in required)
        return {key: _without_null_arguments(value[key]) for key in kept}
    return list(map(_without_null_arguments, value)) if isinstance(value, list) else value


def _with_ids(messages: list[Message], *, is_short: bool) -> Iterator[Message]:
    """Give each call an id, and each result without one that of the next call that has no result yet."""

    def final(given: object) -> object:
        if is_short and len(str(given)) != 9:
            return xxhash.xxh3_64_hexdigest(str(given).encode())[:9]
        return given

    count = 0
    waiting: list[object] = []
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                # Short ids are trained on. They are derived from the function too, so that they differ from row to row.
                made_up = f"call_{count}{call['function'] if is_short else ''}"
                calls.append(call | {"id": final(call.get("id", made_up))})
                count += 1
            waiting = [call["id"] for call in calls]
            message = message | {"tool_calls": calls}
        elif message["role"] in RESULT_ROLES and "tool_call_id" in message:
            message = message | {"tool_call_id": final(message["tool_call_id"])}
            waiting = [each for each in waiting if each != message["tool_call_id"]]
        elif message["role"] in RESULT_ROLES and waiting:
            message = message | {"tool_call_id": waiting.pop(0)}
        yield message
