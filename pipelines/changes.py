"""How the sources differ now from what a version was made of."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from tokenmill.formats.input_format import FORMATS
from tokenmill.schemas.errors import DatasetError, listed
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Manifest, Shard
from tokenmill.schemas.plan import InputFile, Piece
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import FILES, table_of
from tokenmill.storage.dataset import history
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.dataset.versions import last_whole_version, missing_files, shards_of
from tokenmill.storage.input_stream import InputStream
from tokenmill.storage.work import plans


@dataclass
class Changes:
    files: list[InputFile]
    """The files now, in input order."""
    ledger: pa.Table
    previous: Array
    """For each file, its row in the ledger, or -1."""
    unchanged: Array
    digested: int = 0
    """How many files had to be read to tell."""
    missing: list[str] = field(default_factory=list)
    """The version's files that are absent or cut. The input files of their shards count as changed."""

    @classmethod
    def from_nothing(cls, files: list[InputFile]) -> "Changes":
        return cls(files, FILES.empty_table(), np.full(len(files), -1), np.zeros(len(files), bool))

    def to_read(self) -> list[tuple[int, InputFile]]:
        return [(number, self.files[number]) for number in np.flatnonzero(~self.unchanged).tolist()]

    def unread(self) -> list[tuple[int, InputFile]]:
        """The unchanged files that train has documents of, or duplicates that could take their place."""
        return [(number, file) for number, file in enumerate(self.files) if self.unchanged[number] and not file.split]

    def stale(self) -> pa.Table:
        """The ledger's rows for the files that have changed or gone."""
        previous, unchanged = self.previous, self.unchanged
        return self.ledger.filter(~np.isin(np.arange(len(self.ledger)), previous[unchanged]))

    def names(self) -> dict[str, list[str]]:
        """The added, changed and removed files, as source/file."""
        previous = self.previous
        gone = self.ledger.filter(~np.isin(np.arange(len(self.ledger)), previous))
        return {
            "added": [f"{file.source}/{file.name}" for number, file in self.to_read() if previous[number] < 0],
            "changed": [f"{file.source}/{file.name}" for number, file in self.to_read() if previous[number] >= 0],
            "removed": [f"{row['source']}/{row['file']}" for row in gone.select(["source", "file"]).to_pylist()],
        }

    def inputs(self) -> pa.Table:
        previous, unchanged = self.previous, self.unchanged
        columns = {name: [getattr(file, name) for file in self.files] for name in ("source", "split", "size", "stamp")}
        columns |= {"file": [file.name for file in self.files], "input": plans.encode_inputs(self.files)}
        return table_of(plans.INPUTS, columns, self.ledger.take(pa.array(previous, mask=~unchanged)))


def find_changes(recipe: Recipe, manifest: Manifest, files: list[InputFile]) -> Changes:
    """A file is unchanged if its size and digest are. A stamp seen with that digest before saves reading it."""
    ledger = read_listed_table(recipe.out, manifest.ledger.files, FILES)
    names = pa.table({"source": [file.source for file in files], "file": [file.name for file in files]}, _NAMES)
    previous = plans.file_index(names, ledger)
    # A source with a limit is a sample: the files past it were never read, and are no change.
    limited = {source.name for source in recipe.sources if source.limit_docs}
    counted = np.array(
        [index >= 0 or file.source not in limited for file, index in zip(files, previous, strict=True)], bool
    )
    files, names, previous = [files[n] for n in np.flatnonzero(counted)], names.filter(counted), previous[counted]

    stamps = history.recall_stamps(recipe.out)
    seen = plans.file_index(names, stamps)
    sizes, splits, digests = ([*ledger[name].to_pylist(), None] for name in ("size", "split", "digest"))
    seen_stamps, seen_digests = ([*stamps[name].to_pylist(), None] for name in ("stamp", "digest"))
    unchanged, suspects = np.zeros(len(files), bool), []
    for number, (file, row, at) in enumerate(zip(files, previous.tolist(), seen.tolist(), strict=True)):
        if (file.size, file.split) == (sizes[row], splits[row]):
            vouched = file.stamp and (file.stamp, digests[row]) == (seen_stamps[at], seen_digests[at])
            unchanged[number] = True
            suspects += [] if vouched or digests[row] is None else [number]
    with ThreadPoolExecutor(8) as threads:
        for number, digest in zip(suspects, threads.map(lambda n: _digest(files[n]), suspects), strict=True):
            unchanged[number] = digest == digests[previous[number]]

    missing = missing_files(recipe.out, manifest)
    for shard in _damaged_train_shards(recipe.out, manifest, set(missing)):
        unchanged &= ~np.append(plans.in_range(ledger, shard), False)[previous]

    changes = Changes(files, ledger, previous, unchanged, len(suspects), missing)
    # A document runs on from one llm.c file into the next, so that they change together.
    touched = {file.source for _, file in changes.to_read()} | set(changes.stale()["source"].to_pylist())
    linked = [n for n, file in enumerate(files) if file.source in touched and FORMATS[file.format].link_files]
    unchanged[linked] = False
    return changes


def _damaged_train_shards(root: str, manifest: Manifest, missing: set[str]) -> list[Shard]:
    """These can be made again from the sources. Any other missing file is an error."""
    train = shards_of(root, manifest.splits[TRAIN]) if missing and TRAIN in manifest.splits else ()
    damaged = [shard for shard in train if any(file.path in missing for file in shard.files)]
    if others := sorted(missing - {file.path for shard in damaged for file in shard.files}):
        raise DatasetError(
            f"version {manifest.version} of {root} is damaged: it lacks all or part of {listed(others, 3)}, which "
            "the sources cannot replace. Restore it from a copy, or build anew."
            + last_whole_version(root, manifest.version)
        )
    return damaged


_NAMES = pa.schema([FILES.field("source"), FILES.field("file")])


def _digest(file: InputFile) -> str:
    stream = InputStream(Piece(0, file, 0, file.size))
    digest = stream.digest()
    stream.check_unchanged()
    return digest
