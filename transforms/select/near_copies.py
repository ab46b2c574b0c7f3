"""Keep near copies out of train: documents that hold most of a held-out text, or of a text of `decontaminate`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.keys import Array
from tokenmill.schemas.listed_file import File
from tokenmill.schemas.overlap import SplitOverlap
from tokenmill.schemas.part import Extent, Part
from tokenmill.schemas.protected import SHINGLES, TEXTS, distinct_texts, with_words
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.tables import arrow, column, parquet_bytes, strings, table_of
from tokenmill.selection.held_out import HeldOut
from tokenmill.selection.job import Job
from tokenmill.selection.rows import dropping
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.work import plans
from tokenmill.storage.work.parts import rows_of, words_of_part
from tokenmill.storage.work.segments import load_table, save_table
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import Merge
from tokenmill.transforms.select.shingle_tables import as_places, gather_texts, matcher_of, save_texts
from tokenmill.transforms.select.step import Selection

if TYPE_CHECKING:
    from tokenmill.overlap.measure import Meter

_HASH = TEXTS.field("hash").type


@dataclass(frozen=True)
class Protected:
    active: Extent
    """The table of TEXTS that this run keeps out of train."""
    to_store: Extent | None
    """All such texts, for the ledger. None if the parent's file has them."""
    has_named: bool
    """Whether the user named any. No quota has then searched for their near copies."""


def is_needed(job: Job) -> bool:
    return job.known_texts is not None


def select(parts: PCollection[Part], selection: Selection) -> PCollection[Part]:
    """Search the parts that have words. The others were searched for the same texts by an earlier run."""
    job, workspace = selection.job, selection.job.workspace
    saved: Any = []
    if not job.plan.parent and job.recipe.near_copies == "drop":
        saved = beam.pvalue.AsIter(parts | beam.FlatMap(_save_held_out, selection.side("held_out"), workspace))
    protected = parts.pipeline | beam.Impulse() | beam.Map(_protect, saved, job.known_texts, workspace)
    selection.results["protected"] = protected
    outputs = parts | beam.FlatMap(_mark, selection.side("protected")).with_outputs("counts", main="parts")
    selection.results["near_copies"] = outputs.counts | Merge(_summed)
    return outputs.parts


def _save_held_out(part: Part, held_out: HeldOut, workspace: Workspace) -> Iterator[tuple[int, Extent]]:
    ranks, rows = held_out.in_part(part)
    if len(rows):
        columns = {"key": ranks, **{name: held_out.table[name].take(ranks) for name in ("split", "named")}}
        yield save_texts(part, rows, columns, workspace, "held-out")


def _protect(_: object, saved: Iterable[Any], known: Extent, workspace: Workspace) -> Protected:
    """Gather the newly held-out texts, those that the parent or the donor stores, and the `known` ones."""
    plan = plans.read_plan(workspace)
    recipe, stored, file = plan.recipe, SHINGLES.empty_table(), None
    if plan.holder:
        root, holder = plans.read_holder(workspace)
        if file := holder.ledger.shingles:
            stored = read_listed_table(root, file, SHINGLES)
    stays = pc.field("split").is_null() & pc.field("source").isin(strings(plan.stored_benchmarks))
    staying = stored.filter(stays | pc.field("split").is_valid() if plan.parent else stays)
    inherited = table_of(TEXTS, dict.fromkeys(("key", "excerpt"), pa.nulls(len(staying))), staying)
    read, given = gather_texts(saved).sort_by("key"), load_table(known)
    # A donor has given all its held-out texts, but perhaps only as a lossy tokenizer spells them.
    new = [with_words(given, read)] if plan.donor else [read, given]
    texts = distinct_texts(pa.concat_tables([*new, inherited]))
    is_held_out = pc.field("split").is_valid()
    texts = pa.concat_tables([texts.filter(is_held_out), texts.filter(~is_held_out)])
    active = whole = save_table(texts, workspace.own("texts/all"), workspace.scratch)
    if recipe.near_copies == "keep":
        active = save_table(texts.filter(~is_held_out), workspace.own("texts/active"), workspace.scratch)
    is_stored = file and plan.inherits_files and stored.equals(table_of(SHINGLES, {}, texts))
    return Protected(active, None if is_stored else whole, bool(column(texts, "named").any()))


def publish_shingles(texts: Extent, workspace: Workspace) -> File:
    data = parquet_bytes(table_of(SHINGLES, {}, load_table(texts)), plain=True)
    return workspace.publish("ledger/shingles-{}.parquet", data)


def _summed(counters: list[Counter[bytes]]) -> Counter[bytes]:
    return sum(counters, Counter())


def _matches(saved: Extent, words: tuple[Array, Array], hashes: Array, rows: Array) -> tuple[Array, Counter[bytes]]:
    """Rows of: one of these rows, and the first text that it matches. Also how many rows each text matches."""
    from tokenmill.overlap.matcher import ENOUGH_MATCHES
    from tokenmill.overlap.words import Words

    texts, matcher = matcher_of(saved)
    # A text without words is found by its hash alone.
    wordless = np.flatnonzero(column(texts, "words") == 0)
    same = (
        pc.index_in(arrow(hashes[rows], _HASH), texts["hash"].take(wordless).combine_chunks()).fill_null(-1).to_numpy()
    )
    exact = np.column_stack([rows[same >= 0], wordless[same[same >= 0]]])
    pairs = np.unique(np.concatenate([matcher.find(Words(*words), rows, ENOUGH_MATCHES), exact]), axis=0)
    matched, counts = np.unique(pairs[:, 1], return_counts=True)
    by_hash = dict(zip(texts["hash"].take(matched).to_pylist(), counts.tolist(), strict=True))
    return pairs[np.unique(pairs[:, 0], return_index=True)[1]], Counter(by_hash)


def _causes(saved: Extent, matched: Array) -> pa.DictionaryArray:
    """For the ledger, the names of these texts."""
    distinct, indices = np.unique(matched, return_inverse=True)
    texts = matcher_of(saved)[0].select(["hash", "split", "source", "file", "row"]).take(distinct).to_pylist()
    return pa.DictionaryArray.from_arrays(indices.astype(np.int32), pa.array(map(named, texts), pa.string()))


def named(text: dict[str, Any]) -> str:
    """A row of TEXTS in words, with its hash first."""
    place = f", row {text['row']} of {text['file']}" if text["file"] else ""
    return f'{text["hash"].hex()} ({text["split"] or "kept out"}{place} in source "{text["source"]}")'


def _mark(part: Part, protected: Protected) -> Iterator[Any]:
    if not part.words:
        yield part
        return
    table, status = rows_of(part)
    trains = np.flatnonzero(status == Status.TRAIN)
    if part.suspects is not None and not protected.has_named:
        trains = part.suspects[status[part.suspects] == Status.TRAIN]
    pairs, counts = _matches(protected.active, words_of_part(part), column(table, "identity"), trains)
    if len(pairs):
        rows, matched = pairs.T
        texts = matcher_of(protected.active)[0].select(["hash", "split"]).take(matched)
        is_held_out, causes = texts["split"].is_valid().to_numpy(), _causes(protected.active, matched)
        for reason, own in (("near_copy", is_held_out), ("contaminated", ~is_held_out)):
            part = dropping(part, rows[own], reason, cause=causes.filter(own), displaced_by=texts["hash"].filter(own))
        yield beam.pvalue.TaggedOutput("counts", counts)
    yield part


@transform
def MeasureOverlap(parts: PCollection[Part], protected: PCollection[Protected]) -> PCollection[dict[str, SplitOverlap]]:
    """How much of the protected texts is left in train."""
    side = beam.pvalue.AsSingleton(protected)
    return parts | beam.Map(_measure, side) | Merge(merged_findings) | beam.Map(_figures, side)


@lru_cache(1)
def meter_of(extent: Extent) -> "Meter":
    from tokenmill.overlap.measure import Meter

    return Meter(load_table(extent))


def merged_findings(many: list[Any]) -> Any:
    return many[0].merged(many)


def _measure(part: Part, protected: Protected) -> Any:
    from tokenmill.overlap.words import Words

    (table, status), no_matches = rows_of(part), np.empty((0, 2), np.int64)
    trains = np.flatnonzero(status == Status.TRAIN)
    return meter_of(protected.active).measure(Words(*words_of_part(part)), trains, as_places(table), no_matches)


def _figures(findings: Any, protected: Protected) -> dict[str, SplitOverlap]:
    return meter_of(protected.active).figures(findings)
