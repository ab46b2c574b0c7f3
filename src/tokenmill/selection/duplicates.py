"""Which copies of a text are duplicates.

The rule works on compact records, one for each row, so that only those pass through the runner's shuffle.
"""

import numpy as np
import pyarrow as pa

from tokenmill.schemas.keys import HASH, Array, halves
from tokenmill.schemas.part import Part
from tokenmill.schemas.plan import Plan
from tokenmill.schemas.tables import column
from tokenmill.selection.rows import file_numbers, is_stored, row_numbers, source_numbers, variants

# Of the copies of a text, the one that sorts first by these fields is preferred. `is_new` is false for a document that
# the previous version stores, so a stored copy is kept. `position` identifies the part, and `index` the row in it.
PREFERENCE = ("is_new", "file", "row", "position", "index")
COPY = np.dtype(
    [
        ("identity", HASH),
        ("variant", "<u8"),
        ("is_new", "?"),
        ("file", "<i4"),
        ("row", "<i8"),
        ("position", "<i8"),
        ("index", "<u4"),
        ("source", "<u4"),
        ("tokens", "<u4"),
    ]
)


def copies_of(part: Part, table: pa.Table, rows: Array, plan: Plan) -> Array:
    """Return these rows of a part as records of COPY."""
    copies = np.zeros(len(rows), COPY)
    copies["identity"] = column(table, "identity")[rows]
    copies["variant"] = variants(table)[rows]
    copies["is_new"] = plan.options.resample or ~is_stored(part, table)[rows]
    copies["file"] = file_numbers(part, table)[rows]
    copies["row"] = row_numbers(table)[rows]
    copies["position"] = part.position
    copies["index"] = rows
    copies["source"] = source_numbers(part, table, plan.recipe)[rows]
    copies["tokens"] = column(table, "tokens")[rows]
    return copies


def in_order(copies: Array, keys: Array) -> Array:
    """Return the order of the copies by a key of their text. The copies of one text are in order of preference."""
    order = np.argsort(keys)
    repeats = keys[order][1:] == keys[order][:-1]
    # Most texts have no other copy, and sorting by many fields is slow.
    shared = np.flatnonzero((np.append(repeats, False) | np.append(False, repeats))[: len(keys)])
    own = copies[order[shared]]
    fields = [keys[order[shared]], halves(own["identity"])[1], own["variant"], *(own[name] for name in PREFERENCE)]
    order[shared] = order[shared][np.lexsort(fields[::-1])]
    return order


def text_numbers(ordered: Array) -> Array:
    """Number the texts of copies that are sorted by text, from 0."""
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = (ordered["identity"][1:] != ordered["identity"][:-1]) | (np.diff(ordered["variant"]) != 0)
    numbers: Array = np.cumsum(is_first) - 1
    return numbers


def are_duplicates(copies: Array, has_budget: Array) -> Array:
    """Tell which copies repeat a preferred one.

    A preferred copy in another source may yet prove to be over that source's budget. Then the next copy takes its
    place, so the budgets decide about that one. `has_budget` has a flag for each source.
    """
    order = in_order(copies, halves(copies["identity"])[0])
    texts, sources = text_numbers(copies[order]), copies["source"][order]
    is_certain = ~has_budget[sources]
    certain_before = np.cumsum(is_certain) - is_certain
    repeats = certain_before > certain_before[np.searchsorted(texts, texts)]
    if has_budget.any():
        is_first_in_source = np.zeros(len(copies), bool)
        is_first_in_source[np.unique(texts * len(has_budget) + sources, return_index=True)[1]] = True
        repeats |= ~is_first_in_source
    duplicates = np.empty(len(copies), bool)
    duplicates[order] = repeats
    return duplicates
