"""Keep fields: gather the fields that are stored with each document, with the types of their files or values."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tokenmill.formats.batching import place_of
from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.fields import check_depth, check_keys, common_type, converted
from tokenmill.schemas.source import Source
from tokenmill.stages.records import by_typing, declared_types
from tokenmill.stages.stage import Stage

_SCALARS = {bool: pa.bool_(), float: pa.float64(), bytes: pa.binary()}
# Types that differ only in their layout, or that Parquet would not give back as they are.
_STORED_AS = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
}


class KeepFields(Stage, frozen=True, kw_only=True):
    sources: dict[str, Source]
    """Each source that keeps fields, by its name."""

    @classmethod
    def for_sources(cls, sources: Iterable[Source]) -> Self:
        return cls(sources={source.name: source.reading_only() for source in sources if source.keep_field})

    def optional_columns(self, source: Source) -> tuple[str, ...]:
        return source.keep_field or ()

    def apply(self, batch: TextBatch) -> TextBatch:
        if not (source := self.sources.get(batch.origin.source)):
            return batch
        # Dropped rows have no say in the type.
        groups = list(by_typing(batch, [row for row, text in enumerate(batch.texts) if text]))
        if not groups:
            return batch
        arrays = [_struct(batch, source, rows, declared_types(typing)) for typing, rows in groups]
        kind = common_type(array.type for array in arrays)
        # For each row of the batch, this is its place among the groups' rows, or -1 if it is dropped.
        order = np.full(len(batch.texts), -1)
        rows = np.concatenate([rows for _, rows in groups])
        order[rows] = np.arange(len(rows))
        joined = pa.concat_arrays([converted(array, kind) for array in arrays])
        return batch.replace(fields=joined.take(pa.array(order, mask=order < 0)))


def _struct(batch: TextBatch, source: Source, rows: list[int], declared: dict[str, pa.DataType]) -> pa.Array:
    names = sorted(source.keep_field or ())
    return pa.StructArray.from_arrays([_column(batch, source, rows, name, declared.get(name)) for name in names], names)


def _column(batch: TextBatch, source: Source, rows: list[int], name: str, declared: pa.DataType | None) -> pa.Array:
    values = [batch.columns[name][row] for row in rows]
    try:
        return _array(values, name, declared)
    except InputError as error:
        # Bisect for the shortest run of first rows that fails. Its last row is the one to name.
        low = 0
        high = len(rows) - 1
        while low < high:
            middle = (low + high) // 2
            try:
                _array(values[: middle + 1], name, declared)
                low = middle + 1
            except InputError:
                high = middle
        raise InputError(f"{place_of(batch, rows[low], source)}: {error}") from None


def _array(values: list[Any], name: str, declared: pa.DataType | None) -> pa.Array:
    try:
        if declared is None:
            check_depth(_depth(values), name)
            kind = _inferred(values, name)
        else:
            kind = _stored(declared)
        if kind.num_fields or kind == pa.null():
            values = [_fitted(value, kind) for value in values]
        return pa.array(values, _as_read(kind)).cast(kind)
    except (pa.ArrowException, OverflowError, RecursionError) as error:
        raise InputError(f'a value of the kept field "{name}" does not fit its column: {error}.') from None


def _depth(values: list[Any]) -> int:
    """To how many levels any of the values has lists and objects inside each other."""
    depth = 0
    while nested := [value for value in values if type(value) in (list, dict)]:
        depth += 1
        values = [inner for value in nested for inner in (value.values() if type(value) is dict else value)]
    return depth


def _inferred(values: list[Any], name: str) -> pa.DataType:
    """The type of values from JSON. pyarrow's own inference goes by the first ones, and reads true as 1.0."""
    kinds = []
    for kind in set(map(type, values)) - {type(None)}:
        own: list[Any] = [value for value in values if type(value) is kind]
        if kind is list:
            kinds.append(pa.list_(_inferred([item for value in own for item in value], name)))
        elif kind is dict:
            by_key = defaultdict(list)
            for key, inner in (item for value in own for item in value.items()):
                by_key[key].append(inner)
            check_keys(len(by_key), name)
            fields = [(key, _inferred(by_key[key], f"{name}.{key}")) for key in sorted(by_key)]
            kinds.append(pa.struct(fields) if fields else pa.null())
        elif kind is int:
            kinds.append(pa.uint64() if max(own) >= 1 << 63 else pa.int64())
        else:
            kinds.append(_SCALARS.get(kind, pa.string()))
    return common_type(kinds, name)


def _stored(kind: pa.DataType) -> pa.DataType:
    """The type in which values of a declared type are stored."""
    if isinstance(kind, pa.BaseExtensionType):
        return pa.string() if kind == pa.uuid() else _stored(kind.storage_type)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _stored(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct(sorted((field.name, _stored(field.type)) for field in kind)) if kind.num_fields else pa.null()
    if pa.types.is_map(kind):  # `datasets` cannot load a map.
        return pa.list_(pa.struct([("key", _stored(kind.key_type)), ("value", _stored(kind.item_type))]))
    if hasattr(kind, "value_type"):
        return pa.list_(_stored(kind.value_type))
    if pa.types.is_timestamp(kind) and kind.unit == "s":
        return pa.timestamp("ms", kind.tz)
    return pa.string() if pa.types.is_time(kind) or pa.types.is_duration(kind) else _STORED_AS.get(kind, kind)


def _as_read(kind: pa.DataType) -> pa.DataType:
    """The type as readers give it, with dates and decimals as text."""
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _as_read(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_as_read(kind.value_type))
    return pa.string() if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) else kind


def _fitted(value: Any, kind: pa.DataType) -> Any:
    """A nested value as pyarrow takes it for `_as_read(kind)`. Parquet has no empty object, so that is null."""
    if value is None or value == {}:
        return None
    if isinstance(kind, pa.ListType):
        return [_fitted(item, kind.value_type) for item in value]
    if isinstance(kind, pa.StructType):
        items = value.items() if isinstance(value, dict) else zip(("key", "value"), value, strict=True)
        return {key: _fitted(inner, kind.field(key).type) for key, inner in items}
    return value if isinstance(value, str | int | float | bytes) else str(value)
