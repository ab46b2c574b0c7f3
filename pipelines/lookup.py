"""Finding rows by id or hash: in a version's splits and its ledger, and in the sources. It runs in the launcher."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.formats.listing import list_inputs
from tokenmill.pipelines.reading import read_texts
from tokenmill.pipelines.recipes import stored_recipe
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.exclusions import Exclusions, parse_hash
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Manifest, Shard
from tokenmill.schemas.plan import InputFile
from tokenmill.schemas.reasons import CORE_REASONS, Status
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import DOCUMENTS, DROPPED, HELD_OUT, IDENTITY, TEXT_HASH, by_identity, column, table_of
from tokenmill.stages.registry import text_stages
from tokenmill.storage import files
from tokenmill.storage.dataset.listed_tables import read_exclusions, read_listed_table
from tokenmill.storage.dataset.versions import shards_of

_PLACE = ("hash", "source", "file", "row", "id")
# A stored row has a `split` and its index there. Any other has the `reason` for which it is in none.
# `first_id` is the id under which a document was stored. A held-out one may have moved to another since.
FOUND = pa.schema(
    [
        *map(DOCUMENTS.field, _PLACE),
        TEXT_HASH,
        ("first_id", pa.string()),
        ("split", pa.string()),
        ("document", pa.int64()),
        ("reason", pa.string()),
        ("cause", pa.string()),
    ]
)
WITHDRAWN = "withdrawn"


def look_up(root: str, manifest: Manifest, identity: str | None, text_hash: str | None) -> list[dict[str, Any]]:
    """A version's rows of FOUND that have this id or else this hash, with hashes in hex.

    Raises:
        UsageError: The hash is none, or the dataset has no ids.
    """
    recipe, digest = stored_recipe(root, manifest), parse_hash((text_hash or "").strip())
    if identity is None and not digest:
        raise UsageError(f'"{text_hash}" is not a hash of 32 hex digits.')
    wanted = Exclusions.of([{"hash": digest, "id": identity}])
    found = find_rows(recipe, manifest, wanted)
    if not len(found):  # The sources may have lost a document since it was taken down.
        barred = read_exclusions(root, manifest).table.select(["hash", "source", "id"])
        barred = barred.filter(wanted.matches(barred))[-1:]
        found = _as_found(barred, reason=pa.repeat(CORE_REASONS[Status.EXCLUDED].name, len(barred)))
    if identity is not None and not (len(found) or recipe.sources_with_ids):
        raise UsageError(f"no source of {root} has an id field. Find a document by --hash or --document.")
    return [row | {"hash": row["hash"] and row["hash"].hex()} for row in found.drop_columns(TEXT_HASH.name).to_pylist()]


def find_rows(recipe: Recipe, manifest: Manifest, wanted: Exclusions) -> pa.Table:
    """The version's documents and dropped rows that have a wanted hash or id, as a table of FOUND.

    It reads every shard's table and every page of the ledger. `recipe.out` is the dataset.
    """
    root, found = recipe.out, [FOUND.empty_table()]
    ledger = read_listed_table(root, manifest.ledger.held_out, HELD_OUT)
    is_withdrawn = pc.field("state") == WITHDRAWN
    for name, split in manifest.splits.items():
        shards = list(shards_of(root, split))
        firsts = np.cumsum([0, *(shard.documents for shard in shards)]).tolist()
        now = None if name == TRAIN else ledger.filter((pc.field("split") == name) & ~is_withdrawn)
        found += files.map_requests(root, partial(_in_shard, root, wanted, name, now), shards, firsts)
    sources = cache(lambda: list_inputs(recipe, manifest.revisions).files)
    for page in manifest.ledger.dropped:
        table = read_listed_table(root, page.file, DROPPED, *_PLACE, "reason", "cause")
        unknown = table.filter(pc.field("id").is_null() & pc.field("source").isin(_strings(recipe.sources_with_ids)))
        if len(unknown):
            table = _with_ids(table, unknown, recipe, sources(), wanted)
        table = table.set_column(_PLACE.index("id"), "id", pc.if_else(pc.equal(table["id"], ""), None, table["id"]))
        found.append(_as_found(table.filter(wanted.matches(table))))
    gone = ledger.filter(is_withdrawn).select(_PLACE)
    listed = pa.concat_tables(found)["hash"].combine_chunks()
    gone = gone.filter(wanted.matches(gone)).filter(~pc.field("hash").isin(listed))
    return pa.concat_tables([*found, _as_found(gone, reason=pa.repeat(WITHDRAWN, len(gone)))])


def _strings(values: list[str]) -> pa.Array:
    return pa.array(values, pa.string())


def _as_found(rows: pa.Table, **columns: object) -> pa.Table:
    nulls = {name: pa.nulls(len(rows)) for name in FOUND.names if name not in rows.column_names}
    return table_of(FOUND, nulls | columns, rows)


def _in_shard(root: str, wanted: Exclusions, split: str, now: pa.Table | None, shard: Shard, first: int) -> pa.Table:
    """The ledger says where a held-out document is `now`, and its shard where it was. Either id finds it."""
    stored = read_listed_table(root, shard.files.documents, DOCUMENTS, *_PLACE)
    table = by_identity(stored)  # A conversation has two hashes, and either finds it.
    matches = wanted.matches(table) | (IDENTITY.name in stored.column_names and wanted.matches(stored))
    if now is not None:
        table = now[first : first + len(table)].select(_PLACE)
        matches |= wanted.matches(table)
    rows: Array = np.flatnonzero(matches)
    as_stored = {"first_id": stored["id"].take(rows), TEXT_HASH.name: stored["hash"].take(rows)}
    return _as_found(table.take(rows), split=pa.repeat(split, len(rows)), document=first + rows, **as_stored)


def _with_ids(
    page: pa.Table, unknown: pa.Table, recipe: Recipe, inputs: list[InputFile], wanted: Exclusions
) -> pa.Table:
    """Release 0.1 stored no ids of dropped rows, so those of the wanted ones are taken from the sources."""
    names = set(zip(unknown["source"].to_pylist(), unknown["file"].to_pylist(), strict=True))
    read = find_in_sources(recipe, [file for file in inputs if (file.source, file.name) in names], inputs, wanted)
    keys = ["hash", "source", "file", "row"]
    numbered = page.select(keys).append_column("at", pa.array(np.arange(len(page))))
    known = numbered.join(read.select(_PLACE), keys, join_type="inner", use_threads=False)
    ids = np.array(page["id"].to_pylist(), object)
    ids[column(known, "at")] = known["id"].to_pylist()
    return page.set_column(_PLACE.index("id"), "id", pa.array(ids, pa.string()))


def find_in_sources(recipe: Recipe, chosen: list[InputFile], inputs: list[InputFile], wanted: Exclusions) -> pa.Table:
    """The rows of the `chosen` ones of the input files that have a wanted hash or id, as a table of FOUND."""

    def tables() -> Iterator[pa.Table]:
        for batch in read_texts(recipe, list(enumerate(chosen)), text_stages(recipe), inputs):
            count = len(batch.texts)
            columns = {
                "hash": batch.identities,
                "source": pa.repeat(batch.origin.source, count),
                "file": pa.repeat(batch.files[0][2], count),
                "row": batch.rows,
                "id": batch.ids,
            }
            table = table_of(pa.schema(map(FOUND.field, _PLACE)), columns)
            hashes = table["hash"].take(pa.array(np.arange(count), mask=batch.text_bytes == 0))
            table = table.set_column(0, "hash", hashes)
            yield _as_found(table.filter(wanted.matches(table)))

    return pa.concat_tables([FOUND.empty_table(), *tables()])
