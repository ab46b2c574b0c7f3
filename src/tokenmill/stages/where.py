"""Where: keep the rows for which an SQL expression holds.

A JSON field may have a different type in each row. Rows are evaluated in groups whose values have the same types, so
that a row's result never depends on the rest of its batch. Each group costs one query. To keep the groups few, nulls
are grouped with a field's other values, and integers with floats, if the expression cannot tell the difference.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable
from types import NoneType
from typing import Any, Self

import pyarrow as pa

from tokenmill.formats.batching import place_of
from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.reasons import DropReason
from tokenmill.schemas.source import Source
from tokenmill.stages.expression import TEXT, Expression, Refusal, Variable, parse
from tokenmill.stages.records import Typing, by_typing, declared_types, open_rows
from tokenmill.stages.stage import Stage
from tokenmill.stages.where_query import evaluate
from tokenmill.tokenization import bounded

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_NUMBER = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)")
# With the spellings of a missing number by pandas, R and database dumps.
_CONSTANTS = {"true": True, "false": False} | dict.fromkeys(("", "nan", "na", "n/a", "null", "\\n"))
# A float holds every whole number up to this size exactly, and so every sum of a few of them.
_SMALL = 1 << 48
_SECONDS_FOR_EACH_BYTE = 5e-6
_KINDS = {str: "text", int: "a number", float: "a number", bool: "true or false", list: "a list", dict: "an object"}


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
        self._batch = batch
        self._source = source
        self._expression = expression
        self._rows = rows
        self._types = [_declared(each, typing) for each in expression.variables]
        self._values = [
            None if _is_the_text(each, source) else _values(each, batch.columns[each.field], rows, typing)
            for each in expression.variables
        ]

    def failing(self) -> list[int]:
        """The rows for which the expression is false or null. Raises InputError for one where it is an error."""
        groups: dict[object, list[int]] = {}
        kinds = self._mixed_kinds()
        if kinds:
            for index, key in enumerate(zip(*kinds, strict=True)):
                groups.setdefault(key, []).append(index)
        else:
            groups[()] = list(range(len(self._rows)))
        return [row for indices in groups.values() for row in self._failing(indices)]

    def _mixed_kinds(self) -> list[list[object]]:
        """For each variable whose values cannot all go in one column, the kind of column that each value goes in."""
        expression = self._expression
        columns = {number: values for number, values in enumerate(self._values) if values is not None}
        has_large = any(map(_has_large_number, columns.values()))
        mixed = []
        for number, values in columns.items():
            if _is_of_one_kind(values):
                continue
            kinds = list(map(_kind, values))
            tells_types = has_large or number in expression.typed or expression.variables[number].as_text
            stand_ins = _stand_ins(Counter(kinds), tells_types=tells_types, is_chosen=number in expression.chosen)
            kinds = [stand_ins.get(kind, kind) for kind in kinds]
            if len(set(kinds)) > 1:
                mixed.append(kinds)
        return mixed

    def _failing(self, indices: list[int]) -> list[int]:
        try:
            table = self._table(indices)
            holds = bounded.call(evaluate, self._expression, table, more_seconds=table.nbytes * _SECONDS_FOR_EACH_BYTE)
        except bounded.OverLimit as error:
            raise InputError(
                f'{place_of(self._batch, self._rows[indices[0]], self._source)}: --where "'
                f'{self._expression.written[:200]}" {error} for the {len(indices):,} rows that start here. '
                "Simplify it, or choose the rows with --apply."
            ) from None
        except (Refusal, pa.ArrowException, OverflowError, TypeError) as error:
            if len(indices) == 1:
                raise self._error(indices[0], error) from None
            # The error must name a row, so the rows are bisected to find one that fails.
            middle = len(indices) // 2
            return self._failing(indices[:middle]) + self._failing(indices[middle:])
        return [self._rows[index] for index, kept in zip(indices, holds, strict=True) if not kept]

    def _table(self, indices: list[int]) -> pa.Table:
        batch = self._batch
        rows = [self._rows[index] for index in indices]
        # An expression without variables still needs a column, which gives the table its length.
        columns = {"row": pa.nulls(len(indices))}
        texts = None
        for number, (variable, values) in enumerate(zip(self._expression.variables, self._values, strict=True)):
            if values is not None:
                column = _array([values[index] for index in indices], self._types[number])
            elif variable.measure:
                measured = batch.texts if variable.measure == "length" else batch.utf8
                column = pa.array([len(measured[row]) or None for row in rows], pa.int64())
            else:
                if texts is None:
                    texts = pa.array([batch.utf8[row] or None for row in rows], pa.large_string())
                column = texts
            columns[f"v{number}"] = column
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
        if not isinstance(value, list | str) or not 0 < abs(step) <= len(value):
            return None
        return value[step - 1] if step > 0 else value[step]
    if isinstance(value, list):  # A map of Arrow's is a list of pairs.
        return next((pair[1] for pair in value if isinstance(pair, list) and len(pair) == 2 and pair[0] == step), None)
    return value.get(step) if isinstance(value, dict) else None


def _cell(cell: str | None) -> Any:
    """A cell of CSV as the value that it spells."""
    word = (cell or "").strip().lower()
    if _INTEGER.fullmatch(word):
        return int(word)
    if _NUMBER.fullmatch(word):
        return float(word)
    return _CONSTANTS.get(word, cell)


def _simplified(value: Any) -> Any:
    """NaN becomes null, as DuckDB puts it above every number. Objects lose their fields, which `_inside` reaches."""
    if isinstance(value, list):
        return list(map(_simplified, value))
    if isinstance(value, dict):
        return {"object": True}
    return None if isinstance(value, float) and math.isnan(value) else value


def _kind(value: Any) -> object:
    if type(value) is list:
        return frozenset(map(_kind, value))
    return "unsigned" if type(value) is int and value >= 1 << 63 else type(value)


def _is_of_one_kind(values: list[Any]) -> bool:
    types = set(map(type, values))
    return len(types) == 1 and list not in types and (int not in types or max(values) < 1 << 63)


def _has_large_number(values: list[Any]) -> bool:
    return any(type(value) is int and not -_SMALL < value < _SMALL for value in values)


def _stand_ins(kinds: Counter[object], *, tells_types: bool, is_chosen: bool) -> dict[object, object]:
    """For each kind of a variable's values that may go in a column of another kind, that kind.

    Args:
        kinds: How many values are of each kind.
        tells_types: Whether a number's type can change the expression's result.
        is_chosen: Whether the type of a null can change that of another value.
    """
    stand_ins: dict[object, object] = {}
    if float in kinds and not tells_types:
        stand_ins[int] = float
    usual = next((kind for kind, _ in kinds.most_common() if kind is not NoneType), NoneType)
    usual = stand_ins.get(usual, usual)
    if usual in (str, bool) or not (tells_types and is_chosen):
        stand_ins[NoneType] = usual
    return stand_ins


def _array(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    first = next((value for value in values if value is not None), None)
    array = pa.array(values, pa.uint64() if _kind(first) == "unsigned" else None)
    # Readers give dates and decimals as text, and 0.7 as a float32 is less than 0.7 as a float64.
    checks = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_decimal, pa.types.is_float32)
    return array.cast(kind) if kind is not None and any(check(kind) for check in checks) else array
