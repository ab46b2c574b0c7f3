"""For a refresh's dry run: every stored document that the real run would remove."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.pipelines.changes import Changes
from tokenmill.pipelines.lookup import find_rows
from tokenmill.pipelines.reading import read_texts
from tokenmill.pipelines.takedowns import Takedowns
from tokenmill.schemas.ids import HeldOutIds
from tokenmill.schemas.keys import among
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import DOCUMENTS, HELD_OUT, HELD_OUT_IDS, column
from tokenmill.stages.registry import text_stages
from tokenmill.storage.dataset.listed_tables import read_identified, read_listed_table
from tokenmill.storage.dataset.loss import check_not_emptied
from tokenmill.storage.dataset.versions import shards_of
from tokenmill.storage.work import plans


@dataclass(frozen=True)
class Removal:
    """Documents of one input file that leave a split. Those of a changed file come back if it still has them."""

    split: str
    reason: str
    source: str
    file: str
    documents: int
    rows: list[int] = field(default_factory=list)
    """Empty if it is all of the file's documents."""


def find_removals(
    recipe: Recipe, parent: Manifest, changes: Changes, drop_carried: bool, added: pa.Table
) -> list[Removal]:
    """Reads the new and changed files, without tokenizing, where their texts decide what else goes."""
    root, stale = recipe.out, changes.stale()
    present = {(file.source, file.name) for file in changes.files}
    removals = [
        Removal(TRAIN, "file changed" if (source, file) in present else "file removed", source, file, documents)
        for source, file, documents in zip(
            *stale.select(["source", "file", "train_documents"]).to_pydict().values(), strict=True
        )
        if documents
    ]
    if len(added):
        removals += _contaminated(added, recipe, parent, changes)
    if not (drop_carried or recipe.sources_with_ids):
        return removals
    held = read_listed_table(root, parent.ledger.held_out, HELD_OUT)
    found = Counter[bytes]()
    ids = set[tuple[str, str | None]]()
    for source, text_hash, identity in _copies_of(held, recipe, changes):
        found[text_hash] += 1
        ids.add((source, identity))

    if drop_carried:
        staying = []
        for row, is_stale in zip(held.to_pylist(), plans.file_index(held, stale) >= 0, strict=True):
            unplaced = row["state"] == "carried" or (row["state"] == "present" and is_stale)
            found[row["hash"]] -= unplaced
            staying.append(found[row["hash"]] >= 0 if unplaced else row["state"] == "present")
        check_not_emptied(parent, held.filter(pa.array(staying, pa.bool_())))
        leaving = held.filter(~np.array(staying, bool)).filter(pc.field("state") != "withdrawn")
        removals += _by_file(leaving, "text no longer in the sources")

    with_ids = set(recipe.sources_with_ids)
    new_ids = [{"source": source, "id": identity} for source, identity in ids if identity and source in with_ids]
    known = read_listed_table(root, parent.ledger.held_out_ids, HELD_OUT_IDS)
    held_ids = HeldOutIds(known).adding(pa.Table.from_pylist(new_ids, HELD_OUT_IDS))
    for shard in shards_of(root, parent.splits[TRAIN]) if TRAIN in parent.splits and with_ids else ():
        if shard.sources.keys() & with_ids and plans.may_hold(
            changes.ledger.take(changes.previous[changes.unchanged]), shard
        ):
            table = read_listed_table(root, shard.files.documents, DOCUMENTS, "source", "file", "row", "id")
            removals += _by_file(
                table.filter(held_ids.matches(table) & (plans.file_index(table, stale) < 0)), "id held out"
            )
    return removals


def excluded_documents(recipe: Recipe, parent: Manifest, changes: Changes, takedowns: Takedowns) -> list[Removal]:
    """Those that are taken down, other than the train documents that leave with their file anyway."""
    if not takedowns.is_new:
        return []
    found = find_rows(recipe, parent, takedowns.exclusions).filter(pc.field("split").is_valid())
    with_file = (column(found, "split") == TRAIN) & (plans.file_index(found, changes.stale()) >= 0)
    return _by_file(found.filter(~with_file), "excluded")


def _contaminated(texts: pa.Table, recipe: Recipe, parent: Manifest, changes: Changes) -> Iterator[Removal]:
    from tokenmill.overlap.matcher import Matcher

    matcher, batches = (
        Matcher(texts),
        read_texts(recipe, changes.unread(), text_stages(recipe, words=True), changes.files),
    )
    hashes = np.sort(
        np.concatenate([column(texts, "hash"), *(each.identities[matcher.in_batch(each)[:, 0]] for each in batches)])
    )
    for shard in shards_of(recipe.out, parent.splits[TRAIN]) if TRAIN in parent.splits else ():
        table = read_identified(recipe.out, shard, "source", "file", "row")
        leaving = among(column(table, "hash"), hashes) & (plans.file_index(table, changes.stale()) < 0)
        yield from _by_file(table.filter(leaving), "contaminated")


def _copies_of(held: pa.Table, recipe: Recipe, changes: Changes) -> Iterator[tuple[str, bytes, str | None]]:
    """The source, hash and id of each row of the new and changed files that has a held-out text.

    A row that a filter drops gives its id, and no hash.
    """
    hashes = np.sort(column(held, "hash"))
    for batch in read_texts(recipe, changes.to_read(), text_stages(recipe), changes.files):
        for row in np.flatnonzero(among(batch.identities, hashes)):
            yield (
                batch.origin.source,
                batch.identities[row : row + 1].tobytes() if batch.texts[row] else b"",
                batch.ids[row],
            )


def _by_file(documents: pa.Table, reason: str) -> list[Removal]:
    rows = defaultdict(list)
    for document in documents.to_pylist():
        rows[document.get("split", TRAIN), document["source"], document["file"]].append(document["row"])
    return [Removal(split, reason, source, file, len(own), sorted(own)) for (split, source, file), own in rows.items()]
