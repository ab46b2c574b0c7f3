"""Parse the SQL of `where` with DuckDB, and allow only what depends on nothing but the row.

What runs is never the user's string: it is written anew from the checked tree, with a variable in place of each field.
"""

import json
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import msgspec

from tokenmill.schemas.errors import UsageError, listed, suggestion

TEXT = "text"
"""The name under which an expression and a function see the document's text."""
MAX_CHARACTERS = 100_000

# Each of these gives one result for one row's values, of about their size. They are grouped by what they take and give.
_TEXT_TO_TEXT = """lower upper lcase ucase trim ltrim rtrim substring substr left right replace concat concat_ws ||
    split_part regexp_extract regexp_replace strip_accents nfc_normalize md5 sha256 json_extract_string ->>"""
_TEXT_TO_OTHER = """length len char_length strlen contains starts_with ends_with prefix suffix strpos position instr
    ~~ !~~ ~~* !~~* ~~~ like_escape not_like_escape ilike_escape not_ilike_escape regexp_matches regexp_full_match
    regexp_extract_all string_split split regexp_split_to_array md5_number_lower"""
_OF_NUMBERS = "+ - * / // % ** ^ abs round floor ceil ceiling trunc sqrt pow power exp ln log log2 log10 sign"
_OF_LISTS = "list_value list_contains list_has_any list_has_all list_min list_max array_length"
_OF_DATES = "year month day date_part"
_CHOICES = "if ifnull nullif least greatest"
FUNCTIONS = frozenset(f"{_TEXT_TO_TEXT} {_TEXT_TO_OTHER} {_OF_NUMBERS} {_OF_LISTS} {_OF_DATES} {_CHOICES}".split())

_COMPARISONS = ("COMPARISON", "BETWEEN", "COMPARE_IN", "COMPARE_NOT_IN")
_TESTS = ("OPERATOR_NOT", "OPERATOR_IS_NULL", "OPERATOR_IS_NOT_NULL")
_EXTRACTIONS = ("ARRAY_EXTRACT", "STRUCT_EXTRACT")
_CLASSES = ("CONSTANT", "COMPARISON", "BETWEEN", "CONJUNCTION", "OPERATOR", "CASE", "CAST", "FUNCTION")
_TEXT_TYPES = ("varchar", "text", "string")
_OTHER_TYPES = "boolean bool int integer bigint double float real decimal numeric date timestamp timestamptz"
_lock = threading.Lock()

Node = dict[str, Any]


class Refusal(Exception):
    """The expression cannot be evaluated for some of the rows."""


class Variable(msgspec.Struct, frozen=True):
    """One use of a field."""

    field: str
    steps: tuple[str | int, ...]
    """The keys and positions that follow it, as in turns[1].role."""
    as_text: bool
    """Whether it is used as text, so that a cell of CSV stays as it is written."""
    measure: str = ""
    """For `text` alone: "length" or "strlen", whose result stands in for it. That saves copying every text."""

    def __str__(self) -> str:
        return self.field + "".join(f"[{step!r}]" for step in self.steps)


class Expression(msgspec.Struct, frozen=True):
    """A checked expression, in which the variables are named v0, v1 and so on."""

    written: str
    sql: str
    variables: tuple[Variable, ...]
    operand_types: str
    """SQL for a list of the result's type, and after it a list of the operands' types for each comparison."""
    typed: frozenset[int]
    """The variables for which the result can tell 2 from 2.0, as a cast to text does."""
    chosen: frozenset[int]
    """The variables whose type another value may be converted to, as in coalesce(a, b), even where they are null."""


@cache
def _database() -> Any:
    import duckdb

    closed = ("enable_external_access", "autoload_known_extensions", "autoinstall_known_extensions")
    database = duckdb.connect(config={"threads": 1} | dict.fromkeys(closed, False))
    # These would otherwise follow each machine's locale.
    database.execute("SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'").fetchall()
    database.execute("SET GLOBAL lock_configuration = true").fetchall()
    return database


def connect() -> Any:
    """A connection for one thread, to a database in memory that can open no file."""
    with _lock:
        return _database().cursor()


def _call(function: str, argument: str) -> str:
    with connect() as connection:
        return str(connection.execute(f"SELECT {function}(?)", [argument]).fetchall()[0][0])


def _tree(expression: str) -> Node:
    tree: Node = json.loads(_call("json_serialize_sql", f"SELECT {expression}"))
    return tree


def _query(tree: Node) -> Node:
    query: Node = tree["statements"][0]["node"]
    return query


def _sql(*nodes: Node) -> str:
    tree = _tree("1")
    _query(tree)["select_list"] = nodes
    return _call("json_deserialize_sql", json.dumps(tree)).removeprefix("SELECT ")


def _filled(template: str, *operands: Node) -> Node:
    """The tree of a call or a cast, with these operands in place of its own."""
    node: Node = _query(_tree(template))["select_list"][0]
    arguments = [{"name": "", "expression": operand} for operand in operands]
    return node | ({"child": operands[0]} if node["class"] == "CAST" else {"arguments": arguments})


@cache
def parse(written: str) -> Expression:
    """Check an expression.

    Raises:
        UsageError: It is not one SQL expression, or it uses something that is not allowed.
    """
    if len(written) > MAX_CHARACTERS:
        raise UsageError(f"--where has {len(written):,} characters, and the limit is {MAX_CHARACTERS:,}.")
    import duckdb

    try:
        root = _only_expression(written)
        checker = _Checker()
        checker.visit(root)
        lists = (
            _filled("list_value(1)", *(_filled("typeof(1)", node) for node in nodes))
            for nodes in ([root], *checker.comparisons)
        )
        uses = list(_uses(root, is_typed=False, is_chosen=False))
        return Expression(
            written=written,
            sql=_sql(root),
            variables=tuple(checker.variables),
            operand_types=_sql(*lists),
            typed=frozenset(use.variable for use in uses if use.is_typed),
            chosen=frozenset(use.variable for use in uses if use.is_chosen),
        )
    except UsageError as error:
        raise UsageError(f'--where "{written[:200]}" {error}.') from None
    except duckdb.Error as error:
        raise UsageError(f'--where "{written[:200]}" cannot be used: {str(error)[:300]}') from None
    except RecursionError:
        raise UsageError(f'--where "{written[:200]}" is nested too deeply.') from None


def _only_expression(written: str) -> Node:
    tree = _tree(written)
    if tree["error"] or "\0" in written:
        raise UsageError(f"is not valid SQL: {tree.get('error_message', 'it holds NUL')}")
    query = _query(tree) if len(tree["statements"]) == 1 else {}
    selected: list[Node] = query.get("select_list") or []
    has_other_clauses = query != _query(_tree("1")) | {"select_list": selected}
    if len(selected) != 1 or selected[0].get("alias") or has_other_clauses:
        raise UsageError("must be one expression, as would follow WHERE")
    return selected[0]


def _operands(value: Any) -> list[Node]:
    """The expressions right under a node, wherever in it they stand."""
    items = [item for key, item in value.items() if key != "type_expr"] if isinstance(value, dict) else value
    inner: list[Any] = [item for item in items if isinstance(item, dict | list)]
    return [node for item in inner for node in ([item] if "class" in item else _operands(item))]


def _name(node: Node) -> str:
    """A function's name, or the type of a cast."""
    return str(node.get("function_name") or node.get("type_expr", {}).get("type_name", "")).lower()


def _is_text(node: Node) -> bool:
    if node["class"] == "CONSTANT":
        return bool(node["literal"]["kind"] == "STRING")
    if node["type"] == "OPERATOR_COALESCE" or _name(node) == "list_value":
        return any(map(_is_text, _operands(node)))
    return _name(node) in (*_TEXT_TO_TEXT.split(), *_TEXT_TYPES)


def _path(node: Node) -> tuple[str, tuple[str | int, ...]] | None:
    """The field and the steps into it, if the node is no more than that."""
    if node["class"] == "COLUMN_REF":
        return ".".join(node["column_names"]), ()
    if node["type"] not in _EXTRACTIONS or not (path := _path(node["children"][0])):
        return None
    literal = node["children"][1].get("literal", {})
    if literal.get("kind") not in ("STRING", "INTEGER"):
        return None
    return path[0], (*path[1], literal["text"] if literal["kind"] == "STRING" else int(literal["text"]))


def _variable(node: Node, as_text: bool) -> Variable | None:
    if path := _path(node):
        return Variable(*path, as_text)
    if _name(node) in ("length", "strlen") and list(map(_path, _operands(node))) == [(TEXT, ())]:
        _check(node)
        return Variable(TEXT, (), True, _name(node))
    return None


class _Checker:
    """Walks a tree, refuses what is not on the lists above, and puts variables in place of fields."""

    def __init__(self) -> None:
        self.variables: dict[Variable, int] = {}
        self.comparisons: list[list[Node]] = []

    def visit(self, node: Node, as_text: bool = False) -> None:
        if variable := _variable(node, as_text):
            number = self.variables.setdefault(variable, len(self.variables))
            node.clear()
            node.update({"class": "COLUMN_REF", "type": "COLUMN_REF", "column_names": [f"v{number}"]})
            return
        _check(node)
        name = _name(node)
        operands = _operands(node)
        takes_text = name in (*_TEXT_TO_TEXT.split(), *_TEXT_TO_OTHER.split(), *_TEXT_TYPES, *_OF_DATES.split())
        if name == "contains" and _name(operands[0]) == "list_value":  # This is how x IN [1, 2] is parsed.
            takes_text = False
        # The first operands of these are conditions, whatever the others are.
        is_choice = node["class"] == "CASE" or name == "if"
        passes_on = as_text and (node["type"] == "OPERATOR_COALESCE" or name in _CHOICES.split())
        as_text = takes_text or (not is_choice and (passes_on or any(map(_is_text, operands))))
        for operand in operands:
            self.visit(operand, as_text)
        if node["class"] in _COMPARISONS or node["type"] in _COMPARISONS:
            # One constant of a kind stands for all those of a long list.
            kinds = {each.get("literal", {}).get("kind", at): each for at, each in enumerate(operands)}
            self.comparisons.append(list(kinds.values()))
        if name in _OF_DATES.split() and operands:  # JSON and CSV hold dates as text.
            node["arguments"][-1]["expression"] = _filled("CAST(1 AS TIMESTAMPTZ)", operands[-1])


def _check(node: Node) -> None:
    kind = node["class"]
    name = _name(node)
    if kind not in _CLASSES:
        raise UsageError(f"may use only the row's own fields, and no {kind.lower()}")
    if kind == "FUNCTION" and (name not in FUNCTIONS or len(node["qualified_name"]["path"]) > 1):
        called = ".".join(node["qualified_name"]["path"])
        words = sorted(each for each in FUNCTIONS if each.isidentifier())
        raise UsageError(
            f"calls {called}, which is not one of the functions that it may call.{suggestion(name, words)} "
            f"They are {listed(words, len(words))}"
        )
    if kind == "CAST" and name not in (types := (*_TEXT_TYPES, *_OTHER_TYPES.split())):
        raise UsageError(f"casts to {name}, which is not one of {listed(types, len(types))}")


class _Use(NamedTuple):
    variable: int
    is_typed: bool
    is_chosen: bool


def _uses(node: Node, *, is_typed: bool, is_chosen: bool) -> Iterator[_Use]:
    """Each use of a variable in a checked tree, with what `Expression.typed` and `Expression.chosen` say of it."""
    if node["class"] == "COLUMN_REF":
        yield _Use(int(node["column_names"][0].removeprefix("v")), is_typed, is_chosen)
        return
    name = _name(node)
    operands = _operands(node)
    is_choice = node["class"] == "CASE" or node["type"] == "OPERATOR_COALESCE" or name in _CHOICES.split()
    is_test = node["class"] in _COMPARISONS or node["type"] in (*_COMPARISONS, *_TESTS)
    if is_test or node["class"] == "CONJUNCTION":
        # A test gives true or false whatever its operands' types, but converts more than two of them to one type.
        is_typed = False
        is_chosen = is_test and len(operands) > 2
    elif is_choice or name == "list_value":
        is_typed = is_typed or not is_choice
        is_chosen = True
    elif name in ("+", "-"):
        is_typed = is_typed or _has_decimal(node)
    elif name not in ("abs", "/"):
        is_typed = True
    for operand in operands:
        yield from _uses(operand, is_typed=is_typed, is_chosen=is_chosen)


def _has_decimal(node: Node) -> bool:
    """Whether a node may hold a decimal, with which a sum of whole numbers is exact and one of floats is not."""
    if node["class"] == "CONSTANT":
        return bool(node["literal"]["kind"] != "INTEGER")
    return node["class"] == "CAST" or any(map(_has_decimal, _operands(node)))
