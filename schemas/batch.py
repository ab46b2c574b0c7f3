"""The elements of the pipeline's top row. Each is a batch of rows in columns, which a stage passes on enriched."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.schemas.keys import Array
from tokenmill.schemas.plan import Origin


class BadRow(NamedTuple):
    line: int | None
    """From 1 at the start of the piece, in formats that have lines."""
    cause: str
    excerpt: str = ""


@dataclass(kw_only=True)
class RawBatch:
    """Rows as read. A text is None where it is missing or its row is bad."""

    origin: Origin
    texts: list[str | None] = field(default_factory=list)
    ids: list[str | None] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    """Each row's index in its piece."""
    files: list[tuple[int, int, str]] = field(default_factory=list)
    """For each piece: the index of its first row in this batch, its index in the unit, and its file's name."""
    bad: dict[int, BadRow] = field(default_factory=dict)


@dataclass(kw_only=True)
class TextBatch:
    """Cleaned rows. A dropped row stays in place, with an empty text and its reason as its fate."""

    raw: RawBatch
    texts: list[str]
    utf8: list[bytes]
    fate: Array
    hashes: Array
    nul_stripped: Array


@dataclass(kw_only=True)
class TokenBatch:
    """Tokenized rows. Row i's tokens are tokens[offsets[i]:offsets[i + 1]]."""

    text: TextBatch
    tokens: Array
    offsets: Array


@dataclass(kw_only=True)
class CountedBatch(TokenBatch):
    """Tokenized rows with a length and a mask for each token, and totals for each row."""

    byte_lengths: Array
    text_mask: Array | None
    """None where it is false on the boundaries alone, which the offsets tell."""
    exact: Array
    scored_tokens: Array
    scored_bytes: Array
    straddling_tokens: Array
    lost_bytes: Array
    """The scored bytes that the tokens do not spell."""
    id_lengths: Array | None = None
    """Each id's byte length, if all through this batch a token's length is its id's."""
    boundaries: int = 0
    """How many of each row's tokens are BOS and EOS."""
