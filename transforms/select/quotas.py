"""Choose the texts that fill a held-out quota: those with the lowest keys, but for any with too many copies.

Every copy of a held-out text has to leave train, so a common text would take much of train with it. Only keys and
counts travel: the lowest keys make a window, copies are counted for that window, and one worker walks through it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas.errors import InputError
from tokenmill.schemas.ids import id_hashes
from tokenmill.schemas.keys import Array, Purpose, among, seeded_keys, summed
from tokenmill.schemas.manifest import QuotaResult
from tokenmill.schemas.part import Part
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.recipe import Recipe, Split
from tokenmill.schemas.tables import column
from tokenmill.storage.work.parts import rows_of
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import Merge

# These numbers are part of the format: see docs/reference/format.md.
DEFAULT_MOST = 50_000
MOST_COPIES = 100
MOST_LOST_SHARE = 0.05
WINDOW_FACTOR, WINDOW_SPARE = 4, 100_000


@dataclass(frozen=True)
class Window:
    """The lowest keys among the texts that a quota may take, in order."""

    keys: Array
    sizes: Array
    """What each text adds to the quota: its bytes, or 1."""
    documents: int
    """How many documents the quota draws from."""

    def index(self, keys: Array) -> Array:
        """Each key's place in the window, or the window's length if it is outside."""
        places = np.searchsorted(self.keys, keys)
        return np.where(self.keys.take(places, mode="clip") == keys, places, len(self.keys))


@dataclass(frozen=True)
class Choice:
    keys: Array
    result: QuotaResult | None
    """None if no text was passed over."""


@transform
def ChooseKeys(parts: PCollection[Part], recipe: Recipe, split: Split, taken: Any, fanout: int) -> PCollection[Choice]:
    """The quota's Choice, unless it has no text to draw from. `taken` gives the hashes that earlier quotas took."""

    def gathered(name: str, find: Any, merge: Any, *arguments: object) -> PCollection[Any]:
        found = parts | f"Find {name}" >> beam.FlatMap(find, recipe.split_seed, taken, *arguments)
        return found | f"Merge {name}" >> Merge(merge, fanout)

    sources = [source.name for source in recipe.sources_of(split)]
    window = gathered("keys", _keys, partial(_lowest, split=split), split, sources)
    windows, by_id = beam.pvalue.AsList(window), []
    by_text = beam.pvalue.AsList(gathered("texts", _count_texts, summed, windows))
    if recipe.sources_with_ids:
        ids = beam.pvalue.AsList(gathered("ids", _ids, summed, windows, by_text))
        by_id = beam.pvalue.AsList(gathered("rows of ids", _count_ids, summed, windows, ids))
    return window | beam.Map(_choose, split, by_text, by_id)


def described(split: Split) -> str:
    return f'split "{split.name}"' + (f' of source "{split.source}"' if split.source else "")


def free_rows(part: Part, seed: int, taken: Array) -> tuple[pa.Table, Array, Array]:
    """A part's table, its rows that would train if no more were held out, and their keys."""
    table, status = rows_of(part)
    hashes = column(table, "hash")
    rows = np.flatnonzero((status == Status.TRAIN) & ~among(hashes, taken) & (part.origin.split is None))
    return table, rows, seeded_keys(hashes[rows], Purpose.SPLIT, seed)


def _keys(part: Part, seed: int, taken: Any, split: Split, sources: list[str]) -> Iterator[Window]:
    if part.origin.source in sources:
        table, rows, keys = free_rows(part, seed, taken)
        sizes = column(table, "text_bytes")[rows] if split.bytes else np.ones(len(rows), np.int64)
        has_text = ~column(table, "blank")[rows]
        yield Window(keys[has_text], sizes[has_text], len(rows))


def _lowest(windows: list[Window], split: Split) -> Window:
    keys, firsts = np.unique(np.concatenate([window.keys for window in windows]), return_index=True)
    sizes = np.concatenate([window.sizes for window in windows])[firsts]
    wanted = min(WINDOW_FACTOR * (split.bytes or split.docs or DEFAULT_MOST), 2**62)
    count = int(np.searchsorted(np.cumsum(sizes), wanted)) + 1 + WINDOW_SPARE
    return Window(keys[:count], sizes[:count], sum(window.documents for window in windows))


def _count_texts(part: Part, seed: int, taken: Any, windows: list[Window]) -> Iterator[Any]:
    """Rows of: a text's place in the window, and how many rows have it."""
    for window in (window for window in windows if len(window.keys)):
        places = window.index(free_rows(part, seed, taken)[2])
        yield np.column_stack(np.unique(places[places < len(window.keys)], return_counts=True))


def _with_ids(part: Part, seed: int, taken: Array, window: Window) -> tuple[Array, Array]:
    """For the free rows that have an id: its hash, and their text's place in the window."""
    table, rows, keys = free_rows(part, seed, taken)
    ids = table["id"].take(rows)
    return id_hashes(part.origin.source, ids.drop_null()), window.index(keys[pc.is_valid(ids).to_numpy()])


def _ids(part: Part, seed: int, taken: Any, windows: list[Window], by_text: list[Any]) -> Iterator[Any]:
    """The ids of the window's texts. Those of a text that is too common anyway could be countless, and are left out."""
    for counts in by_text:
        ids, places = _with_ids(part, seed, taken, windows[0])
        wanted = np.append(counts[:, 1] <= MOST_COPIES + 1, False)
        yield np.column_stack(np.unique(ids[wanted[places]], return_counts=True))


def _count_ids(part: Part, seed: int, taken: Any, windows: list[Window], wanted: list[Any]) -> Iterator[Any]:
    """Rows of: a text's place in the window, one of those ids, and how many rows have both."""
    for known in wanted:
        ids, places = _with_ids(part, seed, taken, windows[0])
        yield summed([np.column_stack([places, ids, np.ones_like(ids)])[np.isin(ids, known[:, 0])]])


class _Copies:
    """How many rows train loses with each text of the window: those with the same text, or with one of its ids."""

    def __init__(self, by_text: Array, by_id: Array) -> None:
        places, ids, counts = by_id.T
        self._ids = np.unique(ids, return_inverse=True)[1]
        self._firsts = np.searchsorted(places, np.arange(len(by_text) + 1))
        self._rows_of_id = np.bincount(self._ids, counts).astype(np.int64)
        others = np.bincount(places, self._rows_of_id[self._ids] - counts, len(by_text) + 1)[:-1]
        self.of_text = by_text[:, 1] - 1 + others.astype(np.int64)
        self._lost = np.zeros(len(self._rows_of_id), bool)

    def further_loss(self, place: int) -> int:
        """Without the rows that have already been lost with the texts taken so far."""
        ids = self._ids[self._firsts[place] : self._firsts[place + 1]]
        return int(self.of_text[place] - (self._rows_of_id[ids[self._lost[ids]]].sum() if len(ids) else 0))

    def take(self, place: int) -> None:
        self._lost[self._ids[self._firsts[place] : self._firsts[place + 1]]] = True


def _choose(window: Window, split: Split, by_text: list[Any], by_id: list[Any]) -> Choice:
    if not len(window.keys):
        return Choice(window.keys, None)
    copies = _Copies(by_text[0], by_id[0] if by_id else np.empty((0, 3), np.int64))
    # The default is 1% of the documents, and never all texts.
    wanted = split.bytes or split.docs or min(-(-window.documents // 100), DEFAULT_MOST, len(window.keys) - 1)
    most_lost = max(MOST_COPIES, MOST_LOST_SHARE * window.documents)
    taken: list[int] = []
    common: list[int] = []
    costly: list[int] = []
    size = lost = 0
    for place, count in enumerate(copies.of_text.tolist()):
        if size >= wanted and (taken or count <= MOST_COPIES):
            break
        if count > MOST_COPIES:
            common.append(place)
        elif lost + (loss := copies.further_loss(place)) > most_lost:
            costly.append(place)
        else:
            copies.take(place)
            taken.append(place)
            size, lost = size + int(window.sizes[place]), lost + loss
    if not (common or costly):
        return Choice(window.keys[taken], None)

    regular = len(taken)
    for place in sorted(common + costly, key=lambda place: (copies.of_text[place], place)) if split.given else ():
        if size < wanted:
            taken.append(place)
            size += int(window.sizes[place])
    if not taken:
        raise InputError(
            f"no text can be held out for {described(split)}: each has more than {MOST_COPIES} copies, by text or by "
            "id, which would all have to leave train. Check the texts and any --id-field, or give --validation-docs N "
            "to hold out N texts anyway, or 0 for none."
        )
    result = QuotaResult(
        split=split.name,
        source=split.source,
        wanted=wanted,
        taken=size,
        too_common=len(common),
        too_costly=len(costly),
        taken_anyway=len(taken) - regular,
    )
    return Choice(window.keys[sorted(taken)], result)
