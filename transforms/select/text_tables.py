"""Tables of texts with their words. They pass from worker to worker through storage, as they can be large."""

from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tokenmill.schemas.keys import Array
from tokenmill.schemas.part import Extent, Part
from tokenmill.schemas.protected import TEXTS
from tokenmill.storage.work.parts import rows_of, table_of_part, words_of_part
from tokenmill.storage.work.segments import load_table, save_table
from tokenmill.storage.work.workspace import Workspace

# The launcher builds a graph without waiting for Numba, so these are imported where a worker needs them.
if TYPE_CHECKING:
    from tokenmill.overlap.matcher import Matcher


def as_places(rows: pa.Table) -> pa.Table:
    """Return where rows were read, in the columns of TEXTS. That table's `hash` is a text's identity."""
    return rows.select(["identity", "source", "file", "row"]).rename_columns({"identity": "hash"})


def save_texts(part: Part, rows: Array, columns: dict[str, Any], workspace: Workspace, name: str) -> tuple[int, Extent]:
    """Write the words of some rows of a part. Returns the part's position, and where they are."""
    from tokenmill.overlap.texts import describe_texts
    from tokenmill.overlap.words import Words

    texts = describe_texts(Words(*words_of_part(part)), rows, columns, as_places(rows_of(part)[0]).take(rows))
    position = part.position
    return position, save_table(texts, workspace.own(f"texts/{name}/{position}"), workspace.scratch)


def gather_texts(saved: Iterable[tuple[int, Extent]]) -> pa.Table:
    """What `save_texts` wrote, in input order."""
    extents = dict(sorted(saved, key=lambda each: each[0])).values()
    return pa.concat_tables([TEXTS.empty_table(), *map(load_table, extents)])


# The steps of a refresh are fused, so they search for the benchmarks and for the held-out texts in turn.
@lru_cache(2)
def matcher_of(extent: Extent) -> "tuple[pa.Table, Matcher]":
    """A saved table of TEXTS with its index, which each worker makes once."""
    from tokenmill.overlap.matcher import Matcher

    texts = load_table(extent)
    return texts, Matcher(texts)


def search_part(part: Part, rows: Array, texts: Extent) -> Array:
    """Return pairs of one of these rows and a text of which it is a near copy, enough to drop each such row."""
    from tokenmill.overlap.words import Words

    if not len(rows):
        return np.empty((0, 2), np.int64)
    _, matcher = matcher_of(texts)
    return matcher.to_drop(Words(*words_of_part(part)), rows, table_of_part(part))
