"""What a selection changes against the parent version. A dry run and the real run make the same report."""

from typing import TypedDict

import msgspec

MOST_LISTED_ROWS = 1000

# The tokens in a document, by percentile.
Lengths = TypedDict("Lengths", {"50": int, "90": int, "99": int, "100": int})


class Removal(msgspec.Struct, frozen=True):
    """Documents of one input file that leave a split for one reason."""

    split: str
    reason: str
    source: str
    file: str
    documents: int
    rows: list[int] = []
    """Their rows in the parent version. Empty if the file was removed, or if there are more than 1,000."""


class Report(msgspec.Struct, frozen=True, kw_only=True):
    entered: dict[str, int]
    """For each source, the documents that enter train."""
    removals: list[Removal]
    dropped: dict[str, int]
    """For each reason, the rows that the new version drops."""
    rewritten_shards: int
    """The train shards that are rewritten or removed."""
    rewritten_bytes: int
    unmatched: list[str]
    """The ids, prefixes and hashes to exclude that no row has."""
    notes: list[str]
    lengths: Lengths | None
    remarks: dict[str, int]


class RunRecord(msgspec.Struct, kw_only=True):
    """What is noted in runs/ about the run that made a version."""

    started: float
    runner: str
    engine: str
    python: str
    libraries: dict[str, str]
    committed: float | None = None
    manifest_sha256: str | None = None
    report: Report | None = None
