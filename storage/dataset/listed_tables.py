"""Reading a table that a manifest lists, checked against its checksum and its schema."""

import pyarrow as pa

from tokenmill.schemas.errors import DatasetError, InputError
from tokenmill.schemas.exclusions import Exclusions
from tokenmill.schemas.fields import FIELDS, with_fields
from tokenmill.schemas.manifest import File, Manifest
from tokenmill.schemas.tables import DROPPED, EXCLUSIONS, parse_parquet, with_lost_bytes
from tokenmill.storage.dataset.versions import read_listed
from tokenmill.storage.urls import join


def read_listed_table(root: str, file: File, schema: pa.Schema, *columns: str) -> pa.Table:
    """These columns, or all of the schema's. Columns that a later release adds are left out."""
    wanted = pa.schema(map(schema.field, columns or schema.names))
    try:
        table = parse_parquet(read_listed(root, file), wanted.names)
        # A refresh may have added kept fields since the table was written, or widened their types.
        table = with_fields(table, wanted.field(FIELDS).type if FIELDS in wanted.names else None)
        if schema is DROPPED and "id" not in table.column_names:
            table = table.append_column(DROPPED.field("id"), pa.nulls(len(table), pa.string()))
        return (with_lost_bytes(table) if "lost_bytes" in wanted.names else table).select(wanted.names).cast(wanted)
    except (pa.ArrowException, OSError, KeyError, InputError) as error:
        raise DatasetError(f"{join(root, file.path)} is not the table that it is listed as: {error}") from None


def read_exclusions(root: str, manifest: Manifest) -> Exclusions:
    """What takedowns keep out of a version."""
    file = manifest.ledger.exclusions
    return Exclusions(read_listed_table(root, file, EXCLUSIONS)) if file else Exclusions()
