"""Reading a table that a manifest lists, checked against its checksum and its schema."""

import pyarrow as pa

from tokenmill.schemas.errors import DatasetError, InputError
from tokenmill.schemas.exclusions import Exclusions
from tokenmill.schemas.fields import FIELDS, with_fields
from tokenmill.schemas.listed_file import File
from tokenmill.schemas.manifest import Manifest, Shard
from tokenmill.schemas.tables import (
    DOCUMENTS,
    DROPPED,
    EXCLUSIONS,
    IDENTITY,
    WORD_COUNT,
    by_identity,
    parse_parquet,
    with_lost_bytes,
)
from tokenmill.storage.dataset.versions import read_listed
from tokenmill.storage.urls import join


def read_listed_table(root: str, file: File, schema: pa.Schema, *columns: str) -> pa.Table:
    """These columns, or all of the schema's, and those that only some datasets' shards have.

    Columns that a later release adds are left out.
    """
    wanted = pa.schema(map(schema.field, columns or schema.names))
    try:
        optional = [IDENTITY, WORD_COUNT] if "start" in schema.names else []
        table = parse_parquet(read_listed(root, file), [*wanted.names, *(field.name for field in optional)])
        wanted = pa.schema([*wanted, *(field for field in optional if field.name in table.column_names)])
        # A refresh may have added kept fields since the table was written, or widened their types.
        table = with_fields(table, wanted.field(FIELDS).type if FIELDS in wanted.names else None)
        if schema is DROPPED and "id" not in table.column_names:
            table = table.append_column(DROPPED.field("id"), pa.nulls(len(table), pa.string()))
        return (with_lost_bytes(table) if "lost_bytes" in wanted.names else table).select(wanted.names).cast(wanted)
    except (pa.ArrowException, OSError, KeyError, InputError) as error:
        raise DatasetError(f"{join(root, file.path)} is not the table that it is listed as: {error}") from None


def read_identified(root: str, shard: Shard, *columns: str) -> pa.Table:
    """These columns of a shard's table, and the `hash` by which the ledger knows each document."""
    return by_identity(read_listed_table(root, shard.files.documents, DOCUMENTS, *dict.fromkeys((*columns, "hash"))))


def read_exclusions(root: str, manifest: Manifest) -> Exclusions:
    """What takedowns keep out of a version."""
    file = manifest.ledger.exclusions
    return Exclusions(read_listed_table(root, file, EXCLUSIONS)) if file else Exclusions()
