"""Write parts: put each batch down in the workspace, so that only references travel on."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter

import apache_beam as beam
import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.formats.batching import check_fields
from tokenmill.schemas.batch import BadRow, CountedBatch
from tokenmill.schemas.errors import JobError
from tokenmill.schemas.part import ROWS, Part
from tokenmill.schemas.plan import PieceTally, Unit
from tokenmill.schemas.tables import table_of
from tokenmill.storage.parts import finished_part, write_part
from tokenmill.storage.segments import Documents, with_lengths_by_id
from tokenmill.storage.urls import is_local
from tokenmill.storage.workspace import Workspace
from tokenmill.transforms.grouping import Deal, GroupByKey, PCollection


class WriteParts(beam.PTransform):
    """CountedBatches → Parts."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace

    def expand(self, batches: PCollection) -> PCollection:
        return batches | beam.Map(_write, self._workspace)


def _write(batch: CountedBatch, workspace: Workspace) -> Part:
    origin = batch.text.raw.origin
    documents = Documents(part_table(batch), batch.tokens, batch.byte_lengths, batch.text_mask)
    # From a bucket, reading the tokens a second time would cost more than the lengths do.
    if batch.id_lengths is not None and is_local(workspace.root):
        documents = with_lengths_by_id(documents, batch.id_lengths)
    part = write_part(workspace, origin, documents)
    workspace.beat(input_bytes=origin.input_bytes)
    return part


def part_table(batch: CountedBatch) -> pa.Table:
    text, raw = batch.text, batch.text.raw
    count = len(text.texts)
    firsts, pieces, names = zip(*raw.files, strict=True) if raw.files else ((0,), (0,), (None,))
    file_of_row = np.repeat(np.arange(len(firsts)), np.diff([*firsts, count]))
    bad_of_row = np.zeros(count, np.int64)
    bad_of_row[list(raw.bad)] = np.arange(1, len(raw.bad) + 1)
    columns = {
        "start": batch.offsets[:-1],
        "tokens": np.diff(batch.offsets),
        "text_bytes": np.fromiter(map(len, text.utf8), np.int64, count),
        "exact": batch.exact,
        "hash": text.hashes,
        "source": pa.repeat(raw.origin.source, count),
        "file": pa.array(names, pa.string()).take(file_of_row),
        "row": raw.rows if raw.files else pa.nulls(count),
        "id": raw.ids,
        "scored_tokens": batch.scored_tokens,
        "scored_bytes": batch.scored_bytes,
        "straddling_tokens": batch.straddling_tokens,
        "nul_stripped": text.nul_stripped,
        "lost_bytes": batch.lost_bytes,
        "piece": np.array(pieces)[file_of_row],
        "fate": text.fate,
        "blank": np.fromiter(map(str.isspace, text.texts), bool, count),
    }
    for name in BadRow._fields:
        values = [None, *map(attrgetter(name), raw.bad.values())]
        columns[name] = pa.array(values, ROWS.field(name).type).take(bad_of_row)
    return table_of(ROWS, columns)


class SkipFinished(beam.PTransform):
    """Units → the Units with work left, and the Parts that an earlier run finished."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace

    def expand(self, units: PCollection) -> tuple[PCollection, PCollection]:
        outputs = units | beam.FlatMap(_skip_finished, self._workspace).with_outputs("finished", main="units")
        return outputs.units, outputs.finished


def _skip_finished(unit: Unit, workspace: Workspace) -> Iterator[object]:
    sequence = 0
    while part := finished_part(workspace, unit.name, sequence):
        workspace.beat(reused_bytes=part.origin.input_bytes)
        yield beam.pvalue.TaggedOutput("finished", renumbered(part, unit))
        if part.origin.tallies is not None:
            return
        sequence += 1
    yield msgspec.structs.replace(unit, finished=sequence)


def renumbered(part: Part, unit: Unit) -> Part:
    """A finished part in its place in this run's input order, which files added or removed since have changed."""
    origin, numbers = part.origin, [piece.number for piece in unit.pieces]
    tallies = origin.tallies and [
        msgspec.structs.replace(tally, number=number) for tally, number in zip(origin.tallies, numbers, strict=False)
    ]
    return replace(part, origin=msgspec.structs.replace(origin, unit=unit.number, files=numbers, tallies=tallies))


class NumberRows(beam.PTransform):
    """Collections of Parts → Parts that know where in their file their rows begin, dealt to all workers."""

    def expand(self, parts: tuple[PCollection, ...]) -> PCollection:
        keyed = tuple(each | f"By file {index}" >> beam.Map(_by_file) for index, each in enumerate(parts))
        return keyed | GroupByKey() | beam.FlatMap(_number_rows) | Deal(attrgetter("origin.position"))


def _by_file(part: Part) -> tuple[int, Part]:
    origin = part.origin
    return origin.files[0] if origin.files else origin.unit, part


def _number_rows(group: tuple[int, Iterable[Part]]) -> list[Part]:
    numbered: list[Part] = []
    tallies: list[PieceTally] = []
    rows = lines = 0
    for _, grouped in groupby(sorted(group[1], key=attrgetter("origin.position")), attrgetter("origin.unit")):
        parts = list(grouped)
        last = parts[-1].origin
        if last.tallies is None or last.sequence != len(parts) - 1:
            raise JobError(f"the runner lost or repeated a part of unit {last.name}. Run the same command again.")
        numbered += [
            replace(part, segment=msgspec.structs.replace(part.segment, first_row=rows, first_line=lines))
            for part in parts
        ]
        for tally in last.tallies[:1]:
            rows, lines = rows + tally.rows, lines + tally.lines
            tallies.append(tally)
    check_fields(tallies)
    return numbered
