"""Check every row that was dropped as a copy: its keeper is in train, and their texts are as alike as the rule says.

The similarity is computed exactly, from the sources' words. Only the shingles of such rows and of keepers travel.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.errors import DatasetError, counted
from tokenmill.schemas.keys import HASH, Array, bucket_of, groups, halves
from tokenmill.schemas.part import StoredShard
from tokenmill.schemas.recipe import FUZZY_THRESHOLD
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import DROPPED, column
from tokenmill.schemas.verdict import Verdict
from tokenmill.stages.signatures import shingles_of
from tokenmill.stages.word_measures import WORDS
from tokenmill.storage import files
from tokenmill.storage.dataset.listed_tables import read_identified, read_listed_table
from tokenmill.storage.work import plans
from tokenmill.transforms.composite import MapPairs, PCollection, transform
from tokenmill.transforms.side_inputs import as_dict
from tokenmill.transforms.stored import Page
from tokenmill.transforms.verify.check import Target, manifest_of

# A dropped row's similarity to its keeper is at most this far below the threshold.
TOLERANCE = 0.1
_DOCUMENT = np.dtype([("identity", HASH), ("file", "<i8")])
# A dropped row. Where the record asks a keeper's file for its text, `identity` is the keeper's and `row` is _KEEPER.
_DROP = np.dtype([("identity", HASH), ("keeper", HASH), ("file", "<i8"), ("row", "<i8"), ("is_near", "?")])
_KEEPER = -1
_PLACE = ["keeper", "file", "row"]


@transform
def CheckNearDuplicates(
    inputs: tuple[PCollection[TextBatch], PCollection[StoredShard], PCollection[Page]], target: Target
) -> tuple[PCollection[Verdict], ...]:
    """Takes the sources as they are read again with their WORDS, and the version's shards and dropped rows."""
    batches, shards, pages = inputs
    buckets = 4 + (manifest_of(target).counts.read >> 20)
    by_keeper = (shards | beam.FlatMap(_documents, target, buckets), pages | beam.FlatMap(_drops, target, buckets))
    finding = beam.FlatMap(_find_keepers, target).with_outputs("verdicts", main="wanted")
    found = by_keeper | beam.CoGroupByKey() | finding
    saved = found.wanted | "By file" >> beam.GroupByKey() | MapPairs(_save_wanted, target)
    texts = batches | beam.FlatMap(_shingles, as_dict(saved)) | "By keeper" >> beam.GroupByKey()
    return found.verdicts, texts | beam.FlatMap(_compare, target)


def _by_bucket(records: Array, name: str, buckets: int) -> Iterator[tuple[int, bytes]]:
    for bucket, own in groups(bucket_of(halves(records[name])[0], buckets)):
        yield bucket, records[own].tobytes()


def _documents(listed: StoredShard, target: Target, buckets: int) -> Iterator[tuple[int, bytes]]:
    if listed.split != TRAIN:
        return
    try:
        table = read_identified(target.root, listed.shard, "source", "file")
    except DatasetError:  # The check of the shard reports this.
        return
    documents = np.empty(len(table), _DOCUMENT)
    documents["identity"], documents["file"] = column(table, "identity"), plans.file_numbers(target.workspace, table)
    yield from _by_bucket(documents, "identity", buckets)


def _drops(page: Page, target: Target, buckets: int) -> Iterator[tuple[int, bytes]]:
    table = read_listed_table(target.root, page[1].file, DROPPED)
    table = table.filter(pc.field("reason").isin(pa.array(["duplicate", "near_duplicate"])))
    if not len(table):
        return
    drops = np.empty(len(table), _DROP)
    drops["identity"], drops["keeper"] = column(table, "identity"), column(table, "displaced_by")
    drops["file"], drops["row"] = plans.file_numbers(target.workspace, table), column(table, "row")
    drops["is_near"] = column(table, "reason") == "near_duplicate"
    yield from _by_bucket(drops, "keeper", buckets)


def _problem(target: Target, file: int, rows: Iterable[int], fault: str) -> Verdict:
    listed = sorted(set(rows))
    place = "input files that are gone" if file == plans.NO_FILE else plans.input_file(target.workspace, file).url
    return Verdict(problems=[f"{place}: {counted(len(listed), 'row')} {fault} (first: row {listed[0]})."])


def _find_keepers(joined: tuple[int, Any], target: Target) -> Iterator[Any]:
    document_chunks, drop_chunks = joined[1]
    documents = np.frombuffer(b"".join(document_chunks), _DOCUMENT)
    documents = documents[np.argsort(documents["identity"])]
    drops = np.frombuffer(b"".join(drop_chunks), _DROP)
    has_keeper = np.isin(drops["keeper"], documents["identity"])
    # After a takedown without sources, a copy whose keeper has left waits for the next refresh.
    index = manifest_of(target).index
    may_wait = bool(index and not index.is_complete) & (~drops["is_near"] | (drops["keeper"] == b""))
    orphans = drops[~has_keeper & ~may_wait]
    for file, own in groups(orphans["file"]):
        problem = _problem(target, file, orphans["row"][own].tolist(), "dropped as a copy of a text that train lacks")
        yield beam.pvalue.TaggedOutput("verdicts", problem)

    near = drops[has_keeper & drops["is_near"]]
    for file, own in groups(near["file"]):
        yield file, near[own].tobytes()
    keepers = near.copy()
    keepers["identity"], keepers["row"] = near["keeper"], _KEEPER
    keepers = np.unique(keepers)
    for file, own in groups(documents["file"][np.searchsorted(documents["identity"], keepers["identity"])]):
        yield file, keepers[own].tobytes()


def _save_wanted(file: int, chunks: Iterable[bytes], target: Target) -> tuple[int, str]:
    wanted = np.frombuffer(b"".join(chunks), _DROP)
    url = target.workspace.own(f"wanted/{file}")
    files.write(url, wanted[np.argsort(wanted["identity"])].tobytes(), target.workspace.scratch, durable=False)
    return file, url


@lru_cache(1)
def _load_wanted(url: str) -> tuple[Array, Array]:
    wanted = np.frombuffer(files.read(url), _DROP)
    return wanted, np.ascontiguousarray(wanted["identity"])


def _shingles(batch: TextBatch, saved: dict[int, str]) -> Iterator[tuple[tuple[bytes, int], tuple[int, bytes]]]:
    """Yield the shingles of each wanted text, under the keeper and the dropped row's file."""
    stops = [*(first for first, _, _ in batch.files[1:]), len(batch.texts)]
    for (first, piece, _), stop in zip(batch.files, stops, strict=False):
        if batch.origin.files[piece] not in saved:
            continue
        wanted, identities = _load_wanted(saved[batch.origin.files[piece]])
        rows = first + np.flatnonzero([bool(text) for text in batch.texts[first:stop]])
        distinct, places = np.unique(batch.identities[rows], return_index=True)
        starts, ends = (np.searchsorted(identities, distinct, side) for side in ("left", "right"))
        for at in np.flatnonzero(ends > starts):
            words = np.frombuffer(batch.measures[WORDS][int(rows[places[at]])].as_py(), np.uint32)
            shingles, own = np.unique(shingles_of(words)).tobytes(), wanted[starts[at] : ends[at]]
            # Exact copies of one dropped text need one comparison.
            for keeper, file, row in own[np.unique(own[["keeper", "file"]], return_index=True)[1]][_PLACE].tolist():
                yield (keeper, file), (row, shingles)


def _compare(group: tuple[tuple[bytes, int], Iterable[tuple[int, bytes]]], target: Target) -> Iterator[Verdict]:
    (_, file), texts = group
    keeper = next((np.frombuffer(shingles, np.uint64) for row, shingles in texts if row == _KEEPER), None)
    if keeper is None:  # The keeper's row has changed in its source, which the audit reports.
        return
    least = (manifest_of(target).recipe.get("fuzzy_threshold") or FUZZY_THRESHOLD) - TOLERANCE
    unlike = []
    for row, data in texts:
        shingles = np.frombuffer(data, np.uint64)
        shared = len(np.intersect1d(keeper, shingles, assume_unique=True))
        if shared + 1e-9 < least * max(len(keeper) + len(shingles) - shared, 1):
            unlike.append(row)
    if unlike:
        yield _problem(target, file, unlike, f"dropped as near_duplicate, with a similarity below {least:.2g}")
