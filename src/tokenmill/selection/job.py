"""Defines the Job, from which the launcher builds a run's Beam graph."""

from dataclasses import dataclass

from tokenmill.formats.batching import UnitReader
from tokenmill.schemas.part import Extent
from tokenmill.schemas.plan import Plan
from tokenmill.schemas.recipe import Recipe
from tokenmill.stages.stage import Stage
from tokenmill.storage.work.workspace import Workspace


@dataclass(frozen=True, kw_only=True)
class Job:
    """A plan, and the extra facts needed to build the graph. Its size does not grow with the input."""

    plan: Plan
    workspace: Workspace
    readers: dict[str, UnitReader]
    text_stages: list[Stage]
    """The stages that give each row its final text."""
    token_stages: list[Stage]
    """The stages that a row skips if the parent stores its tokens."""
    digests: dict[str, str]
    """For each source, a digest of all that affects its parts."""
    units: int
    spread: bool
    """Whether any unit is so large that other workers should tokenize what one reads."""
    input_bytes: int
    weight: int
    """A guess at the bytes of text to read."""
    known_texts: Extent | None
    """The held-out texts that the launcher knows of. None if no text is protected, so that no words are kept."""
    benchmark_texts: Extent | None
    parent_rows: int
    parent_tokens: int
    finds_stored: bool
    """Whether any file that is read may hold documents that the parent stores."""
    fields: bytes | None
    """What is known of the kept fields' type before any row is read. None if the dataset keeps none."""
    checked_sources: list[str]
    """The sources that have optional fields, and of which this job reads every file."""
    has_exclusions: bool
    has_unmatched_exclusions: bool

    @property
    def recipe(self) -> Recipe:
        return self.plan.recipe

    @property
    def hash_buckets(self) -> int:
        """Enough ranges of hashes that one holds a few million documents at most, even if they are short."""
        return 4 + (self.weight >> 28) + (self.parent_rows >> 20)

    @property
    def band_buckets(self) -> int:
        """As `hash_buckets`, for a shuffle in which each document has some 16 keys."""
        return 8 + (self.weight >> 26) + (self.parent_rows >> 17)

    @property
    def fanout(self) -> int:
        """How many workers each merge a share of the parts' results, before one worker merges theirs."""
        return (self.units + (self.parent_rows >> 17)) // 1000
