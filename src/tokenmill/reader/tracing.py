"""Finds the documents that some rows of a run hold, or held."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.reader.corpus import UNNAMED
from tokenmill.reader.layout import NEVER
from tokenmill.reader.pieces import pieces_of
from tokenmill.reader.schedule import Located, Schedule
from tokenmill.schemas.keys import Array


@dataclass(frozen=True, kw_only=True)
class TracedDocument:
    """A document, or a part of one, in a row of a batch."""

    start: int
    """The document has the row's inputs from `start` to `stop`."""
    stop: int
    offset: int
    """How many of the document's tokens come before `start`. In a batch of words, all three count words."""
    dataset: str | None
    """The dataset's name, if the loader was given its datasets by name."""
    source: str
    file: str | None = None
    row: int | None = None
    """The document's position in that file, from 0."""
    id: str | None = None
    hash: bytes | None = None
    index: int | None = None
    """The document's index in the opened version's split."""
    removed_in: int | None = None
    """The version that has removed the document since. Only the source of such a document is known."""


def trace(schedule: Schedule, places: Array) -> list[list[TracedDocument]]:
    """Return the documents in the row at each place, in order. A filler row, whose place is -1, has none."""
    distinct = np.unique(places[places >= 0])
    found: dict[int, list[TracedDocument]] = {}
    for located in schedule.locate(distinct):
        for row, documents in _documents_by_row(schedule, located).items():
            found[int(distinct[row])] = documents
    return [list(found.get(place, ())) for place in places.tolist()]


def _documents_by_row(schedule: Schedule, located: Located) -> dict[int, list[TracedDocument]]:
    name = located.draw.stream.dataset
    split = schedule.corpora[name].split
    rows = located.draw.pool.rows
    pieces = pieces_of(rows, located.stretches, located.edition, located.skipped, located.draw.pool.used)
    by_row: dict[int, list[TracedDocument]] = {}
    for stretch, document, offset, source, removed_in, _ in zip(*pieces, strict=True):
        documents = by_row.setdefault(int(stretch["row"]), [])
        start = documents[-1].stop if documents else 0
        if start == rows.length:  # The row's last label is the next document's BOS.
            continue
        origin: dict[str, Any] = {"removed_in": int(removed_in)}
        if removed_in == NEVER:
            shard = int(stretch["shard"])
            table = split.shard(shard).documents
            origin = {column: table[column][int(document)].as_py() for column in ("file", "row", "id", "hash")}
            origin["index"] = split.before(shard, "documents") + int(document)
        documents.append(
            TracedDocument(
                start=start,
                stop=min(start + int(stretch["size"]), rows.length),
                offset=int(offset),
                dataset=None if name == UNNAMED else name,
                source=rows.layout.sources[source],
                **origin,
            )
        )
    return by_row
