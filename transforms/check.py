"""Check shards: checksums, ids, boundaries, lengths, masks and counts, and that no held-out text is in train."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import apache_beam as beam
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.errors import DatasetError
from tokenmill.schemas.keys import Array, among
from tokenmill.schemas.manifest import Manifest, Shard, Summary
from tokenmill.schemas.recipe import TRAIN
from tokenmill.schemas.tables import HELD_OUT, VOCABULARY, column, summarize
from tokenmill.schemas.verdict import Verdict
from tokenmill.storage import files
from tokenmill.storage.listed_tables import read_listed_table
from tokenmill.storage.shard_reader import read_documents_table, stream_shard
from tokenmill.storage.urls import join
from tokenmill.storage.versions import read_manifest
from tokenmill.storage.workspace import Workspace
from tokenmill.transforms.grouping import GroupByKey, PCollection
from tokenmill.transforms.shards import Listed

if TYPE_CHECKING:
    from tokenmill.tokenization.checking import Checker


class Subject(NamedTuple):
    """The version that is being verified, and a workspace outside it."""

    root: str
    version: int
    workspace: Workspace


@lru_cache(1)
def manifest_of(subject: Subject) -> Manifest:
    return read_manifest(subject.root, subject.version)


@lru_cache(1)
def held_out_of(subject: Subject) -> tuple[pa.Table, Array]:
    """The ledger's held-out documents that the version stores, and the sorted hashes of all there ever were."""
    table = read_listed_table(subject.root, manifest_of(subject).ledger.held_out, HELD_OUT)
    return table.filter(pc.not_equal(table["state"], "withdrawn")), np.sort(column(table, "hash"))


def held_out_rows(subject: Subject, listed: Listed) -> pa.Table:
    split, first, shard = listed
    stored = held_out_of(subject)[0]
    return stored.filter(pc.equal(stored["split"], split))[first : first + shard.documents]


@lru_cache(1)
def _checker(subject: Subject) -> "Checker":
    from tokenmill.tokenization.checking import Checker

    manifest = manifest_of(subject)
    return Checker(manifest, read_listed_table(subject.root, manifest.tokenizer.vocabulary, VOCABULARY))


class CheckShards(beam.PTransform):
    """Listed shards → Verdicts."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self._subject = subject

    def expand(self, shards: PCollection) -> PCollection:
        return shards | beam.Map(check_shard, self._subject)


def check_shard(listed: Listed, subject: Subject) -> Verdict:
    shard = listed[2]
    found: dict[str, str] = {}
    try:
        table = read_documents_table(subject.root, shard)
        found |= {
            fault: f"{join(subject.root, shard.files.documents.path)} {fault}."
            for fault in _table_faults(listed, table, subject)
        }
        first = 0
        for documents in stream_shard(subject.root, shard, table):
            if documents.tokens.dtype != manifest_of(subject).tokenizer.dtype:
                raise DatasetError(f"{join(subject.root, shard.files.tokens.path)} is not of the manifest's dtype.")
            for row, array, fault in _checker(subject).problems(documents):
                url = join(subject.root, getattr(shard.files, array).path)
                found.setdefault(fault, f"{url}: document {first + row} {fault}.")
            first += len(documents.table)
            subject.workspace.beat(input_bytes=_stored_bytes(shard, len(documents.tokens)))
    except DatasetError as error:
        found = {"damage": str(error)}  # Whatever else was found follows from this.
    return Verdict(shards=1, documents=shard.documents, tokens=shard.tokens, problems=list(found.values()))


def _stored_bytes(shard: Shard, tokens: int) -> int:
    return sum(file.bytes for file in shard.files) * tokens // shard.tokens


def _table_faults(listed: Listed, table: pa.Table, subject: Subject) -> Iterator[str]:
    split, _, shard = listed
    hashes, summary = column(table, "hash"), summarize(table)
    if wrong := [name for name in Summary.__struct_fields__ if getattr(summary, name) != getattr(shard, name)]:
        yield f"does not add up to the manifest's {', '.join(wrong)}"
    if hashlib.sha256(hashes.tobytes()).hexdigest() != shard.hashes_sha256:
        yield "does not have the hashes that the manifest digests"
    if split != TRAIN:
        if not np.array_equal(hashes, column(held_out_rows(subject, listed), "hash")):
            yield "does not have the held-out texts that the ledger lists"
    elif (leaked := among(hashes, held_out_of(subject)[1])).any():
        yield f"has {leaked.sum():,} held-out texts in train, the first as document {leaked.argmax()}"


class ReportVerdict(beam.PTransform):
    """Collections of Verdicts → nothing. Their sum goes to storage, where the launcher finds it."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace

    def expand(self, verdicts: tuple[PCollection, ...]) -> PCollection:
        keyed = tuple(each | f"Key {index}" >> beam.Map(_one_key) for index, each in enumerate(verdicts))
        return keyed | GroupByKey() | beam.Map(_report, self._workspace)


def _one_key(verdict: Verdict) -> tuple[int, Verdict]:
    return 0, verdict


def _report(group: tuple[int, Iterable[Verdict]], workspace: Workspace) -> None:
    total = Verdict()
    for verdict in group[1]:
        total.add(verdict)
    files.write(workspace.own("verdict.json"), msgspec.json.encode(total), workspace.scratch)
