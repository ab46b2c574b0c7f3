"""What becomes of a row: it trains, it is held out, or it is dropped for a reason that the ledger records."""

from enum import IntEnum
from typing import NamedTuple


class DropReason(NamedTuple):
    name: str
    """The reason as the ledger and the manifest's counts have it."""
    meaning: str
    """An explanation for the report, which follows the words "The row"."""
    deliberate: bool = False
    """Whether the row is sound, and left out by choice. A refresh does not count such a row as lost."""
    reconsidered: bool = False
    """Whether every selection decides this again. Any other reason holds until the row is read again."""


class Status(IntEnum):
    """A row's status in a part. Every number from BAD_ROW on is a reason for a drop: see `stages/registry.py`."""

    TRAIN = 0
    HELD_OUT = 1
    GONE = 2
    """A row of the parent version whose file is read again or no longer exists. It takes no part in selection."""
    BAD_ROW = 3
    FIRST_OF_SELECTION = 128
    """The stages' reasons lie below this number, and those of the selection's steps start at it."""


BAD_ROW = DropReason("bad_row", "could not be parsed, or is not valid text")
