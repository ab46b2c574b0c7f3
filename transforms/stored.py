"""A stored version's shards and dropped rows as collections."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam

from tokenmill.schemas.manifest import DroppedPage
from tokenmill.schemas.part import StoredShard
from tokenmill.storage.dataset.versions import read_manifest, shards_of
from tokenmill.transforms.composite import PCollection, transform

Page = tuple[int, DroppedPage]
"""A page of the ledger, with a number that sorts it among the others."""


@transform
def ListShards(pipeline: Any, root: str, version: int) -> PCollection[StoredShard]:
    return pipeline | beam.Impulse() | beam.FlatMap(stored_shards, root, version) | beam.Reshuffle()


def stored_shards(_: object, root: str, version: int) -> Iterator[Any]:
    for name, split in read_manifest(root, version).splits.items():
        first = 0
        for shard in shards_of(root, split):
            yield StoredShard(name, first, shard)
            first += shard.documents


@transform
def ListDropped(pipeline: Any, root: str, version: int) -> PCollection[Page]:
    return pipeline | beam.Impulse() | beam.FlatMap(_pages, root, version) | beam.Reshuffle()


def _pages(_: object, root: str, version: int) -> Iterable[Page]:
    return enumerate(read_manifest(root, version).ledger.dropped)
