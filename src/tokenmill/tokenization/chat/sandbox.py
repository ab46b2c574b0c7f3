"""Runs a chat template as transformers does, and traces which message each stretch of its output is written for.

A template is a stranger's code. Jinja's sandbox keeps it from Python's internals, but not from looping or from making
huge strings, so compile and run one only through `bounded.call`.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from tokenmill.schemas.conversation import Message
from tokenmill.tokenization.chat.failures import TemplateFailure

CLOCK = datetime(2025, 1, 1)
_TRACE = "_tokenmill_trace"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_verdicts: dict[tuple[type, str], bool] = {}


class Stretch(NamedTuple):
    message: int
    """The message's index, or -1 outside any."""
    start: int
    stop: int


class Output(NamedTuple):
    text: str
    by_message: list[Stretch]
    """What was written while a loop was at each message."""
    generated: list[Stretch]
    """What was written inside {% generation %} tags."""


class _Trace:
    """The state of one run. The hooks in the template call its methods."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self.chunks: list[str] = []
        self._indices = {id(message): index for index, message in enumerate(messages)}
        self._loop = -1
        """The number of the loop that is at a message, or -1."""
        self._message = -1
        self._start = 0
        self._generation_start = 0
        # These count chunks, not characters.
        self.by_message: list[tuple[int, int, int]] = []
        self.generated: list[tuple[int, int, int]] = []

    def enter(self, loop: int, item: object) -> None:
        """The outermost loop over messages decides. One inside it only looks at other messages."""
        if self._loop == loop:
            self.leave(loop)
        if self._loop < 0 and id(item) in self._indices:
            self._loop = loop
            self._message = self._indices[id(item)]
            self._start = len(self.chunks)

    def leave(self, loop: int) -> None:
        if self._loop == loop:
            if len(self.chunks) > self._start:
                self.by_message.append((self._message, self._start, len(self.chunks)))
            self._loop = self._message = -1

    def begin_generation(self) -> None:
        self._generation_start = len(self.chunks)

    def end_generation(self) -> None:
        self.generated.append((self._message, self._generation_start, len(self.chunks)))


def _hook(method: str, *arguments: nodes.Expr) -> nodes.Expr:
    """A call of a method of the trace. As a filter, it needs none of the sandbox's slow checks."""
    return nodes.Filter(nodes.Name(_TRACE, "load"), f"{_TRACE}.{method}", list(arguments), [], None, None)


def _statement(method: str, *arguments: nodes.Expr) -> nodes.Stmt:
    return nodes.ExprStmt(_hook(method, *arguments))


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_statement("begin_generation"), *body, _statement("end_generation")]).set_lineno(line)


class _AddHooks(NodeTransformer):
    def __init__(self) -> None:
        self._loops = 0

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self.generic_visit(node)
        self._loops += 1
        target = node.target.name if isinstance(node.target, nodes.Name) else _TRACE
        node.body.insert(0, _statement("enter", nodes.Const(self._loops), nodes.Name(target, "load")))
        return [node, _statement("leave", nodes.Const(self._loops))]


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja finds `message.role` only after an exception, which takes a third of a template's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja's verdict depends only on the type and the name, and takes a dozen slow tests to reach.
        key = (type(obj), attr)
        if key not in _verdicts:
            _verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return _verdicts[key]


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape HTML, and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: object) -> NoReturn:
    raise TemplateFailure(f"the chat template refuses it: {str(reason)[:300].rstrip('.')}")


def _environment() -> _Environment:
    extensions = [_Generation, "jinja2.ext.loopcontrols"]
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    filters = environment.filters
    for method in ("enter", "leave", "begin_generation", "end_generation"):
        filters[f"{_TRACE}.{method}"] = getattr(_Trace, method)
    filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_refuse, strftime_now=CLOCK.strftime)
    # A dataset must come out the same every time.
    del filters["random"], environment.globals["lipsum"]
    return environment


def _words_of(tree: nodes.Template) -> frozenset[str]:
    strings = (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
    return frozenset([*strings, *(node.attr for node in tree.find_all(nodes.Getattr))])


class Template:
    """A compiled chat template.

    Args:
        source: Its text.
        variables: Those that every run gets, such as `bos_token`.

    Raises:
        TemplateFailure: It is not valid Jinja.
    """

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        environment = _environment()
        try:
            tree = environment.parse(source)
            if _TRACE in source:
                raise TemplateFailure(f"the chat template uses the reserved name {_TRACE}")
            self.has_generation_tags = any(each.name.endswith("_generation") for each in tree.find_all(nodes.Filter))
            self.words = _words_of(tree)
            """The strings and the attributes' names that it holds, among which are the keys and roles that it knows."""
            hooked = _AddHooks().visit(tree).set_lineno(1).set_environment(environment)
            self.names = frozenset(meta.find_undeclared_variables(hooked)) - {_TRACE}
            """The variables that it reads."""
            self._template = environment.from_string(hooked)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            line = f" (line {error.lineno})" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise TemplateFailure(
                f"the chat template is not valid Jinja: {str(error).rstrip('.')}{line}",
                "Repair it, or give another with --chat-template.",
            ) from None
        self._variables = {**environment.globals, "documents": None, **variables}
        # Each run gets the globals among its variables, which is much faster than Jinja's chain of mappings.
        self._template.globals = {}

    def run(
        self,
        messages: Sequence[Message],
        tools: Any,
        limit: int,
        variables: Mapping[str, Any] | None = None,
        *,
        prompt: bool = False,
    ) -> Output:
        """Render messages to at most `limit` characters. With `prompt`, the header of the next turn follows them.

        Raises:
            TemplateFailure: The template fails, refuses the messages, or passes a limit.
        """
        trace = _Trace(messages)
        size = 0
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt, _TRACE: trace}
        try:
            for chunk in self._template.generate({**self._variables, **(variables or {}), **given}):
                trace.chunks.append(chunk)
                size += len(chunk)
                if size > limit:
                    raise TemplateFailure(
                        f"the chat template makes more text than the limit of {limit:,} characters",
                        "Raise --max-document-bytes.",
                    )
        except (TemplateFailure, MemoryError):
            raise
        except Exception as error:  # A template can raise whatever Python can.
            cause = f"{type(error).__name__}: {str(error)[:300].rstrip('.')}"
            raise TemplateFailure(f"the chat template fails on it with {cause}") from None
        places = [0, *accumulate(map(len, trace.chunks))]
        by_message = [Stretch(message, places[start], places[stop]) for message, start, stop in trace.by_message]
        generated = [Stretch(message, places[start], places[stop]) for message, start, stop in trace.generated]
        return Output("".join(trace.chunks), by_message, generated)
