"""A batch holds many rows in columns. It has a type for each stage of its life, which adds to the one before:

RawBatch ─ clean ─► TextBatch ─ tokenize ─► TokenBatch ─ count bytes ─► CountedBatch

A dropped row stays in its place with an empty text, so that all columns keep one length.
"""

from typing import Any, NamedTuple, Self, TypeVar

import msgspec

from tokenmill.schemas.conversation import Conversation
from tokenmill.schemas.keys import Array
from tokenmill.schemas.plan import Origin, Piece

B = TypeVar("B", bound="RawBatch")
WHOLE_RECORD = "*"
"""The name of the column that holds all of each record's fields, as a dict."""


class BadRow(NamedTuple):
    line: int | None
    """From 1 at the start of the piece, in formats that have lines."""
    cause: str
    excerpt: str = ""


class Rendering(NamedTuple):
    """What is known of a conversation's text from its template."""

    lead: str
    """What the template wrote before the text: the BOS, which the document's own boundary stands for."""
    scored: list[int]
    """The byte offsets in the text of the turns to score, as start, stop, start, …"""
    controls: list[tuple[int, int]] | None
    """If a message spells a control token: where in `lead` and the text the template wrote one, in characters."""


class RawBatch(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Rows as a reader gives them."""

    origin: Origin
    texts: list[Any] = []
    """Strings. Until they are cleaned, None stands for a text that is missing or a row that is bad."""
    ids: list[str | None] = []
    columns: dict[str, list[Any]] = {}
    """The fields that stages have asked for, with None where a row has none."""
    rows: list[int] = []
    """Each row's index in its piece."""
    files: list[tuple[int, int, str]] = []
    """For each piece: the index of its first row in this batch, its index in the unit, and its file's name."""
    pieces: dict[int, Piece] = {}
    """Those pieces, by their index in the unit."""
    schemas: dict[int, bytes] = {}
    """For each piece whose file declares types: the Arrow schema of its `columns`, serialized."""
    bad: dict[int, BadRow] = {}

    def replace(self, **columns: Any) -> Self:
        """Return a copy with these columns. Beam does not let a step change its input."""
        return msgspec.structs.replace(self, **columns)

    def extended(self, kind: type[B], **columns: Any) -> B:
        """Return this batch as one of the next type, with the columns that the type adds."""
        return kind(**msgspec.structs.asdict(self) | columns)


class TextBatch(RawBatch, kw_only=True):
    """Rows whose texts have been cleaned and hashed. A column that is None belongs to a stage that has not run."""

    utf8: list[bytes]
    text_bytes: Array
    identities: Array
    """The hash by which a row is selected: that of its text or, for a conversation, of its messages."""
    nul_stripped: Array
    dropped: dict[str, list[int]]
    """The rows that were dropped, by the name of the reason."""
    source_hashes: Array | None = None
    """In a source with a function: each row's identity before the function ran, or the hash of a textless record."""
    variants: Array | None = None
    """For conversations: a 64-bit hash of what the identity leaves out, such as which turns are scored, or else 0.
    Two rows are duplicates only if they agree in this too."""
    causes: dict[int, str] = {}
    """For some of the dropped rows, what the ledger says beside the reason, such as a role that is not known."""
    remarks: dict[str, Array] = {}
    """A count for each row, by a name that `describe_remark` knows. The summary gives the sum over kept documents."""
    conversations: list[Conversation | None] | None = None
    """Set in a source of conversations, until they are rendered. Until then, `texts` is what their messages say."""
    rendered: "Rendered | None" = None
    words: tuple[Array, Array] | None = None
    """The hashes of all rows' words, and the offsets that separate the rows."""
    groups: Array | None = None
    """The hash of each row's group, or 0 if it has none."""
    fields: Any = None
    """The kept fields, as an Arrow array of structs with null for a dropped row."""
    measures: dict[str, Any] = {}
    """An Arrow array for each column of `schemas/steps.py` that a stage has worked out for the selection."""

    def with_texts(self, texts: list[str], **columns: Any) -> Self:
        """Return a copy with other texts. A row that has no text keeps its `text_bytes`."""
        utf8 = list(map(str.encode, texts))
        sizes = self.text_bytes.copy()
        sizes[:] = [len(data) or size for data, size in zip(utf8, sizes.tolist(), strict=True)]
        return self.replace(texts=texts, utf8=utf8, text_bytes=sizes, **columns)

    def without_texts(self, rows: list[int]) -> Self:
        """Return a copy in which these rows have no text, so that later stages pass over them."""
        texts = list(self.texts)
        utf8 = list(self.utf8)
        for row in rows:
            texts[row], utf8[row] = "", b""
        return self.replace(texts=texts, utf8=utf8)

    def drop(self, rows: list[int], reason: str) -> Self:
        """Return a copy in which these rows are dropped. They keep their identity and their `text_bytes`."""
        leaving = set(rows)
        dropped = {name: [row for row in own if row not in leaving] for name, own in self.dropped.items()}
        dropped[reason] = [*dropped.get(reason, ()), *rows]
        return self.without_texts(rows).replace(dropped=dropped)


class Rendered(NamedTuple):
    """What rendering adds to a batch of conversations, whose `texts` are then the template's output."""

    renderings: list[Rendering | None]
    hashes: Array
    """The hash of each rendered text."""
    source_bytes: Array
    """The size of what each conversation says, which depends on no template."""


class TokenBatch(TextBatch, kw_only=True):
    """Rows with their tokens. Those of row i are tokens[offsets[i]:offsets[i + 1]]."""

    tokens: Array
    offsets: Array


class CountedBatch(TokenBatch, kw_only=True):
    """Rows with a byte length and a mask value for each token, and totals for each row."""

    byte_lengths: Array
    text_mask: Array | None = None
    """None where the mask is false on the boundaries alone, which the offsets tell."""
    exact: Array
    scored_tokens: Array
    scored_bytes: Array
    straddling_tokens: Array
    lost_bytes: Array
    """The scored bytes that the tokens do not spell."""
    id_lengths: Array | None = None
    """Each id's byte length, if all through this batch a token's length is its id's."""
    word_lengths: Any = None
    """In a word stream, an Arrow array with a string of bytes for each row: the length of each word, the BOS first."""
    boundaries: int = 0
    """How many of each row's tokens are BOS and EOS."""
