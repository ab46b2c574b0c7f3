"""The work of a run: input files, cut into units."""

from typing import Any

import msgspec

from tokenmill.schemas.layout import Layout
from tokenmill.schemas.source import Format
from tokenmill.schemas.tokenizer_entry import TokenizerEntry

# Files are digested in blocks of this size, and cut only between blocks. It is part of the ledger's format.
BLOCK_BYTES = 1 << 20
_SEQUENCE_BITS = 28


class InputFile(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    source: str
    name: str
    """The path relative to the source."""
    url: str
    size: int
    stamp: str
    """What the storage reports that changes when the file does."""
    format: Format
    compression: str | None = None
    split: str | None = None
    """The held-out split that the recipe names this file for."""
    continues: bool = False
    """For llm.c files: whether it may begin with the end of the previous file's last document."""
    followers: "tuple[InputFile, ...]" = ()
    """For llm.c files: those in which its last document may go on."""
    layout: Layout | None = None
    """What the file's Delta table or its Hive-style folders add to its rows."""


class Piece(msgspec.Struct, frozen=True, gc=False):
    """The records of a file that begin in a range of its bytes."""

    number: int
    """The file's place in input order."""
    file: InputFile
    start: int
    stop: int

    @property
    def is_whole(self) -> bool:
        return self.start == 0 and self.stop == self.file.size


class Packed(msgspec.Struct, frozen=True):
    """Is pickled as MessagePack, which takes a tenth of the time where it holds a struct for each of many files."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (type(self), msgspec.msgpack.encode(self))


def _unpack(kind: type[Packed], data: bytes) -> Packed:
    return msgspec.msgpack.decode(data, type=kind)


class Unit(Packed, frozen=True, kw_only=True):
    """What one worker reads in one go: a piece of a large file, or some small files of one source."""

    number: int
    name: str
    """A digest of the input and of the settings that affect its parts."""
    pieces: list[Piece]
    spread: bool = False
    """Whether it is so large a share of the input that other workers should tokenize what one reads."""
    only_rows: list[int] | None = None
    """For a refresh that reads a file again, the rows that it wants."""
    finished: int = 0
    """How many of its parts an earlier run wrote."""

    @property
    def size(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces)


class PieceTally(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What a reader found in a piece."""

    number: int
    url: str
    rows: int
    lines: int
    digest: str | None
    """None if the reader stopped early."""
    parsed: bool
    """Whether it has any row that is not bad."""
    lacking: dict[str, str]
    """For each wanted field that no row has, the message that says so."""
    absent: dict[str, str] = {}
    """The same for the optional fields, which another file of the source may have."""
    only_nulls: bool = False
    """Whether the source's other files show that the text was left out for being null."""


class Origin(Packed, frozen=True, kw_only=True):
    """Where a batch, and the part made of it, comes from."""

    unit: int
    name: str
    sequence: int
    source: str
    split: str | None = None
    files: list[int] = []
    """The file number of each of the unit's pieces. Texts from a user's own PCollection have none."""
    input_bytes: int = 0
    tallies: list[PieceTally] | None = None
    """Set on a unit's last batch."""

    @property
    def position(self) -> int:
        """Sorts batches into input order."""
        return self.unit << _SEQUENCE_BITS | self.sequence


class JobSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What the commit needs to know. It waits in storage, so that the job's graph stays small."""

    recipe: dict[str, Any]
    operating: dict[str, Any]
    tokenizer: TokenizerEntry
    revisions: dict[str, str] = {}
    skipped: list[tuple[str, str, str]] = []
    """The source, name and reason of each file that the listing passed over."""
    donor: tuple[str, int] | None = None
    """The folder and version of the dataset whose held-out splits a build takes over."""
    needs_train: bool = True
    max_removed: float = 100
    environment: dict[str, Any] = {}
