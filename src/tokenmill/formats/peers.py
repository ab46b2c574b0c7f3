"""Judging a file that lacks the text field by its peers, the other files of its source.

Spark and others leave null fields out of JSON, so a small part of a corpus may have no text field at all. A file that
keeps its text under another name looks the same, but for that name. So a file passes only if its peers have the text
field and every field that it has. Only the start of some peers is read, which can refuse a file but never pass one.
"""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from tokenmill.formats.input_format import FORMATS
from tokenmill.formats.reading import Reading
from tokenmill.formats.records import Selector
from tokenmill.formats.signatures import NotText
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.plan import InputFile, Piece
from tokenmill.schemas.source import Source

_MOST_PEERS = 32
# Bytes to read of all the peers together, as they are stored.
_SAMPLE_BYTES = 16 << 20
_MOST_FIELDS = 100_000
_UNREADABLE = (InputError, NotText, UnicodeError, RecursionError)


def peers_of(inputs: Iterable[InputFile]) -> dict[str, tuple[InputFile, ...]]:
    """For each source, the largest of its files in formats that leave out null fields."""
    formats = {name for name, declared in FORMATS.items() if declared.omits_nulls}
    found: dict[str, list[InputFile]] = {}
    for file in inputs:
        if file.format in formats:
            found.setdefault(file.source, []).append(file)
    return {name: tuple(heapq.nlargest(_MOST_PEERS, own, lambda file: file.size)) for name, own in found.items()}


def lacks_only_nulls(reading: Reading, lacking: Iterable[str]) -> bool:
    """Whether a piece, in which no record has these fields, has no texts and is like its peers in all else."""
    # A file with texts and without another wanted field would have them all filtered out, or lose their ids.
    lacking = [name for name in lacking if name in reading.selector.fields]
    if not (lacking and FORMATS[reading.piece.file.format].omits_nulls):
        return False
    others = _fields_of_peers(reading)
    known = [set[str]().union(*(fields for fields in others if name in fields)) for name in lacking]
    if not all(known):
        return False
    allowed, own = set.intersection(*known), set[str]()
    return all(own <= allowed for _ in _survey(replace(reading), own)) and own <= allowed


def is_field_of_peers(reading: Reading, name: str) -> bool:
    """Whether another file's records have this field beside their text."""
    return any(fields.issuperset([name, *reading.selector.fields]) for fields in _fields_of_peers(reading))


def _fields_of_peers(reading: Reading) -> list[set[str]]:
    if all(peer.url == reading.url for peer in reading.peers):
        return []
    return _sample(reading.peers, reading.source, reading.limit)


@lru_cache(8)
def _sample(peers: tuple[InputFile, ...], source: Source, limit: int) -> list[set[str]]:
    """The fields in the first records of each file."""
    found, left = [set[str]() for _ in peers], _SAMPLE_BYTES
    # The smallest come first, and leave what they do not need to the others.
    for number, file in reversed(list(enumerate(peers))):
        reading = Reading(Piece(0, file, 0, file.size), source, limit, None, unwraps=False)
        # The file's own reader reports what is wrong with it.
        with suppress(*_UNREADABLE):
            for _ in _survey(reading, found[number]) if left > 0 else ():
                if reading.position() > max(left // (number + 1), 2 << 20) or len(found[number]) > _MOST_FIELDS:
                    break
        left -= min(reading.position(), left // (number + 1)) if found[number] else reading.position()
    return found


def _survey(reading: Reading, fields: set[str]) -> Iterator[object]:
    """Read rows only to add the names of their fields to this set."""
    reading.selector = _Surveyor(reading.source, fields)
    return FORMATS[reading.piece.file.format].read(reading)


class _Surveyor(Selector):
    """Asks its reader for the fields of every record, and not only of the first."""

    def __init__(self, source: Source, fields: set[str]) -> None:
        super().__init__(source, (), None)
        self.is_plain, self.takes_blocks, self._seen = False, False, fields

    @property
    def wants_fields(self) -> bool:
        return True

    def note_fields(self, record: Mapping[str, object] | Iterable[str]) -> None:
        self._seen.update(_paths(record) if isinstance(record, Mapping) else record)


def _paths(record: Mapping[str, object]) -> Iterator[str]:
    for name, value in record.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{inner}" for inner in _paths(value))
