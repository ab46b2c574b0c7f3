"""Run stages on Beam. Runners fuse them, so a batch passes from one to the next by reference."""

import pickle
from collections.abc import Iterable
from typing import Any

import apache_beam as beam

from tokenmill.schemas.batch import Batch
from tokenmill.stages.stage import Stage
from tokenmill.transforms.composite import PCollection, transform


@transform
def ApplyStages(batches: PCollection[Batch], stages: Iterable[Stage]) -> PCollection[Batch]:
    for stage in stages:
        batches = of_batches(batches | type(stage).__name__ >> beam.Map(_apply, stage))
    return batches


def _apply(batch: Batch, stage: Stage) -> Batch:
    return stage.apply(batch)


def of_batches(collection: Any) -> PCollection[Batch]:
    """Give a collection its type, and so its coder. Beam ignores a step's output type when type checks are off."""
    collection.element_type = Batch
    return collection


class BatchCoder(beam.coders.Coder):
    """Beam measures many batches for its metrics. Its default coder pickles them for that, in a fifth of a build."""

    def encode(self, batch: Batch) -> bytes:
        return pickle.dumps(batch)

    def decode(self, data: bytes) -> Batch:
        return pickle.loads(data)

    def estimate_size(self, batch: Batch) -> int:
        size = batch.text_bytes.sum() if len(batch.text_bytes) else sum(map(len, filter(None, batch.texts)))
        return int(size) + batch.tokens.nbytes


beam.coders.registry.register_coder(Batch, BatchCoder)
