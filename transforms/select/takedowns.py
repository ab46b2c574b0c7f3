"""Takedowns: drop every row with a barred text or id, and bar the related texts and ids too.

An entry is an id, a prefix or a hash that the user asked to exclude. When an entry first matches a row, it bars that
row's text and id, and the ids of the text's exact copies. From then on, the text of any row with a barred id is barred
too. So a document cannot return, either under another id or with an edited text.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from tokenmill.schemas.exclusions import Exclusions
from tokenmill.schemas.keys import among
from tokenmill.schemas.part import Part
from tokenmill.schemas.tables import EXCLUSIONS, column
from tokenmill.selection.job import Job
from tokenmill.selection.rows import dropping, identities_or_nulls, open_to
from tokenmill.storage.work import plans
from tokenmill.storage.work.parts import rows_of
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.select.step import Selection
from tokenmill.transforms.side_inputs import as_iter, as_singleton

# A text with more ids than this is boilerplate, which says nothing about the pages that share it.
_MOST_IDS = 100


def is_needed(job: Job) -> bool:
    return job.has_exclusions


def select(parts: PCollection[Part], selection: Selection) -> PCollection[Part]:
    workspace = selection.job.workspace
    known = parts.pipeline | beam.Impulse() | beam.Map(lambda _: plans.read_exclusions(workspace))
    barred = known
    if selection.job.has_unmatched_exclusions:
        new = known | beam.Map(Exclusions.unmatched)
        new = new | "Find the entries' rows" >> _Extend(parts, _with_texts_and_ids)
        new = new | "Find their copies" >> _Extend(parts, _with_texts_and_ids)
        barred = known | "Add the new" >> beam.Map(lambda old, more: old.adding(more.table), as_singleton(new))
    selection.results["exclusions"] = barred | "Find new texts" >> _Extend(parts, _with_texts, only_new_texts=True)
    return parts | beam.Map(_drop_barred, selection.side("exclusions"))


@transform
def _Extend(
    barred: PCollection[Exclusions], parts: PCollection[Part], extend: Any, only_new_texts: bool = False
) -> PCollection[Exclusions]:
    """Find the barred rows, and call `extend` to add their texts or ids to the exclusions."""
    found = parts | beam.FlatMap(_find, as_singleton(barred), only_new_texts)
    return barred | beam.Map(extend, as_iter(found))


def _names_of(table: pa.Table) -> pa.Table:
    """Return the columns by which a takedown matches rows. A held-out document with two ids gets a row for each."""
    columns = {name: table[name] for name in ("source", "id", "hash", "source_hash") if name in table.column_names}
    names = pa.table(columns | {"identity": identities_or_nulls(table)})
    if "first_id" in table.column_names and table["first_id"].null_count < len(table):
        return pa.concat_tables([names, names.set_column(names.column_names.index("id"), "id", table["first_id"])])
    return names


def _find(part: Part, barred: Exclusions, only_new_texts: bool) -> Iterator[pa.Table]:
    """Yield a row of EXCLUSIONS for each barred row and each entry that bars it.

    The parent's rows count even if their file has changed, so that a takedown bars the text that the dataset had.
    """
    names = _names_of(rows_of(part)[0])
    names = names.filter(barred.matches(names))
    if only_new_texts:
        names = names.filter(~among(column(names, "identity"), barred.hashes) & names["identity"].is_valid().to_numpy())
    found = set()
    for row in names.to_pylist():
        for entry in barred.entries_of(row):
            found.add((entry, True, row["identity"], row["source"], row["id"], None))
            if row["identity"] and row.get("source_hash"):
                found.add((entry, True, row["source_hash"], None, None, None))
    if found:
        yield pa.Table.from_pylist([dict(zip(EXCLUSIONS.names, row, strict=True)) for row in found], EXCLUSIONS)


def _with_texts_and_ids(barred: Exclusions, found: Iterable[pa.Table]) -> Exclusions:
    rows = Exclusions().adding(*found).table.to_pylist()
    ids = Counter(text for text, _, _ in {(row["hash"], row["source"], row["id"]) for row in rows})
    for row in rows:
        if row["hash"] and ids[row["hash"]] > _MOST_IDS:
            row["source"] = row["id"] = None
    return barred.adding(Exclusions.of(rows).table)


def _with_texts(barred: Exclusions, found: Iterable[pa.Table]) -> Exclusions:
    """Add the found rows' texts to the exclusions, but not their ids.

    A removed page soon reads "Not found", as do many unrelated pages, whose ids must not be barred.
    """
    rows = Exclusions().adding(*found).table.select(["entry", "found", "hash"]).to_pylist()
    return barred.adding(Exclusions.of(rows).table)


def _drop_barred(part: Part, barred: Exclusions) -> Part:
    table, status = rows_of(part)
    return dropping(part, np.flatnonzero(barred.matches(table) & open_to(status, "excluded")), "excluded")
