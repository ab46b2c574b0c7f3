"""The `fields` column of a documents table: its type, and how the types of several batches or versions become one."""

from collections.abc import Iterable
from functools import reduce

import pyarrow as pa

from tokenmill.schemas.errors import DatasetError, InputError

FIELDS = "fields"
# An object whose keys are data, such as counts of words, would make a column for each key that any row has.
MAX_KEYS = 1000
# Arrow stores no type that is nested more than 64 deep, and the tables that hold the fields take some of those levels.
MAX_DEPTH = 60


def encode_type(kind: pa.DataType) -> bytes:
    """A struct type, as the manifest stores it."""
    return bytes(pa.schema(kind.fields).serialize())


def decode_type(data: bytes) -> pa.DataType:
    """The reverse of `encode_type`. Raises DatasetError for anything else."""
    try:
        return pa.struct(list(pa.ipc.read_schema(pa.py_buffer(data))))
    except (pa.ArrowException, OSError) as error:
        raise DatasetError(f"the manifest's fields_schema is not an Arrow schema: {error}") from None


def only_fields(kind: pa.DataType, names: Iterable[str]) -> pa.DataType:
    """A struct type with those of these fields that it has."""
    return pa.struct([kind.field(name) for name in names if name in kind.names])


def check_keys(count: int, name: str) -> None:
    """Raise InputError if the objects in a field have too many different keys."""
    if count > MAX_KEYS:
        raise InputError(
            f'the objects in the kept field "{name}" have more than the limit of {MAX_KEYS:,} different keys. '
            f"Keep some of them by name, as in {name}.KEY."
        )


def check_depth(depth: int, name: str) -> None:
    """Raise InputError if a field has lists or objects inside each other to more levels than can be stored."""
    if depth > MAX_DEPTH:
        raise InputError(
            f'the kept field "{name}" is nested more deeply than the limit of {MAX_DEPTH} levels. '
            f"Keep a part of it by name, as in {name}.KEY, or leave it out."
        )


def depth_of(kind: pa.DataType) -> int:
    """To how many levels a type has lists and structs inside each other."""
    depth = 0
    level = [kind]
    while level := [each.field(index).type for each in level for index in range(each.num_fields)]:
        depth += 1
    return depth


def common_type(kinds: Iterable[pa.DataType], name: str = "") -> pa.DataType:
    """The type that holds the values of all these, whatever their order. Raises InputError if there is none."""
    return reduce(lambda left, right: _common(left, right, name), kinds, pa.null())


def _common(left: pa.DataType, right: pa.DataType, name: str) -> pa.DataType:
    if left == pa.null():
        return right
    if right in (pa.null(), left):
        return left
    if pa.types.is_struct(left) and pa.types.is_struct(right):
        return _common_struct(left, right, name)
    if pa.types.is_list(left) and pa.types.is_list(right):
        return pa.list_(_common(left.value_type, right.value_type, name))
    if pa.types.is_integer(left) and pa.types.is_integer(right):
        # JSON's numbers are int64 until one is too large for that, as half of all 64-bit hashes are.
        return pa.uint64() if pa.uint64() in (left, right) else pa.int64()
    if all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in (left, right)):
        return pa.float64()
    try:
        schemas = [pa.schema([(name, kind)]) for kind in (left, right)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        one, other = sorted(f"{kind!s:.80}" for kind in (left, right))
        raise InputError(
            f'the kept field "{name}" is {one} in some rows and {other} in others, and a column has one type. '
            "Make them agree, or leave the field out."
        ) from None


def _common_struct(left: pa.DataType, right: pa.DataType, name: str) -> pa.DataType:
    """A struct with the keys of both, sorted."""
    in_left = {field.name: field.type for field in left}
    in_right = {field.name: field.type for field in right}
    keys = sorted(in_left | in_right)
    check_keys(len(keys), name)
    fields = []
    for key in keys:
        inner_name = f"{name}.{key}" if name else key
        fields.append((key, _common(in_left.get(key, pa.null()), in_right.get(key, pa.null()), inner_name)))
    return pa.struct(fields)


def with_fields(table: pa.Table, kind: pa.DataType | None) -> pa.Table:
    """The table with a `fields` column of this type, if there is one. What the table lacks of it is null."""
    if kind is None:
        return table
    if FIELDS not in table.column_names:
        return table.append_column(FIELDS, pa.repeat(pa.scalar({}, kind), len(table)))
    return table.set_column(table.column_names.index(FIELDS), FIELDS, converted(table[FIELDS], kind))


def converted(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """The values as a type from `common_type`. Raises InputError for a value that would change."""
    try:
        return values if values.type == kind else values.cast(kind)
    except pa.ArrowException as error:
        raise InputError(f"a value of a kept field does not fit the type that the others need: {error}.") from None


def concat_with_fields(tables: list[pa.Table]) -> pa.Table:
    """Join tables whose `fields` columns differ in type, or are absent from some."""
    kinds = [table[FIELDS].type for table in tables if FIELDS in table.column_names]
    kind = common_type(kinds) if kinds else None
    return pa.concat_tables([with_fields(table, kind) for table in tables])
