"""Reads chosen documents from stored segments, in any order.

A *stretch* is a run of chosen documents that lie next to each other in one segment.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas import ragged
from tokenmill.schemas.fields import FIELDS, concat_with_fields
from tokenmill.schemas.keys import Array, groups
from tokenmill.schemas.part import DocumentRefs
from tokenmill.schemas.step_columns import Role
from tokenmill.schemas.steps import COLUMNS
from tokenmill.schemas.tables import DOCUMENTS, WORD_COUNT, WORD_LENGTHS, column, padded, table_of
from tokenmill.storage import files
from tokenmill.storage.dataset.listed_tables import OPTIONAL_COLUMNS
from tokenmill.storage.work.segments import Documents, map_extent, read_table

# Reading this many unwanted tokens between two documents costs less than another request.
_GAP_TOKENS = 1 << 16
# If the stretches average this many tokens, using each straight from a mapped file beats gathering them into one array.
_STRETCH_TOKENS = 1 << 11
_CACHED_TOKENS = 1 << 18
# In the workspace, a word stream's table has a column of word lengths where a shard's table has the number of words.
_OPTIONAL = [WORD_LENGTHS if field == WORD_COUNT else field for field in OPTIONAL_COLUMNS]
_OPTIONAL += [each.field for each in COLUMNS if each.role == Role.MEASURE]


class Gather:
    """Reads the documents that a list of references points to, with one request for each table and few for an array."""

    def __init__(self, refs: DocumentRefs, eos: bool) -> None:
        self._segments, self._eos, self._url = refs.segments, eos, refs.segments[0].tokens.url
        stored_order = np.lexsort((refs.row, refs.segment))
        in_order = np.array_equal(stored_order, np.arange(len(refs)))
        self._order = None if in_order else np.argsort(stored_order)
        rows = [refs.row[stored_order[indices]] for _, indices in groups(refs.segment[stored_order])]
        tables = files.map_requests(
            self._url,
            lambda index: _stored_columns(read_table(refs.segments[index])).take(rows[index]),
            range(len(rows)),
        )
        self._places = [(column(table, "start"), column(table, "tokens")) for table in tables]
        table = concat_with_fields(_with_same_columns(tables))
        self.offsets = ragged.offsets_of(refs.tokens)
        self.table = table_of(
            table.schema, {"start": self.offsets[:-1]}, table if in_order else table.take(self._order)
        )

    @cached_property
    def _table(self) -> Array:
        """The byte length of each token id. Every segment with `by_id` stores the same array, so any one will do."""
        return map_extent(next(segment.byte_lengths for segment in self._segments if segment.by_id))

    def _stored(self, name: str) -> tuple[list[Any], list[bool]]:
        """For each segment, return the extent to read for the array `name`, and whether it holds ids to look up.

        A segment with `by_id` stores no length for each token. Its tokens are read, and looked up in `_table`.
        """
        by_id = [name == "byte_lengths" and segment.by_id for segment in self._segments]
        pairs = zip(self._segments, by_id, strict=True)
        return [getattr(segment, "tokens" if tabled else name) for segment, tabled in pairs], by_id

    def array(self, name: str) -> Array:
        extents, by_id = self._stored(name)
        if not any(extents):
            return ragged.boundary_mask(self.offsets, self._eos)
        ranges = [_ranges(starts, sizes) for starts, sizes in self._places]
        bases = ragged.offsets_of([int(spans.sum()) for _, spans, _ in ranges])
        kinds = {extent.kind for segment in self._segments if (extent := getattr(segment, name))}
        values = np.empty(bases[-1], np.result_type(*kinds))

        def fill(index: int) -> None:
            extent, (firsts, spans, landed) = extents[index], ranges[index]
            target = values[bases[index] : bases[index + 1]]
            if extent is None:
                target[:] = True
                target[landed] = False
                if self._eos:
                    target[landed + self._places[index][1] - 1] = False
                return
            stored = target if extent.kind == target.dtype else np.empty(len(target), extent.kind)
            buffers = [chunk.view(np.uint8).data for chunk in np.split(stored, np.cumsum(spans)[:-1])]
            offsets = (extent.offset + firsts * stored.itemsize).tolist()
            files.read_into(extent.url, list(zip(offsets, buffers, strict=True)))
            if stored is not target or by_id[index]:
                target[:] = _look_up(self._table, stored) if by_id[index] else stored

        files.map_requests(self._url, fill, range(len(extents)))
        starts = np.concatenate([landed + base for (_, _, landed), base in zip(ranges, bases, strict=False)])
        return ragged.take(values, starts, np.concatenate([sizes for _, sizes in self._places]), self._order)

    def pieces(self, name: str) -> Iterator[Array]:
        """Yield the same values as `array`, in pieces that fit the processor's cache."""
        for by_id, stretches in groupby(self._stretches(name), itemgetter(1)):
            pieces = _evened(stretch for stretch, _ in stretches)
            yield from map(partial(_look_up, self._table), pieces) if by_id else pieces

    def _stretches(self, name: str) -> Iterator[tuple[Array, bool]]:
        """Yield the array's values in order, each piece with a flag that says whether it holds ids to look up.

        Long stretches of local files come straight from the page cache, with no copy.
        """
        extents, by_id = self._stored(name)
        which = np.repeat(np.arange(len(extents)), [len(starts) for starts, _ in self._places])
        starts, sizes = (np.concatenate(values) for values in zip(*self._places, strict=True))
        if self._order is not None:
            which, starts, sizes = which[self._order], starts[self._order], sizes[self._order]
        stops = starts + sizes
        opens = np.concatenate([[True], (which[1:] != which[:-1]) | (starts[1:] != stops[:-1])])
        # If few of the documents are chosen, as for a held-out split, mapping the files would load far more than is
        # needed.
        stored = sum(segment.tokens.size // np.dtype(segment.tokens.kind).itemsize for segment in self._segments)
        if not (
            files.backend(self._url).is_disk
            and all(extents)
            and max(opens.sum() * _STRETCH_TOKENS, stored // 4) < sizes.sum()
        ):
            yield self.array(name), False
            return
        mapped = list(map(map_extent, extents))
        spans = np.column_stack([which[opens], starts[opens], stops[np.append(opens[1:], True)]])
        for index, start, stop in spans.tolist():
            yield mapped[index][start:stop], by_id[index]

    def documents(self) -> Documents:
        masked = any(segment.text_mask for segment in self._segments)
        mask, by_id = self.array("text_mask") if masked else None, all(segment.by_id for segment in self._segments)
        tokens = _joined([stretch for stretch, _ in self._stretches("tokens")])
        return Documents(self.table, tokens, self._table if by_id else self.array("byte_lengths"), mask, by_id)


def _stored_columns(table: pa.Table) -> pa.Table:
    optional = (*(field.name for field in _OPTIONAL), FIELDS)
    return table.select([*DOCUMENTS.names, *(name for name in optional if name in table.column_names)])


def _with_same_columns(tables: list[pa.Table]) -> list[pa.Table]:
    """Give each table the optional columns that any other has, as nulls. The kept fields stay last."""
    present = [field for field in _OPTIONAL if any(field.name in table.column_names for table in tables)]
    same = []
    for table in tables:
        kept = [table.schema.field(FIELDS)] if FIELDS in table.column_names else []
        same.append(padded(pa.schema([*DOCUMENTS, *present, *kept]), {}, table))
    return same


def _joined(stretches: list[Array]) -> Array:
    return stretches[0] if len(stretches) == 1 else np.concatenate(stretches)


def _evened(stretches: Iterable[Array]) -> Iterator[Array]:
    """The same values, with long stretches cut and short ones joined."""
    held, size = [], 0
    for stretch in stretches:
        for start in range(0, len(stretch), _CACHED_TOKENS):
            held.append(stretch[start : start + _CACHED_TOKENS])
            size += len(held[-1])
            if size >= _CACHED_TOKENS // 2:
                yield _joined(held)
                held, size = [], 0
    if held:
        yield _joined(held)


def _ranges(starts: Array, sizes: Array) -> tuple[Array, Array, Array]:
    """Plan the reads for these documents, joining neighbours into one range.

    Returns the ranges' starts, their sizes, and each document's offset in the ranges once those are concatenated.
    """
    stops = starts + sizes
    # Sparse documents are read one by one, so that what is read stays in proportion to what is wanted.
    gaps = starts[1:] - stops[:-1]
    bridged = _GAP_TOKENS if gaps.sum() <= sizes.sum() else np.minimum(sizes[1:], 1024)
    opens = np.concatenate([[True], gaps > bridged])
    firsts = starts[opens]
    spans = stops[np.append(opens[1:], True)] - firsts
    which = np.cumsum(opens) - 1
    return firsts, spans, ragged.offsets_of(spans)[which] + starts - firsts[which]


def _look_up(table: Array, tokens: Array) -> Array:
    """Return `table[tokens]`, twice as fast as NumPy. The table covers every 16-bit id, so bounds are not checked."""
    lengths: Array = pc.take(table, tokens, boundscheck=False).to_numpy()
    return lengths
