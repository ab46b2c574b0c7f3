"""Turns a caller's weights, or the recipe's mixture, into the shares by which sources take turns."""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np

from tokenmill.reader import order
from tokenmill.reader.dataset import Dataset, SplitReader
from tokenmill.reader.schedule import Mix
from tokenmill.reader.streams import Cutter
from tokenmill.schemas.errors import UsageError, listed, suggestion
from tokenmill.schemas.mixture import mixture_of
from tokenmill.schemas.splits import TRAIN

Weights = Mapping[str, float] | Literal["recipe"] | None


def mix_of(dataset: Dataset, split: SplitReader, weights: Weights, cut: Cutter) -> Mix | None:
    """None if the sources are not to be told apart. Raises a UsageError for wrong weights."""
    if weights is None:
        return None
    if isinstance(weights, Mapping):
        return _weighted(split, weights)
    if weights != "recipe":
        raise UsageError(f'weights must be a dict of sources and numbers, "recipe" or None, not {weights!r}.')
    if split.name != TRAIN or not (shares := mixture_of(dataset.manifest)):
        return None
    if any(source.weight is not None for source in dataset.manifest.settings.sources):
        weights = dict.fromkeys(split.entry.sources, 0) | {name: share.weight for name, share in shares.items()}
        return _weighted(split, weights)
    return repeated(split, {name: share.repeats for name, share in shares.items()}, cut)


def repeated(split: SplitReader, repeats: Mapping[str, float], cut: Cutter) -> Mix:
    """The mix in which an epoch has each source so many times. For packed rows, this reads every shard's table."""
    rows = {name: max(round(rows_of(split, name, cut) * repeats[name]), 1) for name in sorted(repeats)}
    # With a unit for each row, an epoch has exactly its number of each source's rows.
    units = [*rows.values()] if sum(rows.values()) < order.MOST_UNITS else order.weight_units([*rows.values()])
    return Mix(dict(zip(rows, units, strict=True)), repeats, sum(rows.values()))


def rows_of(split: SplitReader, source: str, cut: Cutter) -> int:
    rows = cut(source, range(split.entry.shard_count))
    return int(rows.counts(np.flatnonzero(rows.least)).sum())


def _weighted(split: SplitReader, weights: Mapping[str, float]) -> Mix:
    sources = sorted(split.entry.sources)
    for name, weight in weights.items():
        if name not in sources:
            hint = suggestion(str(name), sources) or f" It has {listed(sources)}."
            raise UsageError(f'split "{split.name}" has no source "{name}".{hint}')
        if not isinstance(weight, int | float | np.number) or not 0 <= float(weight) < math.inf:
            raise UsageError(f'the weight of "{name}" must be a number of at least 0, not {weight!r}.')
    if absent := [name for name in sources if name not in weights]:
        raise UsageError(f"weights does not name {listed(absent)}. Give a weight of 0 to leave a source out.")
    names = [name for name in sources if weights[name]]
    if not names:
        raise UsageError("every weight is 0, so there is nothing to load.")
    return Mix(dict(zip(names, order.weight_units([float(weights[name]) for name in names]), strict=True)))
