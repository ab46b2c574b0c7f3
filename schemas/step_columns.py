"""The columns that a step of selection adds to a dataset's tables. Each is declared once, in `schemas/steps.py`."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import pyarrow as pa


class Role(Enum):
    MEASURE = auto()
    """A value that a stage works out for each row, and that the step finds in every part's table.

    The index stores it for the documents and for the dropped rows that may yet train, so no refresh reads them for it.
    """
    DETAIL = auto()
    """What the step says about a row that it drops. The ledger stores it."""
    RESULT = auto()
    """What the step says about a train document. Its shard's table stores it, where conditions and exports see it."""


class StepColumn(NamedTuple):
    field: pa.Field
    role: Role
    setting: str
    """A dataset has the column if its recipe gives this setting. For another value, all rows are measured again."""
    convert: Callable[[Any], Any] | None = None
    """If the setting names a field of the records: makes the measure of that field's value, or raises ValueError."""

    @property
    def name(self) -> str:
        name: str = self.field.name
        return name

    @property
    def flag(self) -> str:
        return "--" + self.setting.replace("_", "-")

    def refusal(self, field: str, error: ValueError) -> str:
        """Return the message for a value that `convert` has refused."""
        return f'{self.flag} cannot use the field "{field}": {error}. Choose another field, or correct the value.'
