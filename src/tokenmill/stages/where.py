"""Where: keep the rows for which an SQL expression holds.

A field of JSON may have another type in each row. Rows are evaluated in groups that agree in their values' types, so
that a row's result never depends on the others of its batch.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Self

import pyarrow as pa

from tokenmill.formats.batching import place_of
from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.reasons import DropReason
from tokenmill.schemas.source import Source
from tokenmill.stages.expression import Expression, Variable, connect, parse
from tokenmill.stages.records import TEXT, Typing, by_typing, declared_types, open_rows
from tokenmill.stages.stage import Stage

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_NUMBER = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)")
# With the spellings of a missing number by pandas, R and database dumps.
_CONSTANTS = {"true": True, "false": False} | dict.fromkeys(("", "nan", "na", "n/a", "null", "\\n"))
_NOT_TEXT = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|DOUBLE|FLOAT|DECIMAL\(.*\)|BOOLEAN")
_KINDS = {str: "text", int: "a number", float: "a number", bool: "true or false", list: "a list", dict: "an object"}


class _Refusal(Exception):
    """The expression cannot be evaluated for some of the rows."""


class Where(Stage, frozen=True, kw_only=True):
    sources: dict[str, tuple[Source, Expression]]
    """Each source that has an expression, by its name."""

    reasons = (DropReason("filtered", "does not meet the condition of --where", deliberate=True),)

    @classmethod
    def for_sources(cls, sources: Iterable[Source]) -> Self:
        """Raises UsageError for an expression that is not valid."""
        return cls(sources={each.name: (each.reading_only(), parse(each.where)) for each in sources if each.where})

    def optional_columns(self, source: Source) -> tuple[str, ...]:
        variables = self.sources[source.name][1].variables if source.name in self.sources else ()
        return tuple(each.field for each in variables if not _is_the_text(each, source))

    def apply(self, batch: TextBatch) -> TextBatch:
        if batch.origin.source not in self.sources:
            return batch
        source, expression = self.sources[batch.origin.source]
        failing: list[int] = []
        for typing, rows in by_typing(batch, open_rows(batch, source)):
            failing += _Evaluation(batch, source, expression, typing, rows).failing()
        return batch.drop(sorted(failing), self.reasons[0].name)


def _is_the_text(variable: Variable, source: Source) -> bool:
    is_plain = not (source.template or source.source_tokenizer or variable.steps)
    return (variable.field, variable.steps) == (TEXT, ()) or (is_plain and variable.field == source.text_field)


class _Evaluation:
    """An expression on some rows of a batch, whose files declare the same types."""

    def __init__(
        self, batch: TextBatch, source: Source, expression: Expression, typing: Typing, rows: list[int]
    ) -> None:
        self._batch, self._source, self._expression, self._rows = batch, source, expression, rows
        self._types = [_declared(each, typing) for each in expression.variables]
        self._values = [
            None if _is_the_text(each, source) else _values(each, batch.columns[each.field], rows, typing)
            for each in expression.variables
        ]

    def failing(self) -> list[int]:
        """The rows for which the expression is false or null. Raises InputError for one where it is an error."""
        kinds = [list(map(_kind, values)) for values in self._values if values and not _is_of_one_kind(values)]
        groups: dict[object, list[int]] = {} if kinds else {(): list(range(len(self._rows)))}
        for index, key in enumerate(zip(*kinds, strict=True)):
            groups.setdefault(key, []).append(index)
        return [row for indices in groups.values() for row in self._failing(indices)]

    def _failing(self, indices: list[int]) -> list[int]:
        try:
            holds = _evaluate(self._expression, self._table(indices))
        except (_Refusal, pa.ArrowException, OverflowError, TypeError) as error:
            if len(indices) == 1:
                raise self._error(indices[0], error) from None
            # Halving finds the row to name.
            return self._failing(indices[: len(indices) // 2]) + self._failing(indices[len(indices) // 2 :])
        return [self._rows[index] for index, kept in zip(indices, holds, strict=True) if not kept]

    def _table(self, indices: list[int]) -> pa.Table:
        columns, texts = {"row": pa.nulls(len(indices))}, None
        batch, rows = self._batch, [self._rows[index] for index in indices]
        for at, (variable, values) in enumerate(zip(self._expression.variables, self._values, strict=True)):
            if values is not None:
                column = _array([values[index] for index in indices], self._types[at])
            elif variable.measure:
                measured = batch.texts if variable.measure == "length" else batch.utf8
                column = pa.array([len(measured[row]) or None for row in rows], pa.int64())
            else:
                column = texts = texts or pa.array([batch.utf8[row] or None for row in rows], pa.large_string())
            columns[f"v{at}"] = column
        return pa.table(columns)

    def _error(self, index: int, error: Exception) -> InputError:
        fields = dict.fromkeys(
            f"{variable} is {'text' if values is None else _described(values[index])}"
            for variable, values in zip(self._expression.variables, self._values, strict=True)
        )
        cause = str(error).split("\n")[0].split(" Error: ", 1)[-1][:300].rstrip(".")
        cause = re.sub(r"(?<=column )v(\d+)\b", lambda name: str(self._expression.variables[int(name[1])]), cause)
        return InputError(
            f'{place_of(self._batch, self._rows[index], self._source)}: --where "{self._expression.written[:200]}" '
            f"fails: {cause}. In this row, {', '.join(fields) or 'it reads no field'}. "
            "To convert a value, write TRY_CAST(field AS DOUBLE) or CAST(field AS TEXT)."
        )


def _described(value: Any) -> str:
    shown = "" if isinstance(value, list | dict) else f" ({value!r:.40})"
    return "null" if value is None else _KINDS.get(type(value), type(value).__name__) + shown


@lru_cache(1024)
def _check_types(operand_types: str, schema: pa.Schema) -> None:
    nulls = pa.Table.from_arrays([pa.nulls(1, field.type) for field in schema], schema=schema)
    with connect() as connection:
        (result,), *comparisons = connection.from_arrow(nulls).select(operand_types).fetchall()[0]
    # DuckDB would convert one side of an equality, and so find that '3.4' = 3.
    for types in comparisons:
        if "VARCHAR" in types and (other := next(filter(_NOT_TEXT.fullmatch, types), None)):
            raise _Refusal(f"it compares text with {'true or false' if other == 'BOOLEAN' else 'a number'}")
    if result not in ("BOOLEAN", '"NULL"'):
        raise _Refusal(f"its result is {result}, not true or false")


def _evaluate(expression: Expression, table: pa.Table) -> list[bool | None]:
    import duckdb

    try:
        _check_types(expression.operand_types, table.schema)
        with connect() as connection:
            holds: list[bool | None] = (
                connection.from_arrow(table).select(expression.sql).to_arrow_table()[0].to_pylist()
            )
    except duckdb.Error as error:
        raise _Refusal(error) from None
    return holds


def _declared(variable: Variable, typing: Typing) -> pa.DataType | None:
    """The variable's type in its file, with None where it has none."""
    kind = declared_types(typing).get(variable.field)
    for step in variable.steps:
        if isinstance(kind, pa.StructType):
            kind = kind.field(step).type if step in kind.names else None
        else:
            kind = getattr(kind, "item_type", getattr(kind, "value_type", None))
    return kind


def _values(variable: Variable, column: list[Any], rows: list[int], typing: Typing) -> Any:
    values = [column[row] for row in rows]
    for step in variable.steps:
        values = [_inside(value, step) for value in values]
    if typing is None:
        return values if variable.as_text else list(map(_cell, values))
    return values if set(map(type, values)) <= {str, int, bool} else list(map(_simplified, values))


def _inside(value: Any, step: str | int) -> Any:
    """As SQL's value[step], in which positions count from 1."""
    if isinstance(step, int):
        return value[step - (step > 0)] if isinstance(value, list | str) and 0 < abs(step) <= len(value) else None
    if isinstance(value, list):  # A map of Arrow's is a list of pairs.
        return next((pair[1] for pair in value if isinstance(pair, list) and len(pair) == 2 and pair[0] == step), None)
    return value.get(step) if isinstance(value, dict) else None


def _cell(cell: str | None) -> Any:
    """A cell of CSV as the value that it spells."""
    word = (cell or "").strip().lower()
    return (
        int(word)
        if _INTEGER.fullmatch(word)
        else float(word)
        if _NUMBER.fullmatch(word)
        else _CONSTANTS.get(word, cell)
    )


def _simplified(value: Any) -> Any:
    """NaN becomes null, as DuckDB puts it above every number. Objects lose their fields, which `_inside` reaches."""
    if isinstance(value, list):
        return list(map(_simplified, value))
    return {"object": True} if isinstance(value, dict) else value if value == value else None


def _kind(value: Any) -> object:
    if type(value) is list:
        return frozenset(map(_kind, value))
    return "unsigned" if type(value) is int and value >= 1 << 63 else type(value)


def _is_of_one_kind(values: list[Any]) -> bool:
    types = set(map(type, values))
    return len(types) == 1 and list not in types and (int not in types or max(values) < 1 << 63)


def _array(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    array = pa.array(values, pa.uint64() if _kind(values[0]) == "unsigned" else None)
    # Readers give dates and decimals as text, and 0.7 as a float32 is less than 0.7 as a float64.
    checks = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_decimal, pa.types.is_float32)
    return array.cast(kind) if kind is not None and any(check(kind) for check in checks) else array
