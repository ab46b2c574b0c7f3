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
import xxhash

from tokenmill.schemas.errors import InputError
from tokenmill.schemas.keys import Array, Purpose, among, seeded_keys, summed
from tokenmill.schemas.manifest import QuotaResult
from tokenmill.schemas.part import Part
from tokenmill.schemas.recipe import Recipe, Split
from tokenmill.schemas.tables import Fate, column
from tokenmill.storage.parts import rows_of
from tokenmill.transforms.grouping import PCollection
from tokenmill.transforms.shortlist import Rows, Shortlist

# These numbers are part of the format: see docs/format.md.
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


class ChooseKeys(beam.PTransform):
    """Parts → the quota's Choice, unless it has no text to draw from. `held` gives what earlier quotas took."""

    def __init__(self, recipe: Recipe, split: Split, held: object, fanout: int) -> None:
        super().__init__()
        self._split, self._seed, self._held, self._fanout = split, recipe.split_seed, held, fanout
        self._sources = [source.name for source in recipe.sources_of(split)]
        self._has_ids = any(source.id_field for source in recipe.sources)

    def expand(self, parts: PCollection) -> PCollection:
        def gathered(name: str, function: object, merge: object, *arguments: object) -> PCollection:
            found = parts | f"Find {name}" >> beam.FlatMap(function, self._seed, self._held, *arguments)
            return found | f"Merge {name}" >> Shortlist(merge, self._fanout)  # type: ignore[arg-type]

        lowest = partial(_lowest, split=self._split, default=DEFAULT_MOST)
        window = gathered("keys", _keys, lowest, self._split, self._sources) | beam.Map(_window, self._split)
        windows, by_id = beam.pvalue.AsList(window), []
        by_text = beam.pvalue.AsList(gathered("texts", _count_texts, summed, windows))
        if self._has_ids:
            ids = beam.pvalue.AsList(gathered("ids", _ids, summed, windows, by_text))
            by_id = beam.pvalue.AsList(gathered("rows of ids", _count_ids, summed, windows, ids))
        return window | beam.Map(_choose, self._split, by_text, by_id)


def described(split: Split) -> str:
    return f'split "{split.name}"' + (f' of source "{split.source}"' if split.source else "")


def free_rows(part: Part, seed: int, held: Any) -> tuple[pa.Table, Array, Array]:
    """A part's table, its rows that would train if no more were held out, and their keys."""
    table, fate = rows_of(part)
    hashes = column(table, "hash")
    rows = np.flatnonzero((fate == Fate.TRAIN) & ~among(hashes, held) & (part.origin.split is None))
    return table, rows, seeded_keys(hashes[rows], Purpose.SPLIT, seed)


def _default_size(documents: int) -> int:
    return min(-(-documents // 100), DEFAULT_MOST)


def _keys(part: Part, seed: int, held: Any, split: Split, sources: list[str]) -> Iterator[Rows]:
    if part.origin.source in sources:
        table, rows, keys = free_rows(part, seed, held)
        sizes = column(table, "text_bytes")[rows] if split.bytes else np.ones(len(rows))
        yield [np.column_stack([keys, sizes.astype(np.uint64)])[~column(table, "blank")[rows]]], len(rows)


def _lowest(arrays: list[Array], split: Split, default: int) -> Array:
    rows = np.concatenate(arrays)
    rows = rows[np.unique(rows[:, 0], return_index=True)[1]]
    wanted = min(WINDOW_FACTOR * (split.bytes or split.docs or default), 2**63)
    return rows[: int(np.searchsorted(np.cumsum(rows[:, 1]), np.uint64(wanted))) + 1 + WINDOW_SPARE]


def _window(merged: Rows, split: Split) -> Window:
    keys, sizes = _lowest(merged[0], split, _default_size(merged[1])).T
    return Window(keys.copy(), sizes.astype(np.int64), merged[1])


def _count_texts(part: Part, seed: int, held: Any, windows: list[Window]) -> Iterator[Rows]:
    """Rows of: a text's place in the window, and how many rows have it."""
    for window in (window for window in windows if len(window.keys)):
        places = window.index(free_rows(part, seed, held)[2])
        yield [np.column_stack(np.unique(places[places < len(window.keys)], return_counts=True))], 0


def _with_ids(part: Part, seed: int, held: Any, window: Window) -> tuple[Array, Array]:
    """For the free rows that have an id: a 64-bit hash of their source and id, and their text's place in the window."""
    table, rows, keys = free_rows(part, seed, held)
    ids = table["id"].take(rows)
    source = xxhash.xxh3_64_intdigest(part.origin.source.encode())
    hashes = (xxhash.xxh3_64_intdigest(each, source) for each in ids.drop_null().cast(pa.binary()).to_pylist())
    return np.fromiter(hashes, np.uint64).view(np.int64), window.index(keys[pc.is_valid(ids).to_numpy()])


def _ids(part: Part, seed: int, held: Any, windows: list[Window], by_text: list[Rows]) -> Iterator[Rows]:
    """The ids of the window's texts. Those of a text that is too common anyway could be countless, and are left out."""
    for (counts,), _ in by_text:
        ids, places = _with_ids(part, seed, held, windows[0])
        wanted = np.append(counts[:, 1] <= MOST_COPIES + 1, False)
        yield [np.column_stack(np.unique(ids[wanted[places]], return_counts=True))], 0


def _count_ids(part: Part, seed: int, held: Any, windows: list[Window], wanted: list[Rows]) -> Iterator[Rows]:
    """Rows of: a text's place in the window, one of those ids, and how many rows have both."""
    for (known,), _ in wanted:
        ids, places = _with_ids(part, seed, held, windows[0])
        yield [summed([np.column_stack([places, ids, np.ones_like(ids)])[np.isin(ids, known[:, 0])]])], 0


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


def _choose(window: Window, split: Split, by_text: list[Rows], by_id: list[Rows]) -> Choice:
    if not len(window.keys):
        return Choice(window.keys, None)
    copies = _Copies(by_text[0][0][0], by_id[0][0][0] if by_id else np.empty((0, 3), np.int64))
    # The default never takes all texts.
    wanted = split.bytes or split.docs or min(_default_size(window.documents), len(window.keys) - 1)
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
