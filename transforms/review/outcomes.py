"""Sort the selected rows by what has to be done with them. Nothing is written to the dataset here."""

from collections.abc import Iterator
from itertools import starmap
from typing import Any, NamedTuple

import apache_beam as beam
import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.schemas.keys import Array, Purpose, groups, seeded_keys
from tokenmill.schemas.part import DocumentRefs, Kind, Part, Segment
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.tables import column, with_columns
from tokenmill.selection.held_out import HeldOut
from tokenmill.selection.rows import file_numbers, has_tokens, is_stored, results_of
from tokenmill.selection.settling import Settled, claims_of, settle
from tokenmill.selection.tally import Tally, tally_of
from tokenmill.storage.work import plans
from tokenmill.storage.work.parts import rows_of
from tokenmill.storage.work.segments import read_table, save_table
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import Join
from tokenmill.transforms.select.step import Selection
from tokenmill.transforms.write.shards import documents_schema


class Outcomes(NamedTuple):
    tallies: PCollection[Tally]
    entering: PCollection[DocumentRefs]
    """The documents that enter train, and whose tokens this run has made."""
    wanted: PCollection[tuple[int, pa.Table]]
    """The other rows that enter train, by the number of their file."""
    held_out: PCollection[tuple[str, DocumentRefs]]
    """The documents of new held-out splits, with their ranks as keys."""
    dropping: PCollection[Part]
    """The parts that have dropped rows, other than the parent's pages."""
    pages: PCollection[Part]
    settled: PCollection[Settled] | None
    """What becomes of each of the parent's shards, if there is a parent."""


# A row that has to be read again is known by these columns, and by the steps' results.
WANTED = ["row", "identity", "tokens"]
_TAGS = ("entering", "wanted", "held_out", "dropping", "pages", "shards", "claims")


@transform
def SortOutcomes(parts: PCollection[Part], selection: Selection) -> Outcomes:
    workspace, held_out = selection.job.workspace, selection.side("held_out")
    outputs = parts | beam.FlatMap(_sort, held_out, workspace).with_outputs(*_TAGS, main="tallies")
    tallies, settled = outputs.tallies, None
    if selection.job.plan.parent:
        fields = selection.side("fields") if selection.job.fields else None
        settling = beam.FlatMap(_settle, held_out, fields, workspace).with_outputs("tallies", main="settled")
        shards = (outputs.shards, outputs.claims) | beam.CoGroupByKey() | settling
        tallies, settled = (tallies, shards.tallies) | Join(), shards.settled
    return Outcomes(
        tallies, outputs.entering, outputs.wanted, outputs.held_out, outputs.dropping, outputs.pages, settled
    )


def references(part: Part, rows: Array, workspace: Workspace) -> DocumentRefs:
    """Refer to train documents in a part. If train is shuffled, they get the key that their text gives them."""
    table, _ = rows_of(part)
    seed = plans.read_plan(workspace).recipe.shuffle_seed
    keys = None if seed is None else seeded_keys(column(table, "identity")[rows], Purpose.SHUFFLE, seed)
    return DocumentRefs.of(
        part.position, _with_results(part, len(table), workspace), rows, column(table, "tokens")[rows], keys
    )


def _with_results(part: Part, count: int, workspace: Workspace) -> Segment:
    """Return the part's segment, with a table that also has what the steps say about its documents."""
    results = results_of(part, count, plans.read_plan(workspace).recipe)
    if not results:
        return part.tokens
    table = with_columns(read_table(part.tokens), results)
    saved = save_table(table, workspace.own(f"index/results-{part.position}"), workspace.scratch)
    documents = msgspec.structs.replace(saved, kind="arrow")
    return msgspec.structs.replace(part.tokens, documents=documents, first_row=0, first_line=0)


def _sort(part: Part, held_out: HeldOut, workspace: Workspace) -> Iterator[Any]:
    yield tally_of(part, workspace)
    yield from starmap(beam.pvalue.TaggedOutput, _outcomes(part, held_out, workspace))


def _outcomes(part: Part, held_out: HeldOut, workspace: Workspace) -> Iterator[tuple[str, Any]]:
    table, status = rows_of(part)
    enters, is_tokenized = (status == Status.TRAIN) & ~is_stored(part, table), has_tokens(part, table)
    if (enters & is_tokenized).any():
        yield "entering", references(part, np.flatnonzero(enters & is_tokenized), workspace)
    wanted = np.flatnonzero(enters & ~is_tokenized)
    recipe = plans.read_plan(workspace).recipe
    if len(wanted):
        known = with_columns(table.select(WANTED), results_of(part, len(table), recipe))
        for file, own in groups(file_numbers(part, table)[wanted]):
            yield "wanted", (file, known.take(wanted[own]))

    ranks, rows = held_out.in_part(part)
    if not plans.read_plan(workspace).parent:
        splits = held_out.table["split"].take(ranks).to_numpy()
        for name in dict.fromkeys(splits):
            own_rows = rows[splits == name]
            tokens = column(table, "tokens")[own_rows]
            yield (
                "held_out",
                (name, DocumentRefs.of(part.position, part.tokens, own_rows, tokens, ranks[splits == name])),
            )

    if part.kind == Kind.PAGE:
        yield "pages", part
    elif (status >= Status.BAD_ROW).any():
        yield "dropping", part
    if part.kind == Kind.SHARD:
        yield "shards", (part.position, part)
    else:
        yield from (("claims", each) for each in claims_of(part, recipe))


def _settle(joined: Any, held_out: HeldOut, fields: bytes | None, workspace: Workspace) -> Iterator[Any]:
    _, ((part,), claims) = joined
    settled, tally = settle(part, claims, held_out, documents_schema(plans.read_plan(workspace), fields), workspace)
    yield settled
    yield beam.pvalue.TaggedOutput("tallies", tally)
