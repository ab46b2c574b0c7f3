"""From the texts of a user's own pipeline to batches of rows."""

from collections.abc import Iterable, Iterator

import apache_beam as beam
import xxhash

from tokenmill.formats.batching import BATCH_CHARACTERS, BATCH_ROWS
from tokenmill.schemas.batch import RawBatch
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.plan import Origin
from tokenmill.transforms.batch_coder import coded
from tokenmill.transforms.grouping import GroupByKey, PCollection

_GATHERED_BYTES = 1 << 20


class BatchTexts(beam.PTransform):
    """Texts, or (id, text) pairs of strings → batches. Nothing passes through the runner's shuffle."""

    def expand(self, texts: PCollection) -> PCollection:
        gather = beam.BatchElements(_GATHERED_BYTES, _GATHERED_BYTES, element_size_fn=_size, record_metrics=False)
        return coded(texts | gather | beam.Map(_batch), RawBatch)


def _utf8(text: object) -> bytes:
    if not isinstance(text, str | None):
        raise InputError(f"tokenmill takes a PCollection of str, and this one holds a {type(text).__name__}.")
    try:
        return (text or "").encode()
    except UnicodeEncodeError:
        raise InputError(f"a text holds a lone surrogate, and so is not valid: {text!s:.60}") from None


def _row(element: object) -> tuple[str | None, object]:
    is_pair = isinstance(element, tuple) and len(element) == 2 and isinstance(element[0], str)
    return element if is_pair else (None, element)  # type: ignore[return-value]


def _size(element: object) -> int:
    return len(_utf8(_row(element)[1])) + 1


def _batch(elements: object) -> RawBatch:
    ids, texts = map(list, zip(*map(_row, elements), strict=True))  # type: ignore[call-overload]
    return RawBatch(origin=Origin(unit=0, name="", sequence=0, source=""), texts=texts, ids=ids)


class SortTexts(beam.PTransform):
    """Texts → RawBatches for a dataset. Such texts have no order, so they take that of their hashes.

    One worker sorts each of the `groups` in memory: choose enough that a group is some hundreds of MB at most.
    """

    def __init__(self, source: str, name: str, groups: int) -> None:
        super().__init__()
        self._source, self._name, self._groups = source, name, groups

    def expand(self, texts: PCollection) -> PCollection:
        groups = texts | beam.Map(_by_hash, self._groups) | GroupByKey()
        return coded(groups | beam.FlatMap(_sorted_batches, self._source, self._name), RawBatch)


def _digest(text: object) -> int:
    return 0 if text is None else xxhash.xxh3_128_intdigest(_utf8(text))


def _by_hash(text: object, groups: int) -> tuple[int, object]:
    return _digest(text) * groups >> 128, text


def _sorted_batches(group: tuple[int, Iterable[str | None]], source: str, name: str) -> Iterator[RawBatch]:
    number, texts = group[0], sorted(group[1], key=_digest)
    start = sequence = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text or "")
        last = stop == len(texts)
        if last or size >= BATCH_CHARACTERS or stop - start >= BATCH_ROWS:
            origin = Origin(
                unit=number, name=f"{name}-{number}", sequence=sequence, source=source, tallies=[] if last else None
            )
            yield RawBatch(origin=origin, texts=texts[start:stop], ids=[None] * (stop - start))
            start, sequence, size = stop, sequence + 1, 0
