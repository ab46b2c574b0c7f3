"""Runs a checked `where` expression on a table. A helper process imports this, so it imports little itself."""

import re
from functools import lru_cache

import pyarrow as pa

from tokenmill.stages.expression import Expression, Refusal, connect

_NOT_TEXT = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|DOUBLE|FLOAT|DECIMAL\(.*\)|BOOLEAN")
# DuckDB keeps each step's result for a whole chunk of rows, so chunks of about this size keep its memory low.
_CHUNK_BYTES = 1 << 20


def evaluate(expression: Expression, table: pa.Table) -> list[bool | None]:
    """Return the expression's value for each row of a table that has a column for each variable.

    Raises:
        Refusal: The expression is an error for at least one row.
    """
    import duckdb

    chunk_rows = max(len(table) * _CHUNK_BYTES // (table.nbytes + 1), 1)
    table = pa.Table.from_batches(table.to_batches(max_chunksize=min(chunk_rows, len(table))))
    try:
        _check_types(expression.operand_types, table.schema)
        with connect() as connection:
            result = connection.from_arrow(table).select(expression.sql).to_arrow_table()
    except (duckdb.Error, OSError) as error:
        # Depending on the step that failed, DuckDB reports a lack of memory as one of several types.
        if re.search("Out of Memory|Allocation failure|bad_alloc", str(error)):
            raise MemoryError from None
        raise Refusal(str(error)) from None
    holds: list[bool | None] = result[0].to_pylist()
    return holds


@lru_cache(1024)
def _check_types(operand_types: str, schema: pa.Schema) -> None:
    nulls = pa.Table.from_arrays([pa.nulls(1, field.type) for field in schema], schema=schema)
    with connect() as connection:
        (result,), *comparisons = connection.from_arrow(nulls).select(operand_types).fetchall()[0]
    # DuckDB would convert one side of an equality, and so find that '3.4' = 3.
    for types in comparisons:
        other = next(filter(_NOT_TEXT.fullmatch, types), None)
        if "VARCHAR" in types and other:
            raise Refusal(f"it compares text with {'true or false' if other == 'BOOLEAN' else 'a number'}")
    if result not in ("BOOLEAN", '"NULL"'):
        raise Refusal(f"its result is {result}, not true or false")
