"""What the stages that look at records share: which rows they see, and the types that a row's file declares."""

from functools import lru_cache
from itertools import pairwise

import pyarrow as pa

from tokenmill.formats.input_format import FORMATS
from tokenmill.schemas.batch import WHOLE_RECORD, TextBatch
from tokenmill.schemas.source import Source
from tokenmill.stages.expression import TEXT

Typing = bytes | None
"""A file's serialized schema; empty if only its values tell their types, and None if they are all strings."""


def open_rows(batch: TextBatch, source: Source) -> list[int]:
    """The rows that no stage has dropped, and the records of which `apply` may still make a text or a conversation."""
    rows = [row for row, text in enumerate(batch.texts) if text]
    if not source.apply or source.text_field != TEXT or source.template:
        return rows
    records = batch.columns[WHOLE_RECORD]
    for row in batch.dropped["missing"]:
        if records[row] and row not in batch.bad and (source.conversation_fields or TEXT not in records[row]):
            rows.append(row)
    return sorted(rows)


def by_typing(batch: TextBatch, rows: list[int]) -> list[tuple[Typing, list[int]]]:
    """These rows, in groups whose files declare the same types."""
    if not batch.files:
        return [(b"", rows)] if rows else []
    wanted = set(rows)
    found: dict[Typing, list[int]] = {}
    starts = [first for first, _, _ in batch.files]
    for (start, stop), (_, piece, _) in zip(pairwise([*starts, len(batch.texts)]), batch.files, strict=True):
        has_types = FORMATS[batch.pieces[piece].file.format].has_types
        typing = batch.schemas.get(piece, b"") if has_types else None
        found.setdefault(typing, []).extend(row for row in range(start, stop) if row in wanted)
    return [(typing, own) for typing, own in found.items() if own]


@lru_cache(16)
def declared_types(typing: Typing) -> dict[str, pa.DataType]:
    """The type of each field that the file declares."""
    return {field.name: field.type for field in pa.ipc.read_schema(pa.py_buffer(typing))} if typing else {}
