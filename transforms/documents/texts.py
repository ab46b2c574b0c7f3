"""From the texts of a user's own pipeline to the batches of a dataset."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
import xxhash

from tokenmill.formats.batching import BATCH_CHARACTERS, BATCH_ROWS
from tokenmill.schemas.batch import RawBatch
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.plan import Origin
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.documents.apply import of_batches


@transform
def SortTexts(texts: PCollection[str], source: str, name: str, groups: int) -> PCollection[RawBatch]:
    """Sort texts by their hashes, since a PCollection has no order of its own, and cut them into batches.

    The hashes are divided into `groups` ranges, and one worker sorts each range in memory.
    """
    grouped = texts | beam.Map(_by_hash, groups) | beam.GroupByKey()
    return of_batches(grouped | beam.FlatMap(_sorted_batches, source, name))


def utf8_of(text: object) -> bytes:
    if not isinstance(text, str | None):
        raise InputError(f"tokenmill takes a PCollection of str, and this one holds a {type(text).__name__}.")
    try:
        return (text or "").encode()
    except UnicodeEncodeError:
        raise InputError(f"a text holds a lone surrogate, and so is not valid: {text!s:.60}") from None


def _digest(text: object) -> int:
    return 0 if text is None else xxhash.xxh3_128_intdigest(utf8_of(text))


def _by_hash(text: Any, groups: int) -> tuple[int, Any]:
    return _digest(text) * groups >> 128, text


def _sorted_batches(group: tuple[int, Iterable[Any]], source: str, name: str) -> Iterator[RawBatch]:
    number, unsorted = group
    texts = sorted(unsorted, key=_digest)
    start = sequence = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text or "")
        last = stop == len(texts)
        if last or size >= BATCH_CHARACTERS or stop - start >= BATCH_ROWS:
            origin = Origin(
                unit=number, name=f"{name}-{number}", sequence=sequence, source=source, tallies=[] if last else None
            )
            yield RawBatch(origin=origin, texts=texts[start:stop], ids=[None] * (stop - start))
            start = stop
            sequence += 1
            size = 0
