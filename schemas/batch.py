"""The batch of documents that passes from a reader, through the stages, into a part."""

from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from tokenmill.schemas.conversation import Conversation
from tokenmill.schemas.keys import Array
from tokenmill.schemas.plan import Origin, Piece

_UNSET: Array = np.empty(0)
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


class Batch(msgspec.Struct, kw_only=True, omit_defaults=True):
    """Rows in columns. Each stage fills in its own, and a dropped row stays in place with an empty text."""

    # From the reader.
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

    # From Clean, and from any stage that drops rows.
    dropped: dict[str, list[int]] = {}
    """The rows that were dropped, by the name of the reason."""
    utf8: list[bytes] = []
    text_bytes: Array = _UNSET
    hashes: Array = _UNSET
    nul_stripped: Array = _UNSET

    # From OpenConversations, in a source of conversations. Until Render, their texts are what their messages say.
    conversations: list[Conversation | None] | None = None

    # From Render, in a dataset with conversations. `hashes` stay those of the messages.
    renderings: list[Rendering | None] | None = None
    text_hashes: Array | None = None
    source_bytes: Array | None = None
    """The `text_bytes` from before, which depend on no template."""

    # From FindWords and FindGroups, where they run.
    words: tuple[Array, Array] | None = None
    """The hashes of all rows' words, and the offsets that separate the rows."""
    groups: Array | None = None
    """The hash of each row's group, or 0 if it has none."""

    # From KeepFields, where it runs.
    fields: Any = None
    """An Arrow array of structs, with null for a dropped row."""

    # From Tokenize. Row i's tokens are tokens[offsets[i]:offsets[i + 1]].
    tokens: Array = _UNSET
    offsets: Array = _UNSET

    # From CountBytes: two values for each token, and totals for each row.
    byte_lengths: Array = _UNSET
    text_mask: Array | None = None
    """None where it is false on the boundaries alone, which the offsets tell."""
    exact: Array = _UNSET
    scored_tokens: Array = _UNSET
    scored_bytes: Array = _UNSET
    straddling_tokens: Array = _UNSET
    lost_bytes: Array = _UNSET
    """The scored bytes that the tokens do not spell."""
    id_lengths: Array | None = None
    """Each id's byte length, if all through this batch a token's length is its id's."""

    # From SplitWords, where it runs.
    word_lengths: Any = None
    """An Arrow array with a string of bytes for each row: the length of each word, the BOS first."""

    # From AddBoundaries.
    boundaries: int = 0
    """How many of each row's tokens are BOS and EOS."""

    def replace(self, **columns: Any) -> Self:
        """A copy with these columns. Beam does not let a step change its input."""
        return msgspec.structs.replace(self, **columns)

    def with_texts(self, texts: list[str], **columns: Any) -> Self:
        """A copy of a cleaned batch with other texts. A row that has none keeps its `text_bytes`."""
        utf8, sizes = list(map(str.encode, texts)), self.text_bytes.copy()
        sizes[:] = [len(data) or size for data, size in zip(utf8, sizes.tolist(), strict=True)]
        return self.replace(texts=texts, utf8=utf8, text_bytes=sizes, **columns)

    def drop(self, rows: list[int], reason: str) -> Self:
        """A copy of a cleaned batch in which these rows are dropped. They keep their hash and their `text_bytes`."""
        texts, utf8 = list(self.texts), list(self.utf8)
        for row in rows:
            texts[row], utf8[row] = "", b""
        leaving = set(rows)
        dropped = {name: [row for row in own if row not in leaving] for name, own in self.dropped.items()}
        return self.replace(texts=texts, utf8=utf8, dropped=dropped | {reason: [*dropped.get(reason, ()), *rows]})
