"""Shuffle: sort train documents by a seeded key, as an external bucket sort through storage.

A worker loads a bucket of documents, sorts it, and writes it as one segment for each narrower range of keys. The
segments of a range make a bucket of the next level. With at most FAN_OUT ranges, requests grow in line with the data.
"""

import math
from collections.abc import Iterable, Iterator
from operator import attrgetter

import apache_beam as beam
import numpy as np

from tokenmill.schemas.keys import bucket_of
from tokenmill.schemas.part import DocumentRefs
from tokenmill.storage import files
from tokenmill.storage.work.gathering import Gather
from tokenmill.storage.work.segments import append_segment
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import PrefixSums, prefix_sums

BUCKET_TOKENS = 1 << 25
FAN_OUT = 256
# A document's row in the table takes as much memory as this many tokens.
ROW_TOKENS = 48

Bucket = tuple[tuple[int, int], Iterable[DocumentRefs]]
"""A bucket's key, which numbers a slice of the input and a range of shuffle keys, and the documents in both."""


def levels_for(tokens: int, bucket_tokens: int = BUCKET_TOKENS) -> int:
    """Return how many levels the sort needs for an estimated number of tokens.

    A wrong estimate changes only the fan-out, never the final order or the size of a bucket.
    """
    return max(1, math.ceil(math.log(max(tokens / bucket_tokens, 1), FAN_OUT)))


@transform
def Shuffle(
    documents: PCollection[DocumentRefs],
    workspace: Workspace,
    levels: int,
    eos: bool,
    bucket_tokens: int = BUCKET_TOKENS,
) -> PCollection[DocumentRefs]:
    """Sort documents by their keys."""
    memory = prefix_sums(documents, "memory", lambda each: each.size + ROW_TOKENS * len(each))
    keyed = documents | beam.Map(_first_bucket, memory, bucket_tokens)
    for level in range(1, levels + 1):
        scatter = beam.FlatMap(_scatter, level, levels, memory, bucket_tokens, workspace, eos)
        keyed = keyed | f"Group {level}" >> beam.GroupByKey() | f"Scatter {level}" >> scatter
    return keyed | "Group last" >> beam.GroupByKey() | beam.Map(_sorted)


def _first_bucket(refs: DocumentRefs, memory: PrefixSums, bucket_tokens: int) -> tuple[tuple[int, int], DocumentRefs]:
    return (memory.before(refs.position) // bucket_tokens, 0), refs


def _sorted(bucket: Bucket) -> DocumentRefs:
    (_, key_range), chunks = bucket
    refs = DocumentRefs.joined(key_range, sorted(chunks, key=attrgetter("position")))
    assert refs.key is not None
    return refs[np.argsort(refs.key, kind="stable")]


def _scatter(
    bucket: Bucket, level: int, levels: int, memory: PrefixSums, bucket_tokens: int, workspace: Workspace, eos: bool
) -> Iterator[tuple[tuple[int, int], DocumentRefs]]:
    """Sort a bucket, write its documents to one file, and yield them under the buckets of the next level."""
    stretch, key_range = bucket[0]
    refs = _sorted(bucket)
    assert refs.key is not None
    buckets = math.ceil(memory.total / bucket_tokens)
    fan_out = 1
    while fan_out**levels < buckets:
        fan_out += 1
    loaded = Gather(refs, eos).documents()
    start = 0
    written = []
    url = workspace.own(f"buckets/{level}-{stretch}-{key_range}")
    with files.publishing(url, workspace.scratch, durable=False) as draft:
        for narrower, piece in refs.cut(bucket_of(refs.key, fan_out**level)):
            segment = append_segment(draft, url, loaded[start : start + len(piece)])
            moved = DocumentRefs.of(stretch, segment, np.arange(len(piece)), piece.tokens, piece.key)
            written.append(((stretch // fan_out, narrower), moved))
            start += len(piece)
    workspace.beat()
    yield from written
