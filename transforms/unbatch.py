"""From batches back to one element for each document, for a user's own pipeline."""

from collections.abc import Iterator
from dataclasses import dataclass

import apache_beam as beam
import numpy as np

from tokenmill.schemas.batch import CountedBatch
from tokenmill.schemas.keys import Array
from tokenmill.schemas.ragged import boundary_mask
from tokenmill.schemas.tables import Fate
from tokenmill.transforms.grouping import PCollection


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenizedText:
    id: str | None
    text: str
    """After cleaning."""
    tokens: Array
    byte_lengths: Array
    text_mask: Array
    exact: bool


class Unbatch(beam.PTransform):
    """Batches with byte lengths → TokenizedTexts. Beam's counters `tokenmill:dropped_REASON` count the other rows."""

    def expand(self, batches: PCollection) -> PCollection:
        return batches | beam.FlatMap(_documents)


def _documents(batch: CountedBatch) -> Iterator[TokenizedText]:
    rows, offsets, mask = batch.text, batch.offsets, batch.text_mask
    if mask is None:
        mask = boundary_mask(offsets, batch.boundaries == 2) if batch.boundaries else np.ones(offsets[-1], bool)
    for row, fate in enumerate(map(Fate, rows.fate)):
        span = slice(offsets[row], offsets[row + 1])
        if fate == Fate.TRAIN and span.stop - span.start == batch.boundaries:
            fate = Fate.NO_TOKENS
        if fate != Fate.TRAIN:
            beam.metrics.Metrics.counter("tokenmill", f"dropped_{fate.name.lower()}").inc()
            continue
        yield TokenizedText(
            id=rows.raw.ids[row],
            text=rows.texts[row],
            tokens=batch.tokens[span],
            byte_lengths=batch.byte_lengths[span],
            text_mask=mask[span],
            exact=bool(batch.exact[row]),
        )
