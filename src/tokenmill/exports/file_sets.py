"""Which documents go into which of an export's files. Most formats have a set of files for each shard."""

import re
from collections.abc import Iterable, Sequence

import msgspec
import xxhash

from tokenmill.schemas.manifest import Shard, Totals


class FileSet(msgspec.Struct, frozen=True, kw_only=True):
    """The files that hold some consecutive documents of a split, or of one source in it."""

    split: str
    stem: str
    """The start of the files' names. It changes whenever their content would."""
    shards: tuple[int, ...]
    """The numbers of the shards that the documents come from."""
    source: str | None
    """The source whose documents the set holds, or None for all sources."""
    first: int
    """How many of the source's documents in those shards come before the set's first document."""
    documents: int
    tokens: int
    """The number of tokens, as the dataset stores them. It is 0 for a part of a shard that nothing has counted."""
    task: int
    """Sets with the same number here are written together, in one pass over their shards."""


class Task(msgspec.Struct, frozen=True):
    """What one worker does."""

    shards: list[Shard]
    write: list[FileSet]
    audit: list[FileSet]

    @property
    def size(self) -> int:
        return sum(shard.files.tokens.bytes for shard in self.shards)


Splits = dict[str, list[FileSet]]


def totals_of(shard: Shard, source: str | None) -> Totals:
    return shard if source is None else shard.sources[source]


def file_set(split: str, shards: Sequence[Shard], source: str | None = None, task: int | None = None) -> FileSet:
    """Return the set that holds a source's documents in these shards. Without a source, it holds all documents."""
    documents = sum(totals_of(shard, source).documents for shard in shards)
    whole = FileSet(
        split=split,
        stem=shards[0].stem,
        shards=tuple(shard.number for shard in shards),
        source=source,
        first=0,
        documents=documents,
        tokens=sum(totals_of(shard, source).tokens for shard in shards),
        task=shards[0].number if task is None else task,
    )
    is_one_shard = len(shards) == 1 and documents == shards[0].documents
    return whole if is_one_shard else renamed(whole, source, [shard.stem for shard in shards])


def part_of(whole: FileSet, first: int, stop: int, tokens: int = 0) -> FileSet:
    """Return the set that holds the documents from `first` up to `stop` of another set."""
    part = msgspec.structs.replace(whole, first=whole.first + first, documents=stop - first, tokens=tokens)
    return whole if part.documents == whole.documents else renamed(part, first, stop)


def renamed(files: FileSet, *reasons: object) -> FileSet:
    """Return the same set under a stem that also depends on these values."""
    digest = xxhash.xxh3_64_hexdigest(msgspec.json.encode((files.stem, reasons)))
    return msgspec.structs.replace(files, stem=f"{files.shards[0]:06d}-{digest}")


def joined(groups: Iterable[list[Shard]], source: str | None, least: int) -> list[list[Shard]]:
    """Join consecutive groups of shards until each has `least` tokens of a source. What remains joins the last.

    A group that is large enough always ends a result, so a change to one shard leaves the others' files as they are.
    """
    results: list[list[Shard]] = []
    waiting: list[Shard] = []
    tokens = 0
    for group in groups:
        waiting += group
        tokens += sum(totals_of(shard, source).tokens for shard in group)
        if tokens >= least:
            results.append(waiting)
            waiting = []
            tokens = 0
    if results:
        results[-1] += waiting
    elif waiting:
        results.append(waiting)
    return results


def _label_of(source: str) -> str:
    """A source's name as part of a file's. No two sources get the same, even where letter case does not count."""
    plain = re.sub(r"[^a-z0-9_-]", "_", source.lower())[:40]
    return plain if plain == source else f"{plain}.{xxhash.xxh32_hexdigest(source.encode())}"


def by_folder(sets: list[FileSet]) -> dict[str, list[FileSet]]:
    """For loaders that take a folder: a split's sets, by their folder. Each source's is inside the split's."""
    found: dict[str, list[FileSet]] = {}
    for each in sets:
        found.setdefault(folder_of(each.split, each.source), []).append(each)
    return found


def folder_of(split: str, source: str | None = None) -> str:
    return f"data/{split}" if source is None else f"data/{split}/{_label_of(source)}"
