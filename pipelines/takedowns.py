"""A refresh's takedowns: from the ids and hashes that a user gives to all that has to stay out.

An entry also bars the texts and the ids of the rows that it finds and of their copies, so that a document returns
neither under another id nor as an edit. Later rows add nothing: a removed page soon reads "Not found", as others do.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from tokenmill.pipelines.changes import Changes
from tokenmill.pipelines.lookup import find_in_sources, find_rows
from tokenmill.schemas.errors import InputError, UsageError, counted, listed
from tokenmill.schemas.exclusions import Exclusions, parse_hash
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.recipe import Recipe
from tokenmill.storage import files, urls
from tokenmill.storage.dataset.listed_tables import read_exclusions

Row = dict[str, Any]
_MOST_IDS = 100


@dataclass
class Takedowns:
    exclusions: Exclusions
    """All that the new version keeps out, with the parent's."""
    is_new: bool = False
    """Whether that is more than the parent's."""
    unmatched: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_entries(path: str | os.PathLike[str]) -> list[str]:
    """The lines of a file of ids and hashes. Raises InputError unless it is text in UTF-8."""
    url = urls.absolute(path)
    try:
        text = files.read(url).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{url} is not text in UTF-8. Save it so, with one id or hash a line.")
    return text.replace("\r", "\n").split("\n")


def find_takedowns(
    entries: Iterable[str | bytes], recipe: Recipe, stored: Recipe, parent: Manifest, changes: Changes
) -> Takedowns:
    """Look the entries up in the parent version, and any that it lacks in the new and changed files.

    Raises:
        UsageError: An entry is no hash, and no source has ids.
    """
    if isinstance(entries, str | bytes | os.PathLike):
        raise UsageError("exclude takes a list of ids and hashes, not one string or a path.")
    before = read_exclusions(recipe.out, parent)
    settled = before.found
    given = [entry for entry in dict.fromkeys(map(_entry, entries)) if entry and entry not in settled]
    if not given:
        return Takedowns(before)
    with_ids = [*recipe.sources_with_ids, *stored.sources_with_ids]
    if not with_ids and (ids := [entry for entry in given if not parse_hash(entry)]):
        raise UsageError(
            f'cannot exclude "{ids[0][:160]}": it is not a hash of 32 hex digits, and no source of {recipe.out} has an '
            "id field. `tokenmill show` prints a document's hash."
        )
    wanted = Exclusions.parse(given, with_ids)
    found = list(_attributed(find_rows(recipe, parent, wanted).to_pylist(), wanted))
    if missing := set(given) - {row["entry"] for row in found}:
        rest, unread = Exclusions.parse(missing, with_ids), [file for _, file in changes.to_read()]
        found += _attributed(find_in_sources(recipe, unread, changes.files, rest).to_pylist(), rest)
    notes = list(_ambiguities(found))
    if with_ids and found:
        # An id's text may have copies under other ids, and a text's id may have other texts.
        reached = _barred(found)
        found += _attributed(find_rows(recipe, parent, reached).to_pylist(), reached)

    exclusions = before.adding(wanted.table, _barred(found).table)
    matched = exclusions.found
    if unmatched := [entry for entry in given if entry not in matched]:
        notes.append(
            f"no row matches {len(unmatched):,} of the ids and hashes to exclude: {listed(unmatched, 5)}. "
            "They are recorded, and keep out any later row that does."
        )
    return Takedowns(exclusions, len(exclusions) > len(before), unmatched, notes)


def _barred(found: list[Row]) -> Exclusions:
    """The hashes and ids of these rows. A text with very many ids is boilerplate, which says nothing about them."""
    ids = Counter(text_hash for text_hash, *_ in {(row["hash"], row["source"], row["id"]) for row in found})
    return Exclusions.of(row if ids[row["hash"]] <= _MOST_IDS else row | {"source": None, "id": None} for row in found)


def _entry(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value).strip()


def _attributed(rows: list[Row], wanted: Exclusions) -> Iterator[Row]:
    """Each of the rows that `wanted` has found, once for each entry that it matches."""
    entries = defaultdict(set)
    for each in wanted.table.to_pylist():
        entries[each["hash"]].add(each["entry"])
        entries[each["source"], (each["id"] or "").strip() or None].add(each["entry"])
    for row in rows:
        keys = list(filter(None, (row["hash"], row["text_hash"])))
        keys += product((None, row["source"]), (each.strip() for each in (row["id"], row["first_id"]) if each))
        for entry in {entry for key in keys for entry in entries.get(key, ())}:
            yield row | {"entry": entry, "found": True}


def _ambiguities(found: list[Row]) -> Iterator[str]:
    sources = defaultdict(set)
    for row in found:
        if row["id"] == row["entry"]:
            sources[row["entry"]].add(row["source"])
    if shared := [entry for entry, names in sources.items() if len(names) > 1]:
        yield (
            f"several sources have {counted(len(shared), 'id')} to exclude, whose documents all leave: "
            f"{listed(shared, 5)}. For one source alone, write its name and a tab before the id."
        )
