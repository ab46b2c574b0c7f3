"""The files and columns of a Delta table's latest version, as the `deltalake` library reads them from its log.

Only the launcher calls the library. Workers read the table's files as they read any Parquet.
"""

import json
import os
import re
import tempfile
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from tokenmill.formats.tables.folders import unreadable
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.layout import Layout, PartitionValue, TableColumn
from tokenmill.storage import files, urls

LOG = "_delta_log"
# Files with these features read rightly as plain Parquet, once their columns are named and none has a deletion vector.
_KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}
# A table may have the type without a column of it.
_VARIANT_FEATURES = {"variantType", "variantType-preview", "variantShredding", "variantShredding-preview"}
_ABSOLUTE = re.compile(r"/|\w+:/")
_NUMBERED = re.compile(r"\d{20}(?=\.)")


def current_files(root: str) -> dict[str, Layout]:
    """The URL and layout of each file in a table's latest version.

    Raises:
        InputError: The library is not installed, the log is damaged, or the files alone do not give the table's rows.
    """
    try:
        from deltalake import DeltaTable
    except ImportError:
        raise InputError(
            f'{root} is a Delta table. To read it, install tokenmill with its extra `delta`: pip install ".[delta]" '
            "in a clone."
        ) from None
    # The library would reach a bucket with credentials and settings of its own, so it is given a copy of the log.
    with tempfile.TemporaryDirectory() as copy:
        _copy_log(root, copy)
        try:
            table = DeltaTable(copy)
            actions = pa.table(table.get_add_actions())
            fields = json.loads(table.schema().to_json())["fields"]
            metadata = table.metadata()
            features = set(table.protocol().reader_features or ())
        except Exception as error:  # The library's errors have no common base.
            cause = " ".join(str(error).replace(copy, root).split())[:300].rstrip(".")
            raise unreadable(root, f"a Delta table whose log cannot be read ({cause})") from None

    if unknown := features - _KNOWN_FEATURES - _VARIANT_FEATURES:
        raise unreadable(root, f"a Delta table with the feature {min(unknown)}")
    if "deletion_vector" in actions.column_names and actions["deletion_vector"].null_count < len(actions):
        raise unreadable(root, "a Delta table with deletion vectors")
    paths = [unquote(path) for path in actions["path"].to_pylist()]
    if any(map(_ABSOLUTE.match, paths)):
        raise unreadable(root, "a Delta table that lists files in other places")

    mode = metadata.configuration.get("delta.columnMapping.mode", "none")
    columns = _columns([field for field in fields if field["name"] not in metadata.partition_columns], mode)
    partitions = actions["partition"].to_pylist() if metadata.partition_columns and paths else [{}] * len(paths)
    layouts = {}
    for path, partition in zip(paths, partitions, strict=True):
        values = tuple((name, _plain(value)) for name, value in partition.items())
        layouts[urls.join(root, path)] = Layout(values, columns, maps_columns=mode != "none")
    return layouts


def _copy_log(root: str, copy: str) -> None:
    """Copy the files of the log that its latest version needs to a local folder."""
    folder = urls.join(root, LOG)
    names = [entry.url.removeprefix(f"{folder}/") for entry in files.walk(folder, depth=2)]
    first = _checkpoint_version(folder) if "_last_checkpoint" in names else 0
    needed = [name for name in names if not _is_before(name, first) and ".." not in name.split("/")]

    def download(name: str) -> None:
        data = files.read(urls.join(folder, name))
        files.write(os.path.join(copy, LOG, name), data, durable=False)

    files.map_requests(root, download, needed)


def _checkpoint_version(folder: str) -> int:
    """The version of the checkpoint that a log names as its latest, or 0 if that hint cannot be read."""
    try:
        return int(json.loads(files.read(urls.join(folder, "_last_checkpoint")))["version"])
    except (ValueError, KeyError, TypeError):
        return 0


def _is_before(name: str, version: int) -> bool:
    number = _NUMBERED.match(name)
    return number is not None and int(number[0]) < version


def _columns(fields: list[dict[str, Any]], mode: str) -> tuple[TableColumn, ...]:
    """The columns for some fields of a table's schema. `mode` is the table's way of finding a column in a file."""
    columns = []
    for field in fields:
        stored_as = field["name"]
        if mode == "name":
            stored_as = field["metadata"].get("delta.columnMapping.physicalName", stored_as)
        elif mode == "id":
            stored_as = field["metadata"].get("delta.columnMapping.id", stored_as)
        columns.append(TableColumn(field["name"], stored_as, _columns(_inner_fields(field["type"]), mode)))
    return tuple(columns)


def _inner_fields(kind: str | dict[str, Any]) -> list[dict[str, Any]]:
    """The fields of a struct, or of the struct inside lists and maps. Any other type has none."""
    if isinstance(kind, str):
        return []
    if kind["type"] == "struct":
        return list(kind["fields"])
    return _inner_fields(kind["elementType"] if kind["type"] == "array" else kind["valueType"])


def _plain(value: Any) -> PartitionValue:
    """A partition's value. Dates and decimals become strings, as those in a Parquet column do."""
    return value if isinstance(value, str | int | float | None) else str(value)
