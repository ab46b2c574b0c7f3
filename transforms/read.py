"""Read: from the plan's units to batches of rows."""

from collections.abc import Iterator, Mapping
from operator import attrgetter

import apache_beam as beam
import msgspec

from tokenmill.formats.batching import UnitReader
from tokenmill.schemas.batch import RawBatch
from tokenmill.schemas.plan import Unit
from tokenmill.storage import files, plans
from tokenmill.storage.workspace import Workspace
from tokenmill.transforms.batch_coder import coded
from tokenmill.transforms.grouping import Deal, PCollection


class ReadPlan(beam.PTransform):
    """The pipeline → Units, dealt to all workers."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        self._workspace = workspace

    def expand(self, begin: PCollection) -> PCollection:
        return begin | beam.Impulse() | beam.FlatMap(_units, self._workspace) | Deal(attrgetter("number"))


def _units(_: object, workspace: Workspace) -> Iterator[Unit]:
    return plans.read_units(workspace)


class ReadDocuments(beam.PTransform):
    """Units → RawBatches.

    With `spread`, a unit that one worker must read alone, such as a large .gz file, is first put down in the
    workspace as batches, which all workers then take up. The texts never pass through the runner's shuffle.
    """

    def __init__(self, readers: Mapping[str, UnitReader], workspace: Workspace, *, spread: bool = False) -> None:
        super().__init__()
        self._readers, self._workspace, self._spread = readers, workspace, spread

    def expand(self, units: PCollection) -> PCollection:
        if self._spread:
            units = units | beam.FlatMap(_put_down, self._readers, self._workspace) | Deal(_name)
        return coded(units | beam.FlatMap(_batches, self._readers), RawBatch)


def _unfinished(unit: Unit, readers: Mapping[str, UnitReader]) -> Iterator[RawBatch]:
    batches = readers[unit.pieces[0].file.source].batches(unit)
    return (batch for batch in batches if batch.origin.sequence >= unit.finished)


def _put_down(unit: Unit, readers: Mapping[str, UnitReader], workspace: Workspace) -> Iterator[object]:
    if not unit.spread:
        yield unit
        return
    for batch in _unfinished(unit, readers):
        url = workspace.own(f"texts/{unit.name}-{batch.origin.sequence}")
        files.write(url, msgspec.msgpack.encode(batch), workspace.scratch, durable=False)
        workspace.beat()
        yield url


def _name(work: object) -> str:
    return work.name if isinstance(work, Unit) else str(work)


def _batches(work: object, readers: Mapping[str, UnitReader]) -> Iterator[RawBatch]:
    if isinstance(work, Unit):
        yield from _unfinished(work, readers)
    else:
        yield msgspec.msgpack.decode(files.read(str(work)), type=RawBatch)
