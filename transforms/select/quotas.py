"""Choose the texts that fill a held-out quota: those with the lowest keys, but for any with too many copies.

Every copy of a held-out text has to leave train, so a common text would take much of train with it. Copies are counted
for the texts of the quota's window, and one worker then walks through it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow.compute as pc

from tokenmill.schemas.errors import InputError
from tokenmill.schemas.ids import id_hashes
from tokenmill.schemas.keys import Array, places_of, summed
from tokenmill.schemas.manifest import QuotaResult
from tokenmill.schemas.part import Extent, Part
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.splits import Split
from tokenmill.schemas.tables import column
from tokenmill.storage.work.parts import words_of_part
from tokenmill.storage.work.segments import save_table
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import Merge
from tokenmill.transforms.select.shingle_tables import gather_texts, matcher_of, save_texts
from tokenmill.transforms.select.windows import FindWindow, Taken, Window, described, free_rows, quota_size

# These numbers are part of the format: see docs/reference/format.md.
MOST_COPIES = 100
MOST_LOST_SHARE = 0.05
SEARCHED_FACTOR, SEARCHED_SPARE_BYTES = 2, 4_000_000


@dataclass(frozen=True)
class Choice:
    keys: Array
    """Sorted."""
    groups: Array | None
    """The keys of the groups that the texts are taken from, if there are groups."""
    result: QuotaResult | None
    """None if no text was passed over."""


@transform
def ChooseKeys(
    parts: PCollection[Part], recipe: Recipe, split: Split, taken: Any, workspace: Workspace, fanout: int
) -> tuple[PCollection[Choice], PCollection[Part]]:
    """The quota's Choice, unless it has no source, and the parts with their `suspects`.

    `taken` gives what earlier quotas hold.
    """

    def counts(name: str, find: Any, *arguments: object) -> Any:
        found = parts | f"Find {name}" >> beam.FlatMap(find, recipe.split_seed, taken, windows, *arguments)
        return beam.pvalue.AsList(found | f"Merge {name}" >> Merge(summed, fanout))

    window = parts | FindWindow(recipe, split, taken, fanout)
    windows, by_id = beam.pvalue.AsList(window), []
    by_text = counts("texts", _count_texts)
    if recipe.sources_with_ids:
        by_id = counts("rows of ids", _count_ids, counts("ids", _ids, by_text))
    if recipe.near_copies == "keep":
        return window | beam.Map(_choose, split, by_text, by_id), parts

    name = f"candidates-{recipe.held_out().index(split)}"
    searched = beam.pvalue.AsList(window | beam.Map(_worth_searching, split, by_text, by_id))
    saved = parts | beam.FlatMap(_save_candidates, recipe.split_seed, taken, searched, workspace, name)
    candidates = beam.pvalue.AsList(window | beam.Map(_uncommon, beam.pvalue.AsIter(saved), workspace, name))
    search = beam.FlatMap(_count_near_copies, recipe.split_seed, taken, windows, candidates)
    found = parts | search.with_outputs("counts", main="parts")
    near = beam.pvalue.AsList(found.counts | "Merge near copies" >> Merge(summed, fanout))
    return window | beam.Map(_choose, split, by_text, by_id, searched, candidates, near), found.parts


def _count_texts(part: Part, seed: int, taken: Taken, windows: list[Window]) -> Iterator[Any]:
    """Rows of: a text's place in the window, and how many rows have it."""
    for window in (window for window in windows if len(window.keys)):
        places = window.index(free_rows(part, seed, taken)[2])
        yield np.column_stack(np.unique(places[places < len(window.keys)], return_counts=True))


def _with_ids(part: Part, seed: int, taken: Taken, window: Window) -> tuple[Array, Array]:
    """For the free rows that have an id: its hash, and their text's place in the window."""
    table, rows, keys = free_rows(part, seed, taken)
    ids = table["id"].take(rows)
    return id_hashes(part.origin.source, ids.drop_null()), window.index(keys[pc.is_valid(ids).to_numpy()])


def _ids(part: Part, seed: int, taken: Taken, windows: list[Window], by_text: list[Any]) -> Iterator[Any]:
    """The ids of the window's texts. Those of a text that is too common anyway could be countless, and are left out."""
    for counts in by_text:
        ids, places = _with_ids(part, seed, taken, windows[0])
        wanted = np.append(counts[:, 1] <= MOST_COPIES + 1, False)
        yield np.column_stack(np.unique(ids[wanted[places]], return_counts=True))


def _count_ids(part: Part, seed: int, taken: Taken, windows: list[Window], wanted: list[Any]) -> Iterator[Any]:
    """Rows of: a text's place in the window, one of those ids, and how many rows have both."""
    for known in wanted:
        ids, places = _with_ids(part, seed, taken, windows[0])
        yield summed([np.column_stack([places, ids, np.ones_like(ids)])[np.isin(ids, known[:, 0])]])


class _Copies:
    """How many rows train loses with each text of the window: those with the same text, or with one of its ids."""

    def __init__(self, by_texts: list[Array], by_ids: list[Array]) -> None:
        by_text = by_texts[0] if by_texts else np.empty((0, 2), np.int64)
        places, ids, counts = by_ids[0].T if by_ids else np.empty((3, 0), np.int64)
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


def _worth_searching(window: Window, split: Split, by_text: list[Any], by_id: list[Any]) -> Any:
    """The keys of the texts whose near copies are counted: in order of choice, twice the quota and some more."""
    copies, order = _Copies(by_text, by_id).of_text, np.lexsort((window.keys, window.groups))
    # The texts that are too common come last, and only a number that the user gave can take them.
    order = order[np.argsort(np.maximum(copies[order], MOST_COPIES), kind="stable")]
    order = order if split.given else order[copies[order] <= MOST_COPIES]
    wanted = min(SEARCHED_FACTOR * quota_size(split, window.documents), 2**62)
    count = int(np.searchsorted(np.cumsum(window.sizes(split)[order]), wanted)) + 1
    count += int(np.searchsorted(np.cumsum(window.source_bytes[order[count:]]), SEARCHED_SPARE_BYTES, "right"))
    return np.sort(window.keys[order if _has_groups(window) else order[:count]])


def _has_groups(window: Window) -> bool:
    return not np.array_equal(window.keys, window.groups)


def _save_candidates(
    part: Part, seed: int, taken: Taken, searched: list[Any], workspace: Workspace, name: str
) -> Iterator[tuple[int, Extent]]:
    for wanted in searched:
        _, rows, keys = free_rows(part, seed, taken)
        chosen = np.flatnonzero(places_of(keys, wanted) < len(wanted))
        distinct, first = np.unique(keys[chosen], return_index=True)
        if len(distinct):
            columns = {"key": distinct, "named": np.zeros(len(distinct), bool)}
            yield save_texts(part, rows[chosen[first]], columns, workspace, name)


def _uncommon(_: Window, saved: Iterable[Any], workspace: Workspace, name: str) -> tuple[Extent, Any]:
    """The candidates that are left without those that are common even among themselves: their table and their keys."""
    from tokenmill.overlap.matcher import Matcher

    texts = gather_texts(saved)
    texts = texts.take(np.unique(column(texts, "key"), return_index=True)[1])
    if len(texts) > MOST_COPIES and (common := Matcher(texts).common(MOST_COPIES)).any():
        texts = texts.filter(~common)
    return save_table(texts, workspace.own(f"texts/{name}/all"), workspace.scratch), column(texts, "key")


def _count_near_copies(part: Part, seed: int, taken: Taken, windows: list[Window], candidates: Any) -> Iterator[Any]:
    """The part, and rows of: a text's place in the window, and how many rows with another text are its near copies."""
    from tokenmill.overlap.words import Words

    for extent, text_keys in candidates:
        table, rows, keys = free_rows(part, seed, taken)
        key_of_row = np.zeros(len(table), np.uint64)
        key_of_row[rows] = keys
        found, texts = matcher_of(extent)[1].find(Words(*words_of_part(part)), rows).T
        matched, counts = np.unique(texts[key_of_row[found] != text_keys[texts]], return_counts=True)
        yield beam.pvalue.TaggedOutput("counts", np.column_stack([windows[0].index(text_keys[matched]), counts]))
        part = replace(part, suspects=np.union1d(found, found if part.suspects is None else part.suspects))
    yield part


def _near_copies(window: Window, searched: Any, candidates: Any, counts: Any) -> Array:
    """Each text's number of near copies, or -1 if they were not counted. Past MOST_COPIES it may be too low."""
    near = np.full(len(window.keys), 0 if searched is None else -1)
    if searched and len(window.keys):
        near[window.index(searched[0])] = MOST_COPIES + 1
        near[window.index(candidates[0][1])] = 0
        near[counts[0][:, 0]] = counts[0][:, 1]
    return near


def _choose(
    window: Window,
    split: Split,
    by_text: Any,
    by_id: Any,
    searched: Any = None,
    candidates: Any = None,
    counts: Any = None,
) -> Choice:
    copies, near, sizes = (
        _Copies(by_text, by_id),
        _near_copies(window, searched, candidates, counts),
        window.sizes(split),
    )
    all_copies = copies.of_text + near.clip(0)
    # The default never takes all texts.
    wanted = min(
        quota_size(split, window.documents), 2**63 if split.given or _has_groups(window) else len(window.keys) - 1
    )
    most_lost = max(MOST_COPIES, MOST_LOST_SHARE * window.documents)
    taken: list[int] = []
    common: list[int] = []
    costly: list[int] = []
    size = lost = 0
    for place in np.lexsort((window.keys, window.groups)).tolist():
        is_common, in_last_group = (
            all_copies[place] > MOST_COPIES,
            taken and window.groups[taken[-1]] == window.groups[place],
        )
        if (size >= wanted and not in_last_group and (taken or not is_common)) or (near[place] < 0 and not is_common):
            break
        if is_common:
            common.append(place)
        elif lost + (loss := copies.further_loss(place) + int(near[place])) > most_lost:
            costly.append(place)
        else:
            copies.take(place)
            taken.append(place)
            size, lost = size + int(sizes[place]), lost + loss

    regular = len(taken)
    for place in sorted(common + costly, key=lambda place: (all_copies[place], place)) if split.given else ():
        if size < wanted and 0 <= near[place] <= MOST_COPIES:
            taken.append(place)
            size += int(sizes[place])
    if (common or costly) and not taken and not split.given:
        raise InputError(
            f"no text can be held out for {described(split)}: each has more than {MOST_COPIES} copies, by text or by "
            "id, or near copies, which would all have to leave train. Check the texts and any --id-field. To go on, "
            "give --validation-docs 0, or --near-copies keep with --validation-docs N."
        )
    result = QuotaResult(
        split=split.name,
        source=split.source,
        wanted=max(wanted, 0),
        taken=size,
        too_common=len(common),
        too_costly=len(costly),
        taken_anyway=len(taken) - regular,
    )
    groups = np.unique(window.groups[taken]) if _has_groups(window) else None
    return Choice(window.keys[sorted(taken)], groups, result if common or costly else None)
