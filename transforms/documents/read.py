"""Read: from the plan's units to batches of rows."""

from collections.abc import Iterator, Mapping
from typing import Any

import apache_beam as beam
import msgspec

from tokenmill.formats.batching import UnitReader
from tokenmill.schemas.batch import RawBatch
from tokenmill.schemas.plan import Unit
from tokenmill.storage import files, rate_limits
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.documents.apply import of_batches


@transform
def ReadPlan(pipeline: Any, workspace: Workspace) -> PCollection[Unit]:
    return pipeline | beam.Impulse() | beam.FlatMap(lambda _: plans.read_units(workspace)) | beam.Reshuffle()


@transform
def ReadDocuments(
    units: PCollection[Unit], readers: Mapping[str, UnitReader], workspace: Workspace, spool: bool = False
) -> PCollection[RawBatch]:
    """Read each unit of input into batches of rows.

    With `spool`, a unit that one worker must read alone, such as a large .gz file, is first written to the workspace
    as batches, which all workers then share. The texts never pass through the runner's shuffle.
    """
    if spool:
        units = units | beam.FlatMap(_spool, readers, workspace) | beam.Reshuffle()
    return of_batches(units | beam.FlatMap(_batches, readers, workspace))


def _spool(unit: Unit, readers: Mapping[str, UnitReader], workspace: Workspace) -> Iterator[Any]:
    """The URLs of the unit's batches, or the unit itself if it needs no spooling."""
    if not unit.spread:
        yield unit
        return
    for batch in _batches(unit, readers, workspace):
        url = workspace.own(f"texts/{unit.name}-{batch.origin.sequence}")
        files.write(url, msgspec.msgpack.encode(batch), workspace.scratch, durable=False)
        workspace.beat()
        yield url


def _batches(work: Any, readers: Mapping[str, UnitReader], workspace: Workspace) -> Iterator[RawBatch]:
    if isinstance(work, Unit):
        batches = readers[work.pieces[0].file.source].batches(work)
        with rate_limits.reported_to(workspace.report_wait):
            yield from (batch for batch in batches if batch.origin.sequence >= work.finished)
    else:
        yield msgspec.msgpack.decode(files.read(work), type=RawBatch)
