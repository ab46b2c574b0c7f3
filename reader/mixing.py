"""Turns a caller's weights, or the recipe's mixture, into the shares by which sources take turns."""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np

from tokenmill.reader import order
from tokenmill.reader.dataset import Dataset, SplitReader
from tokenmill.reader.schedule import Mix
from tokenmill.schemas.errors import UsageError, listed, suggestion
from tokenmill.schemas.mixture import mixture_of
from tokenmill.schemas.recipe import TRAIN

Weights = Mapping[str, float] | Literal["recipe"] | None
# `order.blend` multiplies two numbers of units in 64 bits.
_MOST_UNITS = 2**31


def mix_of(dataset: Dataset, split: SplitReader, weights: Weights, length: int) -> Mix | None:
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
    return repeated(split, {name: share.repeats for name, share in shares.items()}, length)


def repeated(split: SplitReader, repeats: Mapping[str, float], length: int) -> Mix:
    """The mix in which an epoch has each source so many times."""
    names = sorted(repeats)
    rows = [max(round(-(-split.entry.sources[name].tokens // length) * repeats[name]), 1) for name in names]
    # With a unit for each row, an epoch of windows has exactly its number of each source's rows.
    return Mix(dict(zip(names, rows if sum(rows) < _MOST_UNITS else order.weight_units(rows), strict=True)), repeats)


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
