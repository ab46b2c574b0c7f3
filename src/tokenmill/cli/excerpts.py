"""Excerpts of documents for display. Characters that a terminal or a browser would act on or hide are escaped."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.reader import Dataset, SplitReader
from tokenmill.schemas.errors import printable
from tokenmill.schemas.fields import FIELDS
from tokenmill.schemas.keys import Array
from tokenmill.schemas.settings import plain
from tokenmill.schemas.tables import IDENTITY, column


@dataclass(frozen=True)
class Piece:
    id: int
    bytes: int
    scored: bool
    text: str
    """The characters that start in this token."""
    spelling: str
    """The id's own bytes."""


@dataclass(frozen=True, kw_only=True)
class Excerpt:
    """A run of one document's tokens. `start` and `first_shown` are positions among all tokens of the split."""

    document: int
    start: int
    tokens: int
    text_bytes: int
    exact: bool
    hash: str
    identity: str | None
    source: str
    file: str | None
    row: int | None
    id: str | None
    fields: dict[str, Any]
    shard: str
    first_shown: int
    pieces: list[Piece]

    @property
    def origin(self) -> str:
        return origin_of(vars(self))


def origin_of(row: Mapping[str, object]) -> str:
    """Where a row was read, in words."""
    names = ("source", "file", "row", "id")
    return printable(", ".join(f"{name} {row[name]}" for name in names if row[name] not in (None, "")))


def _escaped(data: bytes) -> str:
    return printable(data.replace(b"\\", b"\\\\").decode(errors="backslashreplace"))


def spellings(dataset: Dataset, tokens: Array) -> list[bytes]:
    known = tokens.clip(max=len(dataset.vocabulary) - 1)
    found = dataset.vocabulary["bytes"].take(known).to_pylist()
    return [piece or b"" if valid else b"" for piece, valid in zip(found, known == tokens, strict=True)]


def _pieces(dataset: Dataset, tokens: Array, byte_lengths: Array, text_mask: Array) -> list[Piece]:
    spelt = spellings(dataset, tokens)
    texts = [""] * len(spelt)
    owner = 0  # The token in which the current character starts.
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    for index, piece in enumerate(spelt):
        for byte in piece.replace(b"\\", b"\\\\"):
            if not decoder.getstate()[0]:
                owner = index
            texts[owner] += decoder.decode(bytes([byte]))
    if spelt:
        texts[owner] += decoder.decode(b"", final=True)
    columns = (tokens.tolist(), byte_lengths.tolist(), text_mask.tolist(), map(printable, texts), map(_escaped, spelt))
    return [Piece(*values) for values in zip(*columns, strict=True)]


def of_document(dataset: Dataset, split: SplitReader, index: int, limit: int, skip: int = 0) -> Excerpt:
    """At most `limit` tokens of a document, or all if that is 0, after its first `skip`."""
    number, within = split.locate_document(index)
    shard = split.shard(number)
    before = split.before(number, "tokens")
    (row,) = shard.documents.slice(within, 1).to_pylist()
    span = slice(row["start"] + skip, row["start"] + min(row["tokens"], skip + (limit or row["tokens"])))
    return Excerpt(
        document=index,
        hash=row["hash"].hex(),
        identity=row[IDENTITY.name].hex() if IDENTITY.name in row else None,
        start=before + row["start"],
        fields=plain(row.get(FIELDS) or {}),
        shard=shard.entry.files.tokens.path,
        first_shown=before + span.start,
        pieces=_pieces(dataset, shard.tokens[span], shard.byte_lengths[span], shard.text_mask[span]),
        **{name: row[name] for name in ("tokens", "text_bytes", "exact", "source", "file", "row", "id")},
    )


def around_token(dataset: Dataset, split: SplitReader, position: int, context: int) -> list[Excerpt]:
    """One excerpt for each document that has tokens within `context` of the position."""
    start, stop = max(position - context, 0), min(position + context + 1, split.entry.tokens)
    number, within = split.locate_token(start)
    starts = column(split.shard(number).documents, "start")
    row = int(starts.searchsorted(within, "right")) - 1
    index = split.before(number, "documents") + row
    skip = within - int(starts[row])
    found: list[Excerpt] = []
    while start < stop:
        found.append(of_document(dataset, split, index, stop - start, skip))
        start += len(found[-1].pieces)
        index += 1
        skip = 0
    return found
