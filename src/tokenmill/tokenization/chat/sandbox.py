"""Runs a chat template as transformers does, within limits, and traces which message each stretch is written for.

A template is a stranger's code. Jinja's sandbox keeps it from Python's internals, but not from looping or from making
huge strings. So hooks are added to its syntax tree, which count its steps and measure its values.
"""

import json
import re
import time
from collections.abc import Callable, Mapping, Sequence, Sized
from datetime import datetime
from functools import wraps
from itertools import accumulate
from types import BuiltinMethodType
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tokenmill.schemas.conversation import Message

CLOCK = datetime(2025, 1, 1)
MOST_SECONDS = 10
_MOST_CHARACTERS_MADE = 1 << 30
# The most that one repeat, width or replacement may make. It is checked beforehand, since that could exhaust memory.
_MOST_AT_ONCE = 1 << 26
_TRACE = "_tokenmill_trace"
_WIDTH_TAKERS = ("center", "ljust", "rjust", "zfill", "expandtabs", "batch", "slice", "format", "round", "to_bytes")
_REPEATERS = ("replace", "join", "indent", "wordwrap", "translate")
_DICT_ATTRIBUTES = frozenset(dir(dict))


class TemplateFailure(Exception):
    """The message says why a conversation has no text or no mask."""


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

    def __init__(self, messages: Sequence[Message], limit: int) -> None:
        self.chunks: list[str] = []
        self.limit, self._steps, self._made, self._deadline = limit, 0, 0, 0.0
        # Each value is kept with its size, so that no other gets its id.
        self._sizes: dict[int, tuple[int, object]] = {}
        self._indices = {id(message): index for index, message in enumerate(messages)}
        self._loop, self._message, self._start, self._generation_start = -1, -1, 0, 0
        # These count chunks, not characters.
        self.by_message: list[tuple[int, int, int]] = []
        self.generated: list[tuple[int, int, int]] = []

    def step(self) -> bool:
        self._steps += 1
        if not self._steps % 256:
            self._deadline = self._deadline or time.thread_time() + MOST_SECONDS
            if time.thread_time() > self._deadline:
                raise TemplateFailure(f"the chat template ran for more than the limit of {MOST_SECONDS} seconds")
        return True

    def enter(self, loop: int, item: object) -> None:
        """The outermost loop over messages decides. One inside it only looks at other messages."""
        self.step()
        self.leave(loop)
        if self._loop < 0 and (index := self._indices.get(id(item))) is not None:
            self._loop, self._message, self._start = loop, index, len(self.chunks)

    def leave(self, loop: int) -> None:
        if self._loop == loop:
            if len(self.chunks) > self._start:
                self.by_message.append((self._message, self._start, len(self.chunks)))
            self._loop = self._message = -1

    def begin_generation(self) -> None:
        self._generation_start = len(self.chunks)

    def end_generation(self) -> None:
        self.generated.append((self._message, self._generation_start, len(self.chunks)))

    def measure(self, value: Any) -> Any:
        if isinstance(value, (str, list, tuple, dict)):
            self._made += len(value)
            size = len(value) if isinstance(value, str) else self._size(value)
            if size > self.limit or self._made > _MOST_CHARACTERS_MADE:
                raise _too_large(min(self.limit, _MOST_CHARACTERS_MADE))
        return value

    def _size(self, value: Any) -> int:
        """About how long a value is as text. A small list can hold one large value many times over."""
        if not isinstance(value, (list, tuple, dict)):
            return len(value) + 1 if isinstance(value, str) else 1
        if id(value) not in self._sizes:
            items = (*value, *value.values()) if isinstance(value, dict) else value
            self._sizes[id(value)] = 1 + sum(map(self._size, items)), value
        return self._sizes[id(value)][0]


def _too_large(limit: int) -> TemplateFailure:
    return TemplateFailure(f"the chat template makes more text than the limit of {limit:,} characters")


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
        if node.test:  # A loop's `if` runs for items that never reach its body.
            node.test = nodes.And(_hook("step"), node.test)
        return [node, _statement("leave", nodes.Const(self._loops))]

    def visit_Macro(self, node: nodes.Macro | nodes.CallBlock | nodes.Block) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, _statement("step"))
        return node

    visit_Block = visit_Macro

    def visit_CallBlock(self, node: nodes.CallBlock) -> nodes.Node:
        call = node.call
        self.visit_Macro(node)
        node.call = call  # Jinja needs a bare call here.
        return node

    def visit_Add(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        # In a + b + c only the last sum is measured, which saves most of the cost.
        if isinstance(node, nodes.Add) and isinstance(node.left, nodes.Filter) and node.left.name.endswith(".measure"):
            node.left = node.left.args[0]
        return _hook("measure", node)

    visit_Concat = visit_Call = visit_Mul = visit_Mod = visit_Add

    def visit_List(self, node: nodes.List | nodes.Tuple | nodes.Dict) -> nodes.Node:
        is_fixed = getattr(node, "ctx", "load") != "load" or not node.find(nodes.Name)
        return self.generic_visit(node) if is_fixed else self.visit_Add(node)

    visit_Tuple = visit_Dict = visit_List

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        is_plain = node.node is not None and not node.name.startswith(_TRACE)
        return self.visit_Add(node) if is_plain else self.generic_visit(node)

    def visit_AssignBlock(self, node: nodes.AssignBlock) -> list[nodes.Node]:
        node.body = self.generic_visit(nodes.Scope(node.body)).body  # type: ignore[attr-defined]
        target = node.target
        if isinstance(target, nodes.NSRef):
            return [node, _statement("measure", nodes.Getattr(nodes.Name(target.name, "load"), target.attr, "load"))]
        return [node, _statement("measure", nodes.Name(getattr(target, "name", _TRACE), "load"))]


def _check_growth(name: str, arguments: Sequence[object]) -> None:
    """Refuse a call that could make a huge value out of small ones."""
    numbers = [abs(each) for each in arguments if isinstance(each, int)]
    sizes = [len(each) for each in arguments if isinstance(each, Sized)]
    if name == "format" and isinstance(arguments[0], str):
        numbers = [int(digits[:12]) for digits in re.findall(r"[%:][^\s%{}]*?(\d{8,})", arguments[0])] + (
            numbers if re.search(r"\*|:[^}]*\{", arguments[0]) else []
        )
    if name == "replace" and len(arguments) > 2 and isinstance(arguments[0], str):
        sizes = [arguments[0].count(str(arguments[1])), len(str(arguments[2]))]
    size = max(numbers, default=1)
    if name not in _WIDTH_TAKERS:
        size *= max(sizes[:1], default=1) * max([1, *sizes[1:]])
    if size > _MOST_AT_ONCE:
        raise _too_large(_MOST_AT_ONCE)


def _checking_growth(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        given = (*arguments, *keywords.values())
        _check_growth(name, [each for each in given if not isinstance(each, nodes.EvalContext | jinja2.Environment)])
        return function(*arguments, **keywords)

    return checked


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja finds `message.role` only after an exception, which takes a third of a template's time.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps str.format.
        if isinstance(method, BuiltinMethodType) and method.__name__ in (*_WIDTH_TAKERS, *_REPEATERS):
            given = (value for key, value in keywords.items() if not key.startswith("_"))
            _check_growth(method.__name__, [method.__self__, *arguments, *given])
        return super().call(context, function, *arguments, **keywords)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            _check_growth("format", [left, *(right if isinstance(right, tuple) else [right])])
        elif operator != "%" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > 4096:
                raise TemplateFailure("the chat template makes a number of more than 4,096 bits")
        elif operator == "*":
            _check_growth("repeat", [left, right])
        return super().call_binop(context, operator, left, right)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # Its values, which no hook can measure, could be of any length as text.


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape HTML, and sort the keys."""
    if indent and (indent if isinstance(indent, int) else len(indent)) > 64:
        raise TemplateFailure("the chat template indents JSON by more than 64 characters")
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: object) -> NoReturn:
    raise TemplateFailure(f"the chat template refuses it: {str(reason)[:300].rstrip('.')}")


def _environment() -> _Environment:
    extensions = [_Generation, "jinja2.ext.loopcontrols"]
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    filters = environment.filters
    for name in filters.keys() & {*_WIDTH_TAKERS, *_REPEATERS}:
        filters[name] = _checking_growth(name, filters[name])
    for method in ("step", "enter", "leave", "begin_generation", "end_generation", "measure"):
        filters[f"{_TRACE}.{method}"] = getattr(_Trace, method)
    filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_refuse, strftime_now=CLOCK.strftime, namespace=_Namespace)
    # A dataset must come out the same every time.
    del filters["random"], environment.globals["lipsum"]
    return environment


class Template:
    """A compiled chat template.

    Args:
        source: Its text.
        variables: The special tokens' spellings, by such names as `bos_token`.

    Raises:
        TemplateFailure: It is not valid Jinja.
    """

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        environment = _environment()
        try:
            tree = environment.parse(source)
            if _TRACE in source:
                raise TemplateFailure(f"the chat template uses the reserved name {_TRACE}")
            self.has_generation_tags = any(each.name.endswith("_generation") for each in tree.find_all(nodes.Filter))
            hooked = _AddHooks().visit(tree).set_lineno(1).set_environment(environment)
            self.names = meta.find_undeclared_variables(hooked)
            """The variables that it reads."""
            self._template = environment.from_string(hooked)
        except (jinja2.TemplateSyntaxError, RecursionError, SyntaxError) as error:
            line = f" (line {error.lineno})" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise TemplateFailure(f"the chat template is not valid Jinja: {str(error).rstrip('.')}{line}") from None
        self._variables = {**environment.globals, **variables, "documents": None}

    def run(self, messages: Sequence[Message], tools: Any, limit: int, *, prompt: bool = False) -> Output:
        """Render messages to at most `limit` characters. With `prompt`, the header of the next turn follows them.

        Raises:
            TemplateFailure: The template fails, refuses the messages, or passes a limit.
        """
        trace, size = _Trace(messages, limit), 0
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt, _TRACE: trace}
        try:
            for chunk in self._template.generate(self._variables | given):
                trace.chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    raise _too_large(limit)
        except TemplateFailure:
            raise
        except Exception as error:  # A template can raise whatever Python can.
            cause = f"{type(error).__name__}: {str(error)[:300].rstrip('.')}"
            raise TemplateFailure(f"the chat template fails on it with {cause}") from None
        places = [0, *accumulate(map(len, trace.chunks))]
        by_message, generated = (
            [Stretch(message, places[start], places[stop]) for message, start, stop in stretches]
            for stretches in (trace.by_message, trace.generated)
        )
        return Output("".join(trace.chunks), by_message, generated)
