"""Bar ids: an id under which a held-out text has ever been read never trains, however its text is edited."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import apache_beam as beam
import pyarrow as pa

from tokenmill.schemas.keys import among
from tokenmill.schemas.part import Part
from tokenmill.schemas.tables import HELD_OUT_IDS, column
from tokenmill.storage.parts import rows_of
from tokenmill.transforms.grouping import PCollection
from tokenmill.transforms.hold_out import HeldOut


class BarIds(beam.PTransform):
    """Parts → the HeldOut, with the ids that its texts and their copies have in these sources."""

    def __init__(self, held_out: PCollection, sources: list[str]) -> None:
        super().__init__()
        self._held_out, self._sources = held_out, sources

    def expand(self, parts: PCollection) -> PCollection:
        found = parts | beam.FlatMap(_ids_of_copies, beam.pvalue.AsSingleton(self._held_out), self._sources)
        return self._held_out | beam.Map(_with_ids, beam.pvalue.AsIter(found))


def _ids_of_copies(part: Part, held_out: HeldOut, sources: list[str]) -> Iterator[object]:
    if part.origin.source in sources:
        table, _ = rows_of(part)
        copies = table.select(HELD_OUT_IDS.names).filter(among(column(table, "hash"), held_out.hashes)).drop_null()
        if len(copies):
            yield copies


def _with_ids(held_out: HeldOut, found: Iterable[object]) -> HeldOut:
    distinct = pa.concat_tables([held_out.ids, *found]).group_by(HELD_OUT_IDS.names, use_threads=False).aggregate([])
    return replace(held_out, ids=distinct.sort_by([(name, "ascending") for name in HELD_OUT_IDS.names]))
