"""Fields that are only in the names of folders, as Hive, Spark, pyarrow and DuckDB write them: `lang=en/`."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from tokenmill.schemas.layout import Layout, PartitionValue

_NULL = "__HIVE_DEFAULT_PARTITION__"
# Only a number that can be written back in the same way is taken for one, so that 007 stays as it is.
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,8})\.[0-9]{0,5}[1-9]|-?(0|[1-9][0-9]{0,8})\.0")


def layouts(folders: Iterable[str]) -> dict[str, Layout]:
    """The fields of each of a source's folders that has any. A field has one type in all of them."""
    written = {folder: _written_fields(folder) for folder in folders if "=" in folder}
    spellings: dict[str, set[str]] = {}
    for fields in written.values():
        for name, value in fields.items():
            spellings.setdefault(name, set()).add(value)
    values = {name: _typed(own) for name, own in spellings.items()}
    return {
        folder: Layout(partition=tuple((name, values[name][value]) for name, value in fields.items()))
        for folder, fields in written.items()
        if fields
    }


def _written_fields(folder: str) -> dict[str, str]:
    fields = {}
    for segment in folder.split("/"):
        name, equals, value = segment.partition("=")
        if name and equals:
            fields[unquote(name)] = unquote(value)
    return fields


def _typed(spellings: set[str]) -> dict[str, PartitionValue]:
    """The value that each spelling stands for, in the one type that holds them all."""
    given = spellings - {_NULL}
    values: dict[str, PartitionValue]
    if all(map(_WHOLE_NUMBER.fullmatch, given)):
        values = {spelling: int(spelling) for spelling in given}
    elif all(map(_DECIMAL.fullmatch, given)):
        values = {spelling: float(spelling) for spelling in given}
    elif given <= {"true", "false"}:
        values = {spelling: spelling == "true" for spelling in given}
    else:
        values = {spelling: spelling for spelling in given}
    return values | {_NULL: None}
