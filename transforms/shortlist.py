"""Shortlist: merge many workers' rows, trimming them on the way, so that no worker holds them all."""

import os
import socket
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import apache_beam as beam

from tokenmill.transforms.grouping import PCollection

Rows = tuple[list[Any], int]
_SPARE_ROWS = 50_000


class Shortlist(beam.PTransform):
    """(list of tables or arrays, count) → one such pair, with `trim` of them all and the sum; or none, of none."""

    def __init__(self, trim: Callable[[list[Any]], Any], fanout: int = 1) -> None:
        super().__init__()
        self._merge, self._fanout = _Merge(trim), fanout

    def expand(self, rows: PCollection) -> PCollection:
        # Beam's own fan-out has a Flatten, on which its Python engine stalls if a later stage reads the same input.
        if self._fanout > 1:
            rows = rows | beam.Map(_spread, self._fanout) | beam.CombinePerKey(self._merge) | beam.Values()
        return rows | beam.CombineGlobally(self._merge).without_defaults()


def _spread(rows: object, fanout: int) -> tuple[int, object]:
    """One key for each process, whose bundles so merge their rows before they send any."""
    return hash((socket.gethostname(), os.getpid())) % fanout, rows


class _Merge(beam.CombineFn):
    def __init__(self, trim: Callable[[list[Any]], Any]) -> None:
        self._trim = trim

    def create_accumulator(self) -> Rows:
        return [], 0

    def add_input(self, accumulator: Rows, element: Rows) -> Rows:
        items = [*accumulator[0], *element[0]]
        merged = items, accumulator[1] + element[1]
        # Trimming only once the rest outweighs what was kept makes the whole take linear time.
        crowded = len(items) > 256 or sum(map(len, items[1:])) > sum(map(len, items[:1])) + _SPARE_ROWS
        return self.compact(merged) if crowded else merged

    def merge_accumulators(self, accumulators: Iterable[Rows]) -> Rows:
        return reduce(self.add_input, accumulators, self.create_accumulator())

    def compact(self, accumulator: Rows) -> Rows:
        return [self._trim(accumulator[0])] if accumulator[0] else [], accumulator[1]

    def extract_output(self, accumulator: Rows) -> Rows:
        return self.compact(accumulator)
