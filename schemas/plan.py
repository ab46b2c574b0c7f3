"""The plan of a run: what it is to do, and its input files, cut into units."""

from typing import Any, Literal

import msgspec

from tokenmill.schemas.changes import RunRecord
from tokenmill.schemas.layout import Layout
from tokenmill.schemas.manifest import IndexEntry, Subset
from tokenmill.schemas.recipe import Recipe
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


class Version(msgspec.Struct, frozen=True):
    """A version of a stored dataset."""

    root: str
    number: int


class RewordedRow(msgspec.Struct, frozen=True, array_like=True):
    """A row that a donor holds out, with the hash of the other text that a build's settings make of it."""

    split: str
    identity: bytes
    source: str
    file: str
    row: int


class Options(msgspec.Struct, frozen=True, kw_only=True):
    """What a user asks of one run. No later run remembers it."""

    dry_run: bool = False
    reads_sources: bool = True
    resample: bool = False
    reruns_code: bool = False
    """Whether the sources' functions are called on all rows, even if their code is the same."""
    drop_carried: bool = False
    max_removed: float = 100


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    """All that the workers need to know about a build, a refresh or a subset.

    It waits in storage, so that the job's graph stays small. The defaults are those of a build.
    """

    recipe: Recipe
    options: Options = Options()
    tokenizer: TokenizerEntry
    tokenizer_root: str
    """The folder in which workers find the tokenizer's files."""
    record: RunRecord
    revisions: dict[str, str] = {}
    skipped: list[tuple[str, str, str]] = []
    """The source, name and reason of each file that the listing passed over."""
    index: IndexEntry | None
    """What the new version will say about its index."""
    needs_train: bool = True
    is_free_of_near_copies: bool = False
    """Whether every train document will have been compared with every held-out text."""
    entries: list[str] = []
    """The ids, prefixes and hashes that the user has asked this run to exclude."""
    stored_benchmarks: list[str] = []
    """The benchmarks whose stored texts stay out of train, whether or not their files still have them."""
    notes: list[str] = []
    """What planning has found that the user should know."""

    donor: Version | None = None
    """The version whose lasting facts a build takes over."""
    reworded: list[RewordedRow] = []
    """These enter the ledger as withdrawn documents, so that they stay out of train in every later version."""
    parent: Version | None = None
    """The version whose index the selection starts from. For a subset, it belongs to another dataset."""
    subset: Subset | None = None
    layout: Literal["append", "repack", "reorder"] = "append"
    """Whether stored train documents stay in their shards, fill new ones in their order, or get a new order."""
    first_shard: int = 0
    """The number of the first new train shard."""
    damaged_shards: list[int] = []
    """The parent's train shards that lack a file. Their documents are read from the sources again."""
    unreadable_shards: list[int] = []
    """Those of the damaged shards that lack their table."""
    reconsiders: bool = True
    """Whether rows that the parent dropped may enter train."""
    checks_masks: bool = False
    """Whether stored conversations are tokenized too, since earlier rules may have scored other tokens."""
    searches_stored: bool = False
    """Whether the stored documents are searched for near copies in their tokens, since no source is read."""
    unchanged_budgets: list[str] = []
    """The sources whose stored documents keep their place in the budget."""
    refiltered: list[str] = []
    """The sources with another `where` or `apply` than in the parent."""
    with_other_fields: list[str] = []
    """The sources with another `keep_field` than in the parent."""

    @property
    def holder(self) -> Version | None:
        """The version that holds the lasting facts, if there are any yet."""
        return self.parent or self.donor

    @property
    def inherits_files(self) -> bool:
        """Whether the parent's files lie in this dataset's folder, so that the new version can list them."""
        return self.parent is not None and self.subset is None

    @property
    def keeps_lineage(self) -> bool:
        """Whether a loader's state from the parent can resume on the new version."""
        return self.inherits_files and self.layout == "append" and not self.unreadable_shards
