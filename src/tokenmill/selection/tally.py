"""Counts of what a selection has decided. Workers make one for each part, and the review gets their sum."""

from collections import Counter
from dataclasses import dataclass, field, fields

import numpy as np
import pyarrow as pa

from tokenmill.schemas.changes import MOST_LISTED_ROWS
from tokenmill.schemas.keys import Array, groups, summed
from tokenmill.schemas.part import REMARK, Kind, Part
from tokenmill.schemas.plan import Plan
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.tables import column, table_of
from tokenmill.selection.rows import file_numbers, has_tokens, is_stored, source_numbers
from tokenmill.stages.registry import DELIBERATE, REASONS, STATUSES
from tokenmill.storage.work import plans
from tokenmill.storage.work.parts import rows_of
from tokenmill.storage.work.plans import FileState
from tokenmill.storage.work.workspace import Workspace

# What the readers found in each piece of a file. `lacks_field` is true if no row of it has some optional field.
PIECES = pa.schema(
    [
        ("file", pa.int64()),
        ("rows", pa.int64()),
        ("digest", pa.string()),
        ("parsed", pa.bool_()),
        ("lacks_field", pa.bool_()),
    ]
)
# `guards.check_loss` uses these counts of each file's train documents and of its `excused` rows, which were dropped on
# purpose. The `old_` columns hold the previous version's counts.
BY_FILE = pa.schema(
    (name, pa.int64())
    for name in ("file", "documents", "bytes", "excused", "excused_bytes", "old_documents", "old_bytes", "old_excused")
)
_FILTERED = [STATUSES["filtered"], STATUSES["filtered_by_function"]]

Leaving = tuple[str, str, str, str]
"""A split, a reason, a source and a file."""


@dataclass
class Tally:
    rows: int = 0
    trains: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    entered: Counter[str] = field(default_factory=Counter)
    """For each source, the documents that enter train."""
    without_tokens: int = 0
    """How many of those have to be read from their sources first."""
    remarks: Counter[str] = field(default_factory=Counter)
    regained: Counter[str] = field(default_factory=Counter)
    """The `documents` and `bytes` that enter train from unchanged files."""
    doubtful: Counter[str] = field(default_factory=Counter)
    """The `documents` and `bytes` that leave train for a setting that is easy to mistype."""
    rewritten_shards: int = 0
    rewritten_bytes: int = 0
    left: Counter[Leaving] = field(default_factory=Counter)
    left_rows: dict[Leaving, list[int]] = field(default_factory=dict)
    last_bad_row: tuple[str, str] | None = None
    """The place and the cause of one bad row, for the error if there are too many."""
    lengths: Array = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """A histogram of the documents' lengths. Each row holds a number of tokens and a number of documents."""
    pieces: pa.Table = field(default_factory=PIECES.empty_table)
    by_file: pa.Table = field(default_factory=BY_FILE.empty_table)

    @classmethod
    def merged(cls, many: list["Tally"]) -> "Tally":
        total = cls()
        for each in many:
            for name in (own.name for own in fields(cls)):
                value = getattr(each, name)
                if isinstance(value, int):
                    setattr(total, name, getattr(total, name) + value)
                elif isinstance(value, Counter):
                    getattr(total, name).update(value)
            for leaving, rows in each.left_rows.items():
                total.left_rows.setdefault(leaving, []).extend(rows)
        total.left_rows = {key: rows for key, rows in total.left_rows.items() if total.left[key] <= MOST_LISTED_ROWS}
        total.last_bad_row = max((each.last_bad_row for each in many if each.last_bad_row), default=None)
        total.lengths = summed([each.lengths for each in many])
        total.pieces = pa.concat_tables(each.pieces for each in many).combine_chunks()
        total.by_file = _summed_by_file(pa.concat_tables(each.by_file for each in many))
        return total


def _summed_by_file(table: pa.Table) -> pa.Table:
    sums = table.group_by("file", use_threads=False).aggregate([(name, "sum") for name in BY_FILE.names[1:]])
    return sums.rename_columns([name.removesuffix("_sum") for name in sums.column_names]).select(BY_FILE.names)


def _bytes_of(table: pa.Table) -> Array:
    sizes: Array = table["text_bytes"].fill_null(0).to_numpy()
    return sizes


def sizes_of(table: pa.Table, rows: Array) -> Counter[str]:
    """Return the number and the bytes of the rows that a mask picks."""
    return Counter(documents=int(rows.sum()), bytes=int(_bytes_of(table)[rows].sum()))


def tally_of(part: Part, workspace: Workspace) -> Tally:
    """Count a part's rows. Documents that leave the parent's shards are counted in `settling.py` instead."""
    plan = plans.read_plan(workspace)
    table, status = rows_of(part)
    counts = np.bincount(status, minlength=256)
    trains, is_new = status == Status.TRAIN, ~is_stored(part, table)
    measured = column(table, "tokens")[trains | (status == STATUSES["too_long"])]
    tally = Tally(
        rows=len(table) - int(counts[Status.GONE]),
        trains=int(counts[Status.TRAIN]),
        dropped=Counter({reason.name: int(counts[code]) for code, reason in REASONS.items() if counts[code]}),
        without_tokens=int((trains & is_new & ~has_tokens(part, table)).sum()),
        lengths=np.column_stack(np.unique(measured, return_counts=True)),
    )
    for source, rows in groups(source_numbers(part, table, plan.recipe)[trains & is_new]):
        tally.entered[plan.recipe.sources[source].name] = len(rows)
    added = is_new & (trains | ((status == Status.HELD_OUT) & (plan.parent is None)))
    for name in table.column_names:
        if name.startswith(REMARK):
            tally.remarks[name.removeprefix(REMARK)] = int(column(table, name)[added].sum())
    if part.origin and part.origin.tallies:
        found = [(each.number, each.rows, each.digest, each.parsed, bool(each.absent)) for each in part.origin.tallies]
        tally.pieces = table_of(PIECES, dict(zip(PIECES.names, zip(*found, strict=True), strict=True)))
    if counts[Status.BAD_ROW]:
        (bad,) = (
            table.select(["source", "file", "row", "line", "cause"]).filter(status == Status.BAD_ROW)[-1:].to_pylist()
        )
        where = f"line {bad['line']}" if bad["line"] else f"row {bad['row']}"
        tally.last_bad_row = f'{bad["file"]} in source "{bad["source"]}", {where}', bad["cause"] or "the row is bad"
    if part.kind == Kind.PAGE:
        tally.regained = sizes_of(table, trains)
    if plan.inherits_files:
        tally.by_file = _by_file(part, table, status, plan, workspace)
    return tally


def _by_file(part: Part, table: pa.Table, status: Array, plan: Plan, workspace: Workspace) -> pa.Table:
    """Count the rows of each file that could have lost documents, or could be such a file under a new name."""
    files = file_numbers(part, table)
    refiltered = [number for number, source in enumerate(plan.recipe.sources) if source.name in plan.refiltered]
    is_refiltered = np.isin(source_numbers(part, table, plan.recipe), refiltered)
    is_same = plans.files_in_state(workspace, FileState.READ_AGAIN)[files] & ~is_refiltered
    counts = ~is_same & ~plans.files_in_state(workspace, FileState.UNCHANGED)[files]
    if not counts.any():
        return BY_FILE.empty_table()

    outcome = status if part.origin else column(table, "earlier")
    trains, sizes = outcome == Status.TRAIN, _bytes_of(table)
    # A new filter may be mistyped, so what it drops is not excused.
    excused = np.isin(outcome, DELIBERATE) & ~(is_refiltered & np.isin(outcome, _FILTERED))
    values: dict[str, Array] = dict.fromkeys(BY_FILE.names, np.zeros(len(table), np.int64)) | {"file": files}
    if part.origin:
        # If many pages now show the same error text, they are dropped as duplicates, but their content is lost. So only
        # one duplicate of each text is excused.
        duplicates = np.flatnonzero(status == STATUSES["duplicate"])
        excused[duplicates] = False
        excused[duplicates[np.unique(column(table, "identity")[duplicates], return_index=True)[1]]] = True
        values |= {"documents": trains, "bytes": sizes * trains, "excused": excused, "excused_bytes": sizes * excused}
    else:
        values |= {"old_documents": trains, "old_bytes": sizes * trains, "old_excused": excused}
    return _summed_by_file(table_of(BY_FILE, {name: each[counts].astype(np.int64) for name, each in values.items()}))
