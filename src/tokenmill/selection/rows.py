"""What a step of selection can ask about a part's rows, and how it drops some.

Every part has these columns, wherever its rows come from: `source`, `file`, `row`, `id`, `identity`, `tokens`,
`text_bytes`, `exact` and `group`. The functions here answer the questions whose columns only some parts have.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.keys import Array
from tokenmill.schemas.part import Kind, Part
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.step_columns import Role
from tokenmill.schemas.steps import fields_of
from tokenmill.schemas.tables import HASH_TYPE, arrow, chunked, column, overwritten, strings
from tokenmill.stages.registry import STATUSES
from tokenmill.storage.work.parts import rows_of
from tokenmill.storage.work.plans import NO_FILE

_RETURNED = pa.field("returned", pa.bool_())


def file_numbers(part: Part, table: pa.Table) -> Array:
    """Return the place of each row's file in input order."""
    if not part.origin:
        return column(table, "file_number")
    numbers: Array = np.array(part.origin.files or [NO_FILE])[column(table, "piece")]
    return numbers


def row_numbers(table: pa.Table) -> Array:
    """Return each row's place in its file. Texts from a user's own pipeline have none, and get 0."""
    numbers: Array = table["row"].fill_null(0).to_numpy()
    return numbers


def source_numbers(part: Part, table: pa.Table, recipe: Recipe) -> Array:
    """Return the place of each row's source in the recipe. A source that has left the recipe comes after all others."""
    names = [source.name for source in recipe.sources]
    if part.origin:
        return np.full(len(table), names.index(part.origin.source))
    numbers: Array = pc.index_in(table["source"], strings(names)).fill_null(len(names)).to_numpy()
    return numbers


def is_stored(part: Part, table: pa.Table) -> Array:
    """Tell which rows are documents that the parent has in a shard."""
    if "stored_in" in table.column_names:
        stored: Array = table["stored_in"].is_valid().to_numpy()
        return stored
    return np.full(len(table), part.kind == Kind.SHARD)


def has_tokens(part: Part, table: pa.Table) -> Array:
    """Tell which rows were tokenized by this run, and have their tokens in the part's segment."""
    if "has_tokens" in table.column_names:
        return column(table, "has_tokens")
    return np.full(len(table), part.segment is not None)


def variants(table: pa.Table) -> Array:
    """Return each row's variant, which tells conversations with the same identity apart. Other rows have 0."""
    if "variant" not in table.column_names:
        return np.zeros(len(table), np.uint64)
    values: Array = table["variant"].fill_null(0).to_numpy()
    return values


def identities_or_nulls(table: pa.Table) -> pa.ChunkedArray:
    """Return the rows' identities, with null for a row that has no text."""
    has_text = pc.not_equal(table["text_bytes"], 0).fill_null(True)
    return pc.if_else(has_text, table["identity"], pa.scalar(None, HASH_TYPE))


def open_to(status: Array, reason: str) -> Array:
    """Tell which rows may be dropped for this reason: those in train, and those dropped for a later reason.

    Reasons are ordered, and a row is recorded under the first one that applies to it.
    """
    is_open: Array = (status == Status.TRAIN) | (status > STATUSES[reason])
    return is_open


def dropping(part: Part, rows: Array, reason: str, **details: pa.Array) -> Part:
    """Return the part with some rows dropped.

    Args:
        part: The part, which is left as it is.
        rows: The rows' indices, or a mask.
        reason: One of the reasons in `schemas/steps.py`.
        details: A value for each of these rows, for columns of the ledger such as `cause` or `displaced_by`.
    """
    rows = np.flatnonzero(rows) if rows.dtype == bool else rows
    if not len(rows):
        return part
    _, status = rows_of(part)
    status[rows] = STATUSES[reason]
    return noting(replace(part, status=status), rows, **details)


def returning(part: Part, rows: Array) -> Part:
    """Return the part with some rows back in train that an earlier step has dropped."""
    _, status = rows_of(part)
    status[rows] = Status.TRAIN
    return noting(replace(part, status=status), rows, **{_RETURNED.name: pa.repeat(True, len(rows))})


def has_returned(part: Part, count: int) -> Array:
    """Tell which of a part's `count` rows `returning` has brought back."""
    returned: Array = detail(part, _RETURNED, pa.repeat(False, count)).to_numpy()
    return returned


def noting(part: Part, rows: Array, **details: pa.Array) -> Part:
    """Return the part with a value for each of these rows, in columns of the ledger or of the kept documents."""
    if not details or not len(rows):
        return part
    return replace(part, details=(*part.details, pa.table({"index": rows, **details})))


def detail(part: Part, field: pa.Field, before: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a column for all of a part's rows: the values that the steps have given, and `before` elsewhere."""
    values = chunked(arrow(before, field.type))
    for given in part.details:
        if field.name in given.column_names:
            values = overwritten(values, column(given, "index"), arrow(given[field.name], field.type))
    return values


def results_of(part: Part, count: int, recipe: Recipe) -> dict[str, pa.ChunkedArray]:
    """Return what the steps say about a part's train documents, as columns for all its `count` rows."""
    return {field.name: detail(part, field, pa.nulls(count)) for field in fields_of(recipe, Role.RESULT)}


def described(table: pa.Table, row: int) -> str:
    """Name a row for an error's message."""
    (record,) = table.select(["source", "file", "row", "identity"]).slice(row, 1).to_pylist()
    if record["file"] is None:
        return f"the text with hash {record['identity'].hex()}"
    return f'row {record["row"]} of {record["file"]} in source "{record["source"]}"'
