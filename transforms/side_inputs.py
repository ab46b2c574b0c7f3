"""Side inputs that are safe on Beam's Python engine, which the local runner and the DirectRunner use.

If a collection is both a side input and the main input of a later stage, that engine may take the later stage for the
collection's producer. The side input is then empty, without any error, in a few runs out of a hundred. So each side
input is a copy that nothing else reads. ruff refuses Beam's own `AsIter` and its like outside this module.
"""

from typing import Any

import apache_beam as beam

from tokenmill.transforms.composite import PCollection


def as_iter(collection: PCollection[Any]) -> Any:
    return beam.pvalue.AsIter(_copy(collection))


def as_list(collection: PCollection[Any]) -> Any:
    return beam.pvalue.AsList(_copy(collection))


def as_dict(collection: PCollection[Any]) -> Any:
    return beam.pvalue.AsDict(_copy(collection))


def as_singleton(collection: PCollection[Any], **options: Any) -> Any:
    return beam.pvalue.AsSingleton(_copy(collection), **options)


def _copy(collection: PCollection[Any]) -> Any:
    # Each step needs a label of its own, and the number of labels so far gives one.
    label = f"Side input {len(collection.pipeline.applied_labels)}"
    return collection | label >> beam.Map(_same)


def _same(element: Any) -> Any:
    return element
