"""The few ways in which stages move elements between workers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import apache_beam as beam
import numpy as np

from tokenmill.schemas.keys import Array

PCollection = Any


class GroupByKey(beam.PTransform):
    """Beam's own, over (key, value) pairs with one coder whatever their types, as Flatten needs on Spark."""

    def expand(self, pairs: PCollection) -> PCollection:
        inputs = pairs if isinstance(pairs, tuple) else (pairs,)
        typed = [
            each | f"Pair {index}" >> beam.Map(_itself).with_output_types(tuple[Any, Any])
            for index, each in enumerate(inputs)
        ]
        return (typed[0] if len(typed) == 1 else typed | beam.Flatten()) | beam.GroupByKey()


def _itself(element: Any) -> Any:
    return element


class Deal(beam.PTransform):
    """Deals elements to all workers. Unlike Reshuffle's random keys, these keep the order of the deal."""

    def __init__(self, key: Callable[[Any], Any]) -> None:
        super().__init__()
        self._key = key

    def expand(self, elements: PCollection) -> PCollection:
        inputs = elements if isinstance(elements, tuple) else (elements,)
        keyed = tuple(each | f"Key {index}" >> beam.Map(_keyed, self._key) for index, each in enumerate(inputs))
        return keyed | GroupByKey() | beam.FlatMap(_values)


def _keyed(element: Any, key: Callable[[Any], Any]) -> tuple[Any, Any]:
    return key(element), element


def _values(group: tuple[Any, Iterable[Any]]) -> Iterator[Any]:
    yield from group[1]


def tagged(element: tuple[Any, Any], tag: str) -> tuple[Any, tuple[str, Any]]:
    return element[0], (tag, element[1])


class Join(beam.PTransform):
    """Named collections of (key, value) → (key, {name: values})."""

    def expand(self, named: dict[str, PCollection]) -> PCollection:
        pairs = tuple(each | f"Tag {name}" >> beam.Map(tagged, name) for name, each in named.items())
        return pairs | GroupByKey() | beam.Map(_by_name, list(named))


def _by_name(group: tuple[Any, Iterable[tuple[str, Any]]], names: list[str]) -> tuple[Any, dict[str, list[Any]]]:
    values: dict[str, list[Any]] = {name: [] for name in names}
    for name, value in group[1]:
        values[name].append(value)
    return group[0], values


@dataclass(frozen=True)
class RunningTotal:
    positions: Array
    sums: Array

    @classmethod
    def of(cls, sizes: Iterable[tuple[int, int]]) -> "RunningTotal":
        pairs = np.fromiter(chain.from_iterable(sizes), np.int64).reshape(-1, 2)
        pairs = pairs[np.argsort(pairs[:, 0])]
        return cls(pairs[:, 0].copy(), np.concatenate([[0], np.cumsum(pairs[:, 1])]))

    def before(self, position: int) -> int:
        return int(self.sums[np.searchsorted(self.positions, position)])

    @property
    def total(self) -> int:
        return int(self.sums[-1])


def running_total(elements: PCollection, name: str, size: Callable[[Any], tuple[int, int]]) -> Any:
    """A side input of prefix sums. `size` gives an element's position and size: 16 bytes a part are gathered."""
    sizes = elements | f"Count {name}" >> beam.Map(_under_one_key, size) | f"Gather {name}" >> GroupByKey()
    totals = sizes | f"Sum {name}" >> beam.Map(_summed)
    return beam.pvalue.AsSingleton(totals, default_value=RunningTotal.of([]))


def _under_one_key(element: Any, size: Callable[[Any], tuple[int, int]]) -> tuple[int, Any]:
    return 0, size(element)


def _summed(group: tuple[int, Iterable[tuple[int, int]]]) -> RunningTotal:
    return RunningTotal.of(group[1])
