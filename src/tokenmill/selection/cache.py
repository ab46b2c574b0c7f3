"""Reuses stored tokens: when a file is read again, a row that the previous version stores is not tokenized again.

A unit is the input that one worker reads in one go. Before reading starts, each unit gets a table (STORED) of the
documents that its files gave to the previous version, the parent. A row whose key is in that table skips the tokenizer.
Afterwards each stored document is paired with, or claimed by, at most one such row. The document stays in its shard if
the selection keeps that row.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.keys import HASH, Array, groups, halves, mix
from tokenmill.schemas.part import Extent, Part
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.tables import HASH_TYPE, column, conversation_rows, table_of
from tokenmill.selection.rows import file_numbers, row_numbers, variants
from tokenmill.stages.registry import status_of
from tokenmill.storage.work import plans
from tokenmill.storage.work.parts import rows_of
from tokenmill.storage.work.plans import FileState
from tokenmill.storage.work.segments import load_table, save_table
from tokenmill.storage.work.workspace import Workspace

# `stored_in` identifies the shard, by the `position` of its Part. `stored_at` is the document's index in that shard. A
# saved table is sorted by `key` and `row`.
STORED = pa.schema(
    [
        ("key", HASH_TYPE),
        *((name, pa.int64()) for name in ("file_number", "row", "stored_in", "stored_at", "tokens", "scored_tokens")),
        ("exact", pa.bool_()),
    ]
)
_ROW_BITS = 40

# A large file is cut into several units, which all use the same table. So the last table stays loaded.
_load = lru_cache(1)(load_table)


def _keys(files: Array, hashes: Array, identities: Array, variant: Array | int, ids: Iterable[str | None]) -> Array:
    """Return a key that two rows share only if they have the same file, id, text, identity and variant."""
    id_hashes = np.fromiter((xxhash.xxh3_64_intdigest(each.encode()) if each else 0 for each in ids), np.uint64)
    high, low = halves(hashes)
    for values in (files.astype(np.uint64), id_hashes, halves(identities)[1], variant):
        high = mix(high, values)
    keys = np.column_stack([high, low])
    return keys.astype(">u8").view(HASH).reshape(-1)


def _keys_of_table(files: Array, table: pa.Table) -> Array:
    return _keys(files, column(table, "hash"), column(table, "identity"), variants(table), table["id"].to_pylist())


def stored_documents(part: Part, workspace: Workspace) -> Iterator[tuple[int, pa.Table]]:
    """Yield STORED tables of a shard's documents whose files this run reads again.

    Each table is keyed by the number of the first file in the unit that will read those files.
    """
    table, _ = rows_of(part)
    inputs, numbers = plans.read_inputs(workspace), file_numbers(part, table)
    may_return = np.append(inputs["successor"].is_valid().to_numpy(), False)
    rows = np.flatnonzero(may_return[numbers])
    if not len(rows):
        return
    table, of_files = table.take(rows), inputs.select(["successor", "unit_file"]).take(numbers[rows])
    successors = column(of_files, "successor")
    columns = {
        "key": _keys_of_table(successors, table),
        "file_number": successors,
        "stored_in": np.full(len(rows), part.position),
        "stored_at": rows,
    }
    stored = table_of(STORED, columns, table)
    for unit_file, own in groups(column(of_files, "unit_file")):
        yield unit_file, stored.take(own)


def save_stored(unit_file: int, tables: Iterable[pa.Table], workspace: Workspace) -> tuple[int, Extent]:
    table = pa.concat_tables(tables).sort_by([(name, "ascending") for name in ("key", "row", "stored_in")])
    return unit_file, save_table(table, workspace.own(f"index/stored-{unit_file}"), workspace.scratch)


def _first_places(keys: Array, stored: Array) -> tuple[Array, Array]:
    """Search the sorted `stored` keys. Return each key's first position there, and whether it was found."""
    places = np.searchsorted(stored, keys)
    return places, stored.take(places, mode="clip") == keys


def skip_stored(batch: TextBatch, saved: dict[int, Extent], checks_masks: bool) -> TextBatch:
    """Remove the texts of the rows whose tokens the parent stores, so that the tokenizer skips those rows."""
    extent = saved.get(batch.origin.files[0])
    if extent is None or not batch.texts or (checks_masks and batch.rendered):
        return batch
    firsts = [first for first, _, _ in batch.files]
    files = np.repeat([batch.origin.files[piece] for _, piece, _ in batch.files], np.diff([*firsts, len(batch.texts)]))
    hashes = batch.rendered.hashes if batch.rendered else batch.identities
    keys = _keys(files, hashes, batch.identities, 0 if batch.variants is None else batch.variants, batch.ids)
    _, found = _first_places(keys, column(_load(extent), "key"))
    found &= status_of(batch) == Status.TRAIN
    if batch.rendered:
        renderings = [None if skips else each for skips, each in zip(found, batch.rendered.renderings, strict=True)]
        batch = batch.replace(rendered=batch.rendered._replace(renderings=renderings))
    return batch.without_texts(np.flatnonzero(found).tolist())


class Claims:
    """Pairs the rows of a unit's files with the stored documents. It takes the parts in input order."""

    def __init__(self, extent: Extent, workspace: Workspace) -> None:
        self._workspace, self._stored = workspace, _load(extent)
        self._keys = column(self._stored, "key")
        # For the first stored document with each key: how many rows with that key have come so far.
        self._seen = np.zeros(len(self._keys), np.int64)
        places = column(self._stored, "file_number") << _ROW_BITS | column(self._stored, "row")
        self._by_place = np.argsort(places)
        self._places = places[self._by_place]

    def matched(self, part: Part) -> Part:
        """Return the part with columns that name the stored document which each row claims.

        A row that skipped the tokenizer also gets `tokens` and `exact` from the stored document.
        """
        table, status = rows_of(part)
        files = file_numbers(part, table)
        first, is_cached = _first_places(_keys_of_table(files, table), self._keys)
        is_cached &= status == Status.TRAIN
        was_tokenized = plans.read_plan(self._workspace).checks_masks & conversation_rows(table)
        for name in ("tokens", "scored_tokens"):
            is_cached &= ~was_tokenized | (column(table, name) == column(self._stored, name).take(first, mode="clip"))
        cached = np.flatnonzero(is_cached)
        claimed = self._same_place(files, row_numbers(table), status)
        claimed[cached] = self._next_unclaimed(first[cached])

        for name in ("tokens", "exact"):
            values = column(table, name).copy()
            values[cached] = column(self._stored, name)[first[cached]]
            table = table.set_column(table.column_names.index(name), name, pa.array(values))
        for name in ("stored_in", "stored_at"):
            table = table.append_column(name, self._stored[name].take(pa.array(claimed, mask=claimed < 0)))
        table = table.append_column("has_tokens", pa.array(~is_cached | was_tokenized))
        url = self._workspace.own(f"index/read-{part.number}")
        return replace(part, index=save_table(table, url, self._workspace.scratch))

    def _next_unclaimed(self, firsts: Array) -> Array:
        """Give the n-th row with a key the n-th stored document with it, or -1 if there are fewer."""
        order = np.argsort(firsts, kind="stable")
        repeats = np.empty(len(firsts), np.int64)
        repeats[order] = np.arange(len(firsts)) - np.searchsorted(firsts[order], firsts[order])
        places = firsts + self._seen[firsts] + repeats
        np.add.at(self._seen, firsts, 1)
        exists = (places < len(self._keys)) & (self._keys.take(places, mode="clip") == self._keys[firsts])
        return np.where(exists, places, -1)

    def _same_place(self, files: Array, rows: Array, status: Array) -> Array:
        """For each row that a stage now drops from an unedited file, return the document stored from it, or -1.

        The result is used only to report why that document leaves the dataset.
        """
        at, found = _first_places(files << _ROW_BITS | rows, self._places)
        found &= (status != Status.TRAIN) & plans.files_in_state(self._workspace, FileState.READ_AGAIN)[files]
        return np.where(found, self._by_place.take(at, mode="clip"), -1)
