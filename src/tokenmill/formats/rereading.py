"""Telling when a file whose bytes have not changed gives other rows than a version stored."""

import msgspec
import xxhash

from tokenmill.formats.batching import UnitReader
from tokenmill.formats.records import Selector
from tokenmill.schemas.plan import InputFile, Piece


def layout_digest(reader: UnitReader, inputs: list[InputFile]) -> str:
    """A digest of what a source's tables and folders say about its wanted fields. Empty if they say nothing.

    It changes when a Delta table renames or drops such a field, when a new folder changes the type of one, and when
    the source moves to a folder that gives another value. One more file or partition does not change it.
    """
    facts: set[bytes] = set()
    # Files with the same layout in the same folder give the same facts.
    examples = {(file.layout, file.name.rpartition("/")[0]): file for file in inputs if file.layout}
    for file in examples.values():
        selector = reader.opened(Piece(0, file, 0, 0)).selector
        facts.update(map(msgspec.json.encode, _layout_facts(selector, file)))
    return xxhash.xxh3_128_hexdigest(b"\n".join(sorted(facts))) if facts else ""


def _layout_facts(selector: Selector, file: InputFile) -> list[tuple[object, ...]]:
    """What a file's layout adds to its wanted fields, beyond what the file's name and bytes tell."""
    if not file.layout:
        return []
    wanted = {*selector.wanted, *(name.partition(".")[0] for name in selector.wanted)}
    facts: list[tuple[object, ...]] = []
    for name, value in file.layout.partition:
        if value is None or not (selector.wants_all or name in wanted):
            continue
        facts.append(("type", name, type(value).__name__))
        if not file.layout.columns and f"/{name}=" not in f"/{file.name}":
            facts.append(("value", name, value))
    if file.layout.maps_columns:
        facts.append(("columns", [each for each in file.layout.columns if selector.wants_all or each.name in wanted]))
    return facts
