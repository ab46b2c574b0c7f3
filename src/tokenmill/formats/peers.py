"""Judging a file that lacks the text field by its peers, the other files of its source.

Spark and others leave null fields out of JSON, so a small part of a corpus may have no text field at all. A file that
keeps its text under another name looks the same, except that it has a field which the others lack. So a file is
accepted only if its peers have the text field, and also every field that the file has. Only the start of some peers is
read. That may wrongly refuse a file, but never wrongly accepts one.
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
_LEAST_SHARE = 2 << 20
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
    # Only the text's own fields count. A file that lacks another wanted field would lose its rows or their ids.
    lacking = [name for name in lacking if name in reading.selector.fields]
    if not (lacking and FORMATS[reading.piece.file.format].omits_nulls):
        return False
    # For each lacking field, this has all the fields of the peers that do have it.
    beside: list[set[str]] = []
    for name in lacking:
        having = [fields for fields in _fields_of_peers(reading) if name in fields]
        if not having:
            return False
        beside.append(set.union(*having))
    allowed = set.intersection(*beside)
    own: set[str] = set()
    for _ in _survey(replace(reading), own):
        if not own <= allowed:
            return False
    return own <= allowed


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
    found: list[set[str]] = [set() for _ in peers]
    left = _SAMPLE_BYTES
    # The smallest files are read first, and leave the bytes that they do not need to the others.
    for number in reversed(range(len(peers))):
        if left <= 0:
            break
        file = peers[number]
        share = left // (number + 1)
        reading = Reading(Piece(0, file, 0, file.size), source, limit, None, unwraps=False)
        # The file's own reader reports what is wrong with it.
        with suppress(*_UNREADABLE):
            for _ in _survey(reading, found[number]):
                if reading.position() > max(share, _LEAST_SHARE) or len(found[number]) > _MOST_FIELDS:
                    break
        # A file that has given fields is charged no more than its share, so that the larger ones are read too.
        left -= min(reading.position(), share) if found[number] else reading.position()
    return found


def _survey(reading: Reading, fields: set[str]) -> Iterator[object]:
    """Read rows only to add the names of their fields to this set."""
    reading.selector = _Surveyor(reading.source, fields)
    return FORMATS[reading.piece.file.format].read(reading)


class _Surveyor(Selector):
    """Asks its reader for the fields of every record, and not only of the first."""

    def __init__(self, source: Source, fields: set[str]) -> None:
        super().__init__(source, (), None)
        self.is_plain = False
        self.takes_blocks = False
        self._seen = fields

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
