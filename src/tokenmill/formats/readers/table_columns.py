"""Giving the columns of a Parquet file the names that they have in its Delta table now.

A table renames and drops columns without rewriting its files. So a file's column `text` may be one that the table has
dropped, while the table's `text` is stored under another name.
"""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa

from tokenmill.schemas.layout import TableColumn

# The name under which a dropped field is viewed, before it is cut away. No table has such a name.
_DROPPED = "\0dropped "


class _Name(NamedTuple):
    """What a table calls a stored field, and the fields inside it."""

    current: str
    inner: "dict[str, _Name]"


class TableNames:
    """Translates between the names in one file and those of its table.

    Args:
        stored: The file's schema.
        columns: The table's columns.
    """

    def __init__(self, stored: pa.Schema, columns: tuple[TableColumn, ...]) -> None:
        self._columns = columns
        self._names = _matched(stored, columns)
        self.schema = pa.schema(_renamed_type(pa.struct(stored), self._names, keeps_dropped=False).fields)
        """The file's schema as the table sees it."""

    def has_field(self, name: str) -> bool:
        """Whether the table has this field. A file that is older than the field lacks it, and its rows have null."""
        columns = self._columns
        if any(column.name == name for column in columns):
            return True
        for key in name.split("."):
            found = [column for column in columns if column.name == key]
            if not found:
                return False
            columns = found[0].children
        return True

    def stored_path(self, path: list[str]) -> list[str]:
        """The names in the file for a path in `schema`."""
        stored = []
        names = self._names
        for key in path:
            stored.append(next(own for own, name in names.items() if name.current == key))
            names = names[stored[-1]].inner
        return stored

    def renamed(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """A batch of the file with the table's names, and without the fields that the table has dropped."""
        rows = batch.to_struct_array()
        # A view changes the names and copies nothing. A cast then picks fields by their names.
        viewed = rows.view(_renamed_type(rows.type, self._names, keeps_dropped=True))
        return pa.RecordBatch.from_struct_array(viewed.cast(_renamed_type(rows.type, self._names, keeps_dropped=False)))


def _matched(fields: Iterable[pa.Field], columns: tuple[TableColumn, ...]) -> dict[str, _Name]:
    """The current name of each stored field that the table still has. Delta ignores the case of names."""
    by_name = {column.stored_as.casefold(): column for column in columns if isinstance(column.stored_as, str)}
    by_id = {b"%d" % column.stored_as: column for column in columns if isinstance(column.stored_as, int)}
    names = {}
    for field in fields:
        field_id = (field.metadata or {}).get(b"PARQUET:field_id", b"")
        if column := by_id.get(field_id) or by_name.get(field.name.casefold()):
            names[field.name] = _Name(column.name, _matched(_inner_fields(field.type), column.children))
    return names


def _inner_fields(kind: pa.DataType) -> list[pa.Field]:
    """The fields of a struct, or of the struct inside lists and maps. Any other type has none."""
    if pa.types.is_struct(kind):
        return list(kind)
    if pa.types.is_map(kind):
        return _inner_fields(kind.item_type)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return _inner_fields(kind.value_type)
    return []


def _renamed_type(kind: pa.DataType, names: dict[str, _Name], *, keeps_dropped: bool) -> pa.DataType:
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, _renamed_type(kind.item_type, names, keeps_dropped=keeps_dropped))
    if pa.types.is_list(kind):
        return pa.list_(_renamed_type(kind.value_type, names, keeps_dropped=keeps_dropped))
    if pa.types.is_large_list(kind):
        return pa.large_list(_renamed_type(kind.value_type, names, keeps_dropped=keeps_dropped))
    if not pa.types.is_struct(kind):
        return kind
    fields = []
    for field in kind:
        if name := names.get(field.name):
            fields.append(pa.field(name.current, _renamed_type(field.type, name.inner, keeps_dropped=keeps_dropped)))
        elif keeps_dropped:
            fields.append(field.with_name(_DROPPED + field.name))
    return pa.struct(fields)
