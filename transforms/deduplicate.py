"""Deduplicate: of the train documents with one hash, keep the one already in the dataset, else the first."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam
import numpy as np

from tokenmill.schemas.keys import HASH, Array, bucket_of, groups, halves
from tokenmill.schemas.part import Part
from tokenmill.schemas.tables import Fate, column
from tokenmill.storage.parts import rows_of
from tokenmill.transforms.grouping import GroupByKey, Join, PCollection

# The copies of a text sort by `file`, `batch` and `index`. A copy that train already has is in file KEPT.
COPY = np.dtype([("hash", HASH), ("source", "<u4"), ("file", "<i4"), ("batch", "<i8"), ("index", "<i8")])
KEPT = -1


def bucketed(hashes: Array, buckets: int, **fields: Array | int) -> Iterator[tuple[int, bytes]]:
    """Copies, as raw records under the bucket of their hash."""
    copies = np.zeros(len(hashes), COPY)
    copies["hash"], copies["file"] = hashes, KEPT
    for name, values in fields.items():
        copies[name] = values
    for bucket, rows in groups(bucket_of(halves(hashes)[0], buckets)):
        yield bucket, copies[rows].tobytes()


def ranked(records: Iterable[bytes]) -> tuple[Array, Array]:
    """A bucket's copies in order, and which of them are the first of their text."""
    copies = np.frombuffer(b"".join(records), COPY)
    high, low = halves(copies["hash"])
    copies = copies[np.lexsort((copies["index"], copies["batch"], copies["file"], low, high))]
    return copies, np.concatenate([[True], copies["hash"][1:] != copies["hash"][:-1]])[: len(copies)]


class Deduplicate(beam.PTransform):
    """Parts → Parts with their duplicates marked. `existing` holds the bucketed copies that train already has."""

    def __init__(self, buckets: int, existing: tuple[PCollection, ...] = ()) -> None:
        super().__init__()
        self._buckets, self._existing = buckets, existing

    def expand(self, parts: PCollection) -> PCollection:
        copies = parts | beam.FlatMap(_copies, self._buckets)
        repeats = (copies, *self._existing) | GroupByKey() | beam.FlatMap(_repeats)
        return {"part": parts | beam.Map(_by_position), "repeats": repeats} | Join() | beam.Map(_mark)


def first_rows(hashes: Array, chosen: Array) -> Array:
    """Of the chosen rows, the first that has each text."""
    rows = np.flatnonzero(chosen)
    firsts: Array = rows[np.unique(hashes[rows], return_index=True)[1]]
    return firsts


def _copies(part: Part, buckets: int) -> Iterator[tuple[int, bytes]]:
    """A part sends each text once, so that a text with millions of copies does not fill one worker's memory."""
    table, fate = rows_of(part)
    rows = first_rows(column(table, "hash"), fate == Fate.TRAIN)
    files = part.file_numbers(table)[rows]
    return bucketed(column(table, "hash")[rows], buckets, file=files, batch=part.origin.position, index=rows)


def kept_copies(part: Part, buckets: int) -> Iterator[tuple[int, bytes]]:
    """The texts that later sources must not add again: all that got this far, unless they are over budget."""
    table, fate = rows_of(part)
    return bucketed(column(table, "hash")[np.isin(fate, (Fate.TRAIN, Fate.NO_TOKENS, Fate.LOSSY))], buckets)


def _repeats(bucket: tuple[int, Iterable[bytes]]) -> Iterator[tuple[int, bytes]]:
    copies, first = ranked(bucket[1])
    repeats = copies[~first & (copies["file"] >= 0)]
    for position, rows in groups(repeats["batch"]):
        yield position, repeats["index"][rows].astype("<u4").tobytes()


def _by_position(part: Part) -> tuple[int, Part]:
    return part.origin.position, part


def _mark(joined: tuple[int, dict[str, list[Any]]]) -> Part:
    part: Part = joined[1]["part"][0]
    table, fate = rows_of(part)
    firsts = first_rows(column(table, "hash"), fate == Fate.TRAIN)
    fate[fate == Fate.TRAIN] = Fate.DUPLICATE
    fate[firsts] = Fate.TRAIN
    fate[np.frombuffer(b"".join(joined[1]["repeats"]), "<u4")] = Fate.DUPLICATE
    return replace(part, fate=fate)
