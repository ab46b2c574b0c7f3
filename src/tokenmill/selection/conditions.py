"""A subset's `--where`, which sees a stored document's kept fields and some columns of its table."""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.batch import RawBatch
from tokenmill.schemas.errors import UsageError, listed, suggestion
from tokenmill.schemas.fields import FIELDS, decode_type
from tokenmill.schemas.manifest import Manifest, Shard
from tokenmill.schemas.plan import InputFile, Origin, Piece
from tokenmill.schemas.source import Source
from tokenmill.schemas.step_columns import Role
from tokenmill.schemas.steps import stored_columns
from tokenmill.stages.clean import Clean
from tokenmill.stages.expression import parse
from tokenmill.stages.where import Where
from tokenmill.storage.dataset.shard_reader import read_documents_table
from tokenmill.storage.urls import join

# If a kept field has one of these names too, a condition says `fields.NAME` or `document.NAME`.
_COLUMNS = ("source", "file", "id", "tokens", "text_bytes")


def _kept_names(manifest: Manifest) -> list[str]:
    return list(decode_type(manifest.fields_schema).names) if manifest.fields_schema else []


def _column_names(manifest: Manifest) -> list[str]:
    return [*_COLUMNS, *(column.name for column in stored_columns(manifest.recipe, Role.RESULT))]


def _qualified_names(manifest: Manifest) -> list[str]:
    kept = [f"fields.{name}" for name in _kept_names(manifest)]
    return [*kept, *(f"document.{name}" for name in _column_names(manifest))]


def has_field(manifest: Manifest, name: str) -> bool:
    """Tell whether the dataset keeps this field, or one that it is a member of."""
    return any(name == each or name.startswith(f"{each}.") for each in _kept_names(manifest))


def field_values(root: str, manifest: Manifest, shard: Shard, name: str) -> pa.Array:
    """Return a kept field of a shard's documents."""
    return _values(read_documents_table(root, shard, manifest.fields_schema), name, _kept_names(manifest))


def check_condition(manifest: Manifest, where: str) -> None:
    """Raise UsageError if the condition is not valid, or names what the dataset does not store."""
    names = [*_kept_names(manifest), *_column_names(manifest)]
    for name in (variable.field for variable in parse(where).variables):
        if name == "text":
            raise UsageError("a subset's --where cannot read the text. Use tokens or text_bytes for its length.")
        if name in _column_names(manifest) and has_field(manifest, name):
            raise UsageError(
                f'"{name}" in --where is ambiguous. Write fields.{name} for the kept field, or document.{name} for '
                "the built-in value."
            )
        if name not in names and not has_field(manifest, name) and name not in _qualified_names(manifest):
            raise UsageError(
                f'the dataset keeps no field "{name}".{suggestion(name, names)} You can use '
                f"{listed(names, 30)}. To keep one more field, run `tokenmill refresh --keep-field`."
            )


def _values(table: pa.Table, name: str, kept: list[str]) -> pa.Array:
    """Return a kept field, a member of one such as meta.url, or a column."""
    holders = [each for each in kept if name == each or name.startswith(f"{each}.")]
    if not holders and name.startswith("fields."):
        return _values(table, name.removeprefix("fields."), kept)
    if not holders:
        return table[name.removeprefix("document.")].combine_chunks()
    holder = max(holders, key=len)
    values = pc.struct_field(table[FIELDS].combine_chunks(), [kept.index(holder)])
    for member in name.removeprefix(holder).split(".")[1:]:
        if not pa.types.is_struct(values.type) or member not in values.type.names:
            raise UsageError(f'the kept field "{holder}" has no member "{member}".')
        values = pc.struct_field(values, [values.type.names.index(member)])
    return values


def failing_documents(root: str, manifest: Manifest, shard: Shard, where: str) -> list[int]:
    """Return the indices of a shard's documents that do not meet a condition.

    The shard's table is presented to the stage of `--where` as a Parquet file that has been read.
    """
    table, kept = read_documents_table(root, shard, manifest.fields_schema), _kept_names(manifest)
    columns = {each.field: _values(table, each.field, kept) for each in parse(where).variables}
    listed_file = shard.files.documents
    url = join(root, listed_file.path)
    file = InputFile(
        source="subset", name=listed_file.path, url=url, size=listed_file.bytes, stamp="", format="parquet"
    )
    batch = RawBatch(
        origin=Origin(unit=0, name="", sequence=0, source=file.source),
        texts=["-"] * len(table),
        ids=[None] * len(table),
        rows=list(range(len(table))),
        columns={
            name: msgspec.msgpack.decode(msgspec.msgpack.encode(each.to_pylist())) for name, each in columns.items()
        },
        files=[(0, 0, file.name)],
        pieces={0: Piece(0, file, 0, file.size)},
        schemas={0: pa.schema({name: each.type for name, each in columns.items()}).serialize().to_pybytes()},
    )
    stage = Where.for_sources([Source(name=file.source, paths=(url,), where=where)])
    return stage.apply(Clean(nul="keep").apply(batch)).dropped["filtered"]
