"""Deduplicate: of the train documents with one hash, keep the one already in the dataset, else the first."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import apache_beam as beam
import numpy as np

from tokenmill.schemas.keys import HASH, Array, bucket_of, groups, halves
from tokenmill.schemas.part import Part
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.tables import column
from tokenmill.storage.work.parts import rows_of
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import GroupAll

# The copies of a text sort by `file`, `batch` and `index`. A copy that train already has is in file KEPT.
COPY = np.dtype([("hash", HASH), ("source", "<u4"), ("file", "<i4"), ("batch", "<i8"), ("index", "<i8")])
KEPT = -1

Bucket = tuple[int, bytes]
"""A range of hashes, and some COPY records in it."""


def bucketed(hashes: Array, buckets: int, **fields: Array | int) -> Iterator[Bucket]:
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


@transform
def Deduplicate(parts: PCollection[Part], buckets: int, existing: Sequence[PCollection[Bucket]]) -> PCollection[Part]:
    """Mark the duplicates. `existing` holds the texts that train already has."""
    copies = parts | beam.FlatMap(_copies, buckets)
    repeats = (copies, *existing) | GroupAll() | beam.FlatMap(_repeats)
    return (parts | beam.WithKeys(attrgetter("origin.position")), repeats) | beam.CoGroupByKey() | beam.MapTuple(_mark)


def first_rows(hashes: Array, chosen: Array) -> Array:
    """Of the chosen rows, the first that has each text."""
    rows = np.flatnonzero(chosen)
    firsts: Array = rows[np.unique(hashes[rows], return_index=True)[1]]
    return firsts


def _copies(part: Part, buckets: int) -> Iterator[Bucket]:
    """A part sends each text once, so that a text with millions of copies does not fill one worker's memory."""
    table, status = rows_of(part)
    rows = first_rows(column(table, "hash"), status == Status.TRAIN)
    files = part.file_numbers(table)[rows]
    return bucketed(column(table, "hash")[rows], buckets, file=files, batch=part.origin.position, index=rows)


def kept_copies(part: Part, buckets: int) -> Iterator[Bucket]:
    """The texts that later sources must not add again: all that got this far, unless they are over budget."""
    table, status = rows_of(part)
    return bucketed(column(table, "hash")[np.isin(status, (Status.TRAIN, Status.NO_TOKENS, Status.LOSSY))], buckets)


def _repeats(bucket: tuple[int, Iterable[bytes]]) -> Iterator[tuple[int, bytes]]:
    """For each part, by its position, the rows that repeat an earlier copy."""
    copies, first = ranked(bucket[1])
    repeats = copies[~first & (copies["file"] >= 0)]
    for position, rows in groups(repeats["batch"]):
        yield position, repeats["index"][rows].astype("<u4").tobytes()


def _mark(_: int, joined: Any) -> Part:
    (part,), repeats = joined
    table, status = rows_of(part)
    firsts = first_rows(column(table, "hash"), status == Status.TRAIN)
    status[status == Status.TRAIN] = Status.DUPLICATE
    status[firsts] = Status.TRAIN
    status[np.frombuffer(b"".join(repeats), "<u4")] = Status.DUPLICATE
    return replace(part, status=status)
