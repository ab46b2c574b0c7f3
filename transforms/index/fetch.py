"""Fetch: read and tokenize the rows that enter train, and whose tokens neither the parent nor this run has."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from tokenmill.formats.planning import unit_name
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.part import Kind, Part
from tokenmill.schemas.plan import Piece, Unit
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.step_columns import Role
from tokenmill.schemas.steps import fields_of
from tokenmill.schemas.tables import column, parquet_bytes, parse_parquet
from tokenmill.selection.job import Job
from tokenmill.selection.rows import described, noting
from tokenmill.storage import files
from tokenmill.storage.work import plans
from tokenmill.storage.work.parts import rows_of
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import MapPairs, PCollection, transform
from tokenmill.transforms.documents.apply import ApplyStages
from tokenmill.transforms.documents.read import ReadDocuments
from tokenmill.transforms.write.parts import WriteParts


@transform
def FetchRows(wanted: PCollection[tuple[int, pa.Table]], job: Job) -> PCollection[Part]:
    """Takes each wanted row's `row`, `identity`, `tokens` and the steps' results, under the number of its file."""
    workspace = job.workspace
    units = wanted | beam.GroupByKey() | MapPairs(_unit, workspace, job.digests)
    batches = units | ReadDocuments(job.readers, workspace) | ApplyStages([*job.text_stages, *job.token_stages])
    return batches | WriteParts(workspace) | beam.Map(_checked, workspace)


def _url(workspace: Workspace, file_number: int) -> str:
    return workspace.own(f"index/wanted-{file_number}")


def _unit(number: int, tables: Iterable[Any], workspace: Workspace, digests: dict[str, str]) -> Unit:
    wanted = pa.concat_tables(tables).sort_by("row")
    files.write(_url(workspace, number), parquet_bytes(wanted), workspace.scratch, durable=False)
    file, rows = plans.input_file(workspace, number), wanted["row"].to_pylist()
    pieces = [Piece(number, file, 0, file.size)]
    return Unit(number=number, name=unit_name(digests[file.source], pieces, rows), pieces=pieces, only_rows=rows)


def _checked(part: Part, workspace: Workspace) -> Part:
    """The selection has judged these rows by the index, so each must still be what the index says."""
    table, status = rows_of(part)
    wanted = parse_parquet(files.read(_url(workspace, part.batch.unit)))
    wanted = wanted.take(np.searchsorted(column(wanted, "row"), column(table, "row")))
    differs = status != Status.TRAIN
    for name in ("identity", "tokens"):
        differs |= column(table, name) != column(wanted, name)
    if differs.any():
        raise InputError(
            f"{described(table, int(differs.argmax()))} no longer gives the text that it gave when it was last read, "
            "although neither its file nor the code of --apply has changed. If that function reads files, name them "
            "with --apply-files. To read all rows again, give --accept-new-code."
        )
    results = {field.name: wanted[field.name] for field in fields_of(plans.read_plan(workspace).recipe, Role.RESULT)}
    return noting(replace(part, kind=Kind.FETCHED), np.arange(len(table)), **results)
