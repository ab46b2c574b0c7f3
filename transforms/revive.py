"""Deduplication across versions: when the copy of a text that train had leaves, a duplicate is read in its place."""

from collections.abc import Iterable, Iterator

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.formats.planning import unit_name
from tokenmill.schemas.keys import Array, among, groups, halves, mix
from tokenmill.schemas.plan import Piece, Unit
from tokenmill.schemas.tables import Fate, column
from tokenmill.storage import plans
from tokenmill.storage.workspace import Workspace
from tokenmill.transforms.deduplicate import COPY, KEPT, bucketed, ranked
from tokenmill.transforms.grouping import GroupByKey, PCollection
from tokenmill.transforms.inherit import Page, has_reason, page_table

_ROW_BITS = 40
# In place of a file's number, marks a text that its source has no room for.
_OVER_BUDGET = -2


def _staying(page: Page, workspace: Workspace, *fates: Fate) -> tuple[pa.Table, Array]:
    table = page_table(workspace, page[1])
    indices = np.flatnonzero(has_reason(table, *fates) & ~plans.is_stale(workspace, table))
    return table.take(indices), indices


def unusable_copies(page: Page, workspace: Workspace, buckets: int) -> Iterator[tuple[int, bytes]]:
    """The texts whose first copy was dropped for its tokens. Any other copy would be too, and stays a duplicate."""
    if page[1].dropped.keys() & {"no_tokens", "lossy"}:
        yield from bucketed(column(_staying(page, workspace, Fate.NO_TOKENS, Fate.LOSSY)[0], "hash"), buckets)


class ReviveDuplicates(beam.PTransform):
    """The parent's Pages → Units that read again duplicates of the texts that have no `existing` copy, and
    (page number, indices) of those rows. `settings` maps each source to the digest of its settings.

    The first duplicate in each source is read, as its source may have room in its budget. In sources `with_ids` all
    are, as any of them may turn out to have a held-out id.
    """

    def __init__(
        self,
        workspace: Workspace,
        buckets: int,
        existing: tuple[PCollection, ...],
        settings: dict[str, str],
        units: int,
        with_ids: list[str],
    ) -> None:
        super().__init__()
        self._workspace, self._buckets, self._existing = workspace, buckets, existing
        self._settings, self._units = settings, units
        self._with_ids = [list(settings).index(name) for name in with_ids]

    def expand(self, pages: PCollection) -> tuple[PCollection, PCollection]:
        sources = list(self._settings)
        duplicates = pages | beam.FlatMap(_duplicates, self._workspace, self._buckets, sources, self._with_ids)
        heirs = (
            (duplicates, *self._existing)
            | "By hash" >> GroupByKey()
            | beam.FlatMap(_heirs, self._with_ids).with_outputs("in_ledger", main="in_file")
        )
        units = (
            heirs.in_file | "By file" >> GroupByKey() | beam.Map(_unit, self._workspace, self._settings, self._units)
        )
        return units, heirs.in_ledger


def _duplicates(
    page: Page, workspace: Workspace, buckets: int, sources: list[str], with_ids: list[int]
) -> Iterator[tuple[int, bytes]]:
    if page[1].dropped.keys() & {"duplicate", "over_budget"}:
        table, indices = _staying(page, workspace, Fate.DUPLICATE, Fate.OVER_BUDGET)
        numbers = plans.file_index(table, plans.read_inputs(workspace))
        fields = {
            "source": pc.index_in(table["source"], pa.array(sources)).to_numpy(),
            "file": np.where(has_reason(table, Fate.OVER_BUDGET), _OVER_BUDGET, numbers),
            "batch": column(table, "row"),
            "index": (page[0] << _ROW_BITS) + indices,
        }
        for bucket, records in bucketed(column(table, "hash"), buckets, **fields):
            yield bucket, _contenders([records], with_ids).tobytes()


def _contenders(records: Iterable[bytes], with_ids: list[int]) -> Array:
    """Drop the duplicates that another row of their source stands for: an earlier one, or one that is over budget."""
    copies = ranked(records)[0]
    high, low = halves(copies["hash"])
    _, first, group = np.unique(mix(mix(high, copies["source"]), low), return_index=True, return_inverse=True)
    wanted = np.isin(copies["source"], with_ids) & (copies["file"][first][group] >= 0)
    wanted[first] = True
    contenders: Array = copies[wanted]
    return contenders


def _heirs(bucket: tuple[int, Iterable[bytes]], with_ids: list[int]) -> Iterator[object]:
    copies = np.frombuffer(b"".join(bucket[1]), COPY)
    kept = copies["file"] == KEPT
    orphans = copies[~among(copies["hash"], np.sort(copies["hash"][kept]))]
    heirs = _contenders([orphans.tobytes()], with_ids)
    heirs = heirs[heirs["file"] >= 0]
    for file, rows in groups(heirs["file"]):
        yield file, heirs["batch"][rows]
    for page, rows in groups(heirs["index"] >> _ROW_BITS):
        yield beam.pvalue.TaggedOutput("in_ledger", (page, heirs["index"][rows] % (1 << _ROW_BITS)))


def _unit(group: tuple[int, Iterable[Array]], workspace: Workspace, settings: dict[str, str], units: int) -> Unit:
    number, rows = group[0], np.sort(np.concatenate(list(group[1]))).tolist()
    file = plans.input_file(workspace, number)
    pieces = [Piece(number, file, 0, file.size)]
    return Unit(
        number=units + number, name=unit_name(settings[file.source], pieces, rows), pieces=pieces, only_rows=rows
    )
