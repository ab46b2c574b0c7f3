"""The ids, prefixes and hashes that a user gives to take documents down. The selection finds their rows."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokenmill.schemas.errors import InputError, UsageError, listed
from tokenmill.schemas.exclusions import Exclusions, parse_hash
from tokenmill.storage import files, urls


@dataclass(frozen=True)
class Takedowns:
    exclusions: Exclusions
    """The stored takedowns, with the user's entries."""
    entries: list[str]
    """Those of the user's entries that have not matched a row yet."""
    is_new: bool
    """Whether any of them is not stored yet."""


def read_entries(path: str | os.PathLike[str]) -> list[str]:
    """Return the lines of a file of ids and hashes. Raises InputError unless it is text in UTF-8."""
    url = urls.absolute(path)
    try:
        text = files.read(url).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{url} is not text in UTF-8. Save it so, with one id or hash a line.")
    return text.replace("\r", "\n").split("\n")


def add_takedowns(
    stored: Exclusions, entries: Iterable[str | bytes], prefixes: Iterable[str], sources_with_ids: Sequence[str]
) -> Takedowns:
    """Add a user's entries to the stored takedowns.

    Raises:
        UsageError: A prefix is blank, or an entry needs ids and no source has them.
    """
    if isinstance(entries, str | bytes | os.PathLike) or isinstance(prefixes, str):
        raise UsageError("exclude takes a list of ids and hashes, as does exclude_prefixes, not one string or a path.")
    given = [entry for entry in dict.fromkeys(map(_entry, entries)) if entry]
    starts = [prefix.strip() for prefix in prefixes]
    if not all(starts):
        raise UsageError("a blank prefix would take down every document. Give the start of their ids.")
    needing_ids = [*starts, *(entry for entry in given if not parse_hash(entry))]
    if needing_ids and not sources_with_ids:
        raise UsageError(
            f'cannot exclude "{needing_ids[0][:160]}": it is not a hash of 32 hex digits, and no source '
            "of this dataset has an id field. `tokenmill show` prints a document's hash."
        )
    wanted = Exclusions.parse(given, starts, sources_with_ids)
    names = set(wanted.table["entry"].to_pylist())
    open_entries = names - stored.found
    is_new = bool(names - set(stored.table["entry"].to_pylist()))
    return Takedowns(stored.adding(wanted.only(open_entries).table), sorted(open_entries), is_new)


def unmatched_notes(unmatched: list[str]) -> list[str]:
    if not unmatched:
        return []
    return [
        f"no row matches {len(unmatched):,} of the ids and hashes to exclude: {listed(unmatched, 5)}. "
        "They are recorded, and keep out any later row that does."
    ]


def _entry(value: object) -> str:
    return value.hex() if isinstance(value, bytes) else str(value).strip()
