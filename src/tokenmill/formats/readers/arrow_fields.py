"""Finding the wanted fields in an Arrow schema, and taking their values out of record batches."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.formats.readers.table_columns import TableNames
from tokenmill.formats.reading import Reading
from tokenmill.schemas.errors import InputError

LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_ABSENT = object()


class WantedFields:
    """The wanted fields that a Parquet or Arrow file has. Making one tells the selector of them and of their types."""

    def __init__(self, reading: Reading, schema: pa.Schema) -> None:
        self._reading = reading
        layout = reading.piece.file.layout
        self._table = TableNames(schema, layout.columns) if layout and layout.columns else None
        self._paths: dict[str, list[str]] = {}
        """The keys that lead from a record to each field, or to the JSON value in which it lies."""
        self._keys_in_json: dict[str, list[str]] = {}
        """For each field that is of Arrow's JSON type, holds it or lies inside it: the keys that lead on from there."""

        selector = reading.selector
        if self._table:
            schema = self._table.schema
        selector.note_fields(_listed_names(schema))
        names = list(selector.wanted)
        if selector.wants_all:
            names = list(dict.fromkeys([*schema.names, *names]))
        for name in names:
            self._find(name, schema)
        # A field counts as present even if it is null in every row. Only the rows tell what a JSON value holds.
        selector.saw(name for name in self._paths if not self._keys_in_json.get(name))
        if self._table:
            selector.saw(filter(self._table.has_field, names))
        selector.flattened = {name for name in self._paths if name not in schema.names}
        selector.holds_json = self.holds_json

    def _find(self, name: str, schema: pa.Schema) -> None:
        keys = [name] if name in schema.names else name.split(".")
        kind = pa.struct(schema)
        path: list[str] = []
        for key in keys:
            if isinstance(kind, pa.JsonType):
                break
            indices = kind.get_all_field_indices(key) if pa.types.is_struct(kind) else []
            if len(indices) > 1:
                raise InputError(f'{self._reading.url} has {len(indices)} columns named "{key}". Rename all but one.')
            if not indices:
                return
            kind = kind.field(indices[0]).type
            path.append(key)
        self._check_holds_text(name, kind)
        self._paths[name] = path
        if _holds_json(kind):
            # The types of such a field come from its values, as those of JSON Lines do.
            self._keys_in_json[name] = keys[len(path) :]
        else:
            self._reading.selector.types[name] = kind

    def _check_holds_text(self, name: str, kind: pa.DataType) -> None:
        source = self._reading.source
        if name not in self._reading.selector.fields:
            return
        is_date_or_decimal = _is_written_by_arrow(kind) and not source.template
        is_nested_value = is_nested(kind) and not (source.as_is or source.conversation_fields)
        if is_date_or_decimal or is_nested_value:
            raise InputError(
                f'{self._reading.url}: "{name}" holds {kind}, not text. Check --text-field or --chat-field.'
            )

    @property
    def holds_json(self) -> bool:
        """Whether any of the fields has values that `decoded` must parse."""
        return bool(self._keys_in_json)

    def stored_paths(self) -> list[list[str]]:
        """The path of each field by the names that the file has."""
        paths = list(self._paths.values())
        return [self._table.stored_path(path) for path in paths] if self._table else paths

    def picked(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """A flat batch of the wanted fields alone, so that nothing else is ever turned into Python objects."""
        flat = batch.select([])
        if self._table and self._paths:
            batch = self._table.renamed(batch)
        for name, (top, *inner) in self._paths.items():
            column = pc.struct_field(batch[top], inner) if inner else batch[top]
            if _is_written_by_arrow(column.type):
                column = column.cast(pa.string())
            flat = flat.append_column(name, column)
        return flat

    def decoded(self, record: dict[str, Any], schema: pa.Schema) -> dict[str, Any]:
        """A record of a picked batch, with its JSON parsed. Raises ValueError or RecursionError if that fails."""
        # Nulls that only fill a struct would become part of a conversation, whereas those in JSON are meant.
        drops_nulls = bool(self._reading.source.conversation_fields)
        values = {}
        for name, value in record.items():
            if name in self._keys_in_json or drops_nulls:
                value = _parsed(value, schema.field(name).type, drops_nulls)
            for key in self._keys_in_json.get(name, ()):
                value = value.get(key, _ABSENT) if isinstance(value, dict) else _ABSENT
            if value is not _ABSENT:
                values[name] = value
        return values


def is_nested(kind: pa.DataType) -> bool:
    """Whether values are nested, other than as lists of token ids.

    Such values are no texts. Unpacking them just to refuse each row could take any amount of memory.
    """
    if isinstance(kind, LIST_TYPES):
        return not (pa.types.is_primitive(kind.value_type) or pa.types.is_null(kind.value_type))
    return bool(pa.types.is_struct(kind) or pa.types.is_map(kind))


def _listed_names(schema: pa.Schema) -> Iterator[str]:
    """The fields to name in an error. A struct is shown as its own fields."""
    for field in schema:
        inner = field.flatten() if pa.types.is_struct(field.type) else [field]
        yield from (each.name for each in inner)


def _is_written_by_arrow(kind: pa.DataType) -> bool:
    """Whether Arrow turns such values into strings. Python's spelling would depend on whether pandas is installed."""
    return bool(pa.types.is_temporal(kind) or pa.types.is_decimal(kind))


def _holds_json(kind: pa.DataType) -> bool:
    """Whether a type is Arrow's JSON or has it at any depth. `datasets` chooses it for values of mixed types."""
    if isinstance(kind, pa.JsonType):
        return True
    return any(_holds_json(kind.field(index).type) for index in range(kind.num_fields))


def _parsed(value: Any, kind: pa.DataType, drops_nulls: bool) -> Any:
    """A value of this type as pyarrow gives it, with each string of JSON in it parsed."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if pa.types.is_struct(kind):
        kept = [field for field in kind if value[field.name] is not None or not drops_nulls]
        return {field.name: _parsed(value[field.name], field.type, drops_nulls) for field in kept}
    if pa.types.is_map(kind):
        return [(key, _parsed(item, kind.item_type, drops_nulls)) for key, item in value]
    if isinstance(kind, LIST_TYPES):
        return [_parsed(item, kind.value_type, drops_nulls) for item in value]
    return value
