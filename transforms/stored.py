"""A stored version's shards and dropped rows as collections, for a refresh and for verify."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import apache_beam as beam

from tokenmill.schemas.manifest import Shard
from tokenmill.storage.dataset.versions import read_manifest, shards_of
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.write.dropped import Page


class StoredShard(NamedTuple):
    split: str
    first: int
    """The index of its first document in the split."""
    shard: Shard


@transform
def ListShards(pipeline: Any, root: str, version: int) -> PCollection[StoredShard]:
    return pipeline | beam.Impulse() | beam.FlatMap(_shards, root, version) | beam.Reshuffle()


def _shards(_: object, root: str, version: int) -> Iterator[Any]:
    for name, split in read_manifest(root, version).splits.items():
        first = 0
        for shard in shards_of(root, split):
            yield StoredShard(name, first, shard)
            first += shard.documents


@transform
def ListDropped(pipeline: Any, root: str, version: int) -> PCollection[Page]:
    """The pages are numbered from below zero, so that they come before any new ones."""
    return pipeline | beam.Impulse() | beam.FlatMap(_pages, root, version) | beam.Reshuffle()


def _pages(_: object, root: str, version: int) -> Iterable[Page]:
    pages = read_manifest(root, version).ledger.dropped
    return enumerate(pages, -len(pages))
