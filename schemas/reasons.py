"""What becomes of a row: it trains, it is held out, or it is dropped for a reason that the ledger records."""

from enum import IntEnum
from typing import NamedTuple


class DropReason(NamedTuple):
    name: str
    """As the ledger and the manifest's counts have it."""
    meaning: str
    """For the report, to follow the words "The row"."""
    deliberate: bool = False
    """Whether the row is sound, and left out by choice. A refresh does not count such a row as lost."""


class Status(IntEnum):
    """A row's status in a part. The numbers between BAD_ROW and EXCLUDED are those of the stages' reasons."""

    TRAIN = 0
    HELD_OUT = 1
    BAD_ROW = 2
    EXCLUDED = 248
    HELD_OUT_COPY = 249
    NEAR_COPY = 250
    CONTAMINATED = 251
    DUPLICATE = 252
    NO_TOKENS = 253
    LOSSY = 254
    OVER_BUDGET = 255


# The reasons of the readers, and of the steps that compare documents with each other.
CORE_REASONS: dict[int, DropReason] = {
    Status.BAD_ROW: DropReason("bad_row", "could not be parsed, or is not valid text"),
    Status.EXCLUDED: DropReason("excluded", "has the text or id of a document that was taken down", deliberate=True),
    Status.HELD_OUT_COPY: DropReason(
        "held_out_copy", "has the text, id or group of a held-out document", deliberate=True
    ),
    Status.NEAR_COPY: DropReason("near_copy", "holds most of a held-out text", deliberate=True),
    Status.CONTAMINATED: DropReason("contaminated", "holds most of a text that is kept out of train", deliberate=True),
    Status.DUPLICATE: DropReason("duplicate", "repeats an earlier train text", deliberate=True),
    Status.NO_TOKENS: DropReason("no_tokens", "yields no token"),
    Status.LOSSY: DropReason("lossy", "has tokens that do not spell it", deliberate=True),
    Status.OVER_BUDGET: DropReason("over_budget", "is beyond its source's token budget", deliberate=True),
}
