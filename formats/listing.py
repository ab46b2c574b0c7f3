"""Which files a source has now, in input order."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import msgspec

from tokenmill.formats import split_files
from tokenmill.formats.compression import SUFFIXES
from tokenmill.formats.token_files import MOST_FOLLOWERS
from tokenmill.schemas.errors import InputError, UsageError, listed
from tokenmill.schemas.plan import InputFile
from tokenmill.schemas.recipe import Format, Recipe, Source, Split
from tokenmill.storage import files, urls
from tokenmill.storage.files import Entry
from tokenmill.storage.outputs import output_folders

_FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".jsonlines": "jsonl",
    ".jl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".txt": "text",
    ".text": "text",
    ".bin": "llmc",
}
# What Spark, Hadoop, Delta, Office and the desktops leave beside data.
_LITTER = re.compile(
    r"\..*|~\$.*|_(SUCCESS|temporary|(common_)?metadata|spark_metadata|delta_log|(started|committed)_.*)"
    r"|.*_\$folder\$|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini"
)
_NUMBERED = re.compile(r"(.*?)(\d+)((?:-of-\d+)?[^\d/]*(?:\.bz2)?)", re.DOTALL | re.ASCII)


@dataclass
class Listing:
    files: list[InputFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Files in a source's folder that have no known extension."""
    unmatched: list[str] = field(default_factory=list)
    """Paths and globs at which there is no file."""
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit that each Hub source was read at."""
    unread_splits: dict[str, list[str]] = field(default_factory=dict)
    """For each source that has splits, those that no setting names."""
    outputs: list[str] = field(default_factory=list)
    """Other datasets and exports that lie in a source's folder."""
    ownerless: list[str] = field(default_factory=list)
    """Held-out files that no source lists, where it matters which source reads them."""

    def notes(self) -> list[str]:
        notes = [
            f'source "{source}" has splits that are not read: {listed(names)}. --validation-split holds one out.'
            for source, names in self.unread_splits.items()
            if names
        ]
        found = {
            "skipped files with no known extension": self.skipped,
            "skipped folders that tokenmill wrote": self.outputs,
            "these input files are empty": [file.url for file in self.files if not file.size],
            "more than one source reads": [url for url, n in Counter(f.url for f in self.files).items() if n > 1],
        }
        return notes + [f"{what}: {listed(names, 3)}." for what, names in found.items() if names]


def list_inputs(recipe: Recipe, revisions: dict[str, str] | None = None) -> Listing:
    """Each source's train files, sorted, and then its held-out ones. `revisions` pins Hub sources."""
    listing = Listing()
    outputs = tuple(f"{url}/" for url in (recipe.out, *(export.out for export in recipe.exports)))
    finders = {s.name: _Finder(s, outputs, listing, (revisions or {}).get(s.name)) for s in recipe.sources}
    train = {source.name: finders[source.name].split(source.split, None) for source in recipe.sources}
    held: dict[str, dict[str, list[InputFile]]] = {name: {} for name in finders}
    taken: dict[str, set[str]] = {}
    for split in recipe.held_out():
        for file in _held_out_files(split, recipe.sources_of(split), finders, train, listing):
            if file.source not in taken.setdefault(file.url, set()):
                held[file.source].setdefault(split.name, []).append(file)
                taken[file.url].add(file.source)
    for name in finders:
        for own in ([file for file in train[name] if file.url not in taken], *held[name].values()):
            listing.files += _chained(own)
    return listing


def _held_out_files(
    split: Split,
    sources: list[Source],
    finders: "dict[str, _Finder]",
    train: dict[str, list[InputFile]],
    listing: Listing,
) -> Iterator[InputFile]:
    """A named file belongs to the source that lists it, since its texts and ids must match that source's."""
    for source in sources if split.split else ():
        yield from finders[source.name].split(split.split or "", split.name)
    if not (split.files and sources):
        return
    owners = {file.url: source.name for source in reversed(sources) for file in train[source.name]}
    alike = len({source.reading_only(name="-") for source in sources}) == 1 and not sources[0].id_field
    for entry in finders[sources[0].name].entries(split.files):
        if entry.url not in owners and len(sources) > 1 and not alike:
            listing.ownerless.append(entry.url)
        yield finders[owners.get(entry.url, sources[0].name)].describe(entry, split.name)


def root_of(source: Source) -> str:
    """The folder that a source's file names count from. It does not depend on which files match."""
    folders = [files.fixed_part(path) for path in source.paths]
    return "/".join(posixpath.commonprefix([folder.split("/") for folder in folders]))


def _extensions(url: str) -> tuple[Format | None, str | None]:
    stem, _, suffix = url.lower().rpartition(".")
    compression = SUFFIXES.get(f".{suffix}")
    return _FORMATS.get(f".{stem.rpartition('.')[2] if compression else suffix}"), compression


class _Finder:
    def __init__(self, source: Source, outputs: tuple[str, ...], listing: Listing, revision: str | None) -> None:
        self._source, self._outputs, self._listing = source, outputs, listing
        self._dataset = split_files.recognize(source, revision)
        self._root = self._dataset.root if self._dataset else root_of(source)
        if self._dataset:
            listing.unread_splits[source.name] = list(self._dataset.splits)
            if self._dataset.revision:
                listing.revisions[source.name] = self._dataset.revision

    def split(self, name: str, held_out: str | None) -> list[InputFile]:
        """The files of one of the source's own splits."""
        if self._dataset:
            unread = self._listing.unread_splits
            unread[self._source.name] = [other for other in unread[self._source.name] if other != name]
            return [self.describe(entry, held_out, self._dataset.format) for entry in self._dataset.files(name)]
        if held_out or name != "train":
            raise UsageError(
                f'source "{self._source.name}" has no split "{name}": it is not a Hub, save_to_disk or tokenmill '
                "dataset. Name files instead."
            )
        return [self.describe(entry, None) for entry in self.entries(self._source.paths)]

    def entries(self, paths: Sequence[str]) -> list[Entry]:
        found: dict[str, Entry] = {}
        for path in paths:
            entry = files.stat(path)
            entries = [entry] if entry else self._folder(path) or self._glob(path)
            self._listing.unmatched += [] if entries else [path]
            found |= {entry.url: entry for entry in entries}
        return sorted(found.values())

    def _walk(self, folder: str, depth: int | None = None) -> list[Entry]:
        def skip(url: str) -> bool:
            names = url.removeprefix(folder).split("/")
            return f"{url}/".startswith(self._outputs) or any(map(_LITTER.fullmatch, names))

        entries = files.walk(folder, depth=depth, skip=skip)
        # An export is corpus only for a source that reads token ids.
        own = [url for url in output_folders(entries, exports=not self._source.source_tokenizer) if url != folder]
        self._listing.outputs += own
        inside = tuple(f"{url}/" for url in own)
        return [entry for entry in entries if not entry.url.startswith(inside)]

    def _folder(self, folder: str) -> list[Entry]:
        entries = self._walk(folder)
        if self._source.format:
            return entries
        kinds = {entry.url: _extensions(entry.url)[0] for entry in entries}
        # Without a tokenizer to decode it, a .bin beside other files is more likely a model than a corpus.
        if not self._source.source_tokenizer and {*kinds.values()} - {"llmc", None}:
            kinds = {url: None if kind == "llmc" else kind for url, kind in kinds.items()}
        known = [entry for entry in entries if kinds[entry.url]]
        self._listing.skipped += [url for url, kind in kinds.items() if not kind]
        if entries and not known:
            raise _unknown_format(entries[0].url)
        texts = [url for url, kind in kinds.items() if kind == "text"]
        if 0 < len(texts) < len(known):
            raise InputError(
                f"{folder} holds records and also plain text, such as {texts[0]}, which may not be corpus. "
                f"Say which to read with globs, such as '{folder}/**/*.jsonl'."
            )
        return known

    def _glob(self, pattern: str) -> list[Entry]:
        from fsspec.utils import glob_translate

        folder = files.fixed_part(pattern)
        if not (rest := pattern.removeprefix(folder).lstrip("/")):
            return []
        try:
            matches = re.compile(glob_translate(rest)).fullmatch
        except (ValueError, re.error) as error:
            raise UsageError(f"{pattern} is not a valid glob: {error}.") from None
        entries = self._walk(folder, None if "**" in rest else rest.count("/") + 1)
        return [entry for entry in entries if matches(entry.url.removeprefix(folder).lstrip("/"))]

    def describe(self, entry: Entry, split: str | None, dataset_format: Format | None = None) -> InputFile:
        source = self._source
        kind, compression = _extensions(entry.url)
        if not (kind := source.format or dataset_format or kind):
            raise _unknown_format(entry.url)
        if kind in ("text", "lines") and (source.template or source.id_field or source.text_field != "text"):
            raise InputError(f"{entry.url} is plain text, which has no fields. Leave those out, or give --format.")
        if kind in ("text", "lines", "csv", "tsv") and source.source_tokenizer:
            raise InputError(f"{entry.url} is read as {kind}, which holds no token ids. Leave out --source-tokenizer.")
        if kind == "llmc" and not source.source_tokenizer:
            raise InputError(f"{entry.url} is read as llm.c token ids. Name their tokenizer with --source-tokenizer.")
        if source.separator and kind != "text":
            raise InputError(f"{entry.url} is read as {kind}, and --separator applies to --format text only.")
        return InputFile(
            source=source.name,
            name=self._name(entry.url),
            url=entry.url,
            size=entry.size,
            stamp=entry.stamp,
            format=kind,
            compression=compression,
            split=split,
        )

    def _name(self, url: str) -> str:
        if url == self._root:
            name = urls.base_name(url)
        elif url.startswith(f"{self._root}/"):
            name = url[len(self._root) + 1 :]
        elif self._root and url.rpartition("://")[0] == self._root.rpartition("://")[0]:
            name = posixpath.relpath(f"/{url}", f"/{self._root}")
        else:
            name = url
        if not url.isascii() and re.search("[\ud800-\udfff]", url):
            raise InputError(f"the name of {url} is not valid UTF-8. Rename the file.")
        return name


def _unknown_format(url: str) -> InputError:
    return InputError(f"the extension of {url} does not tell its format. Give --format, or use {listed(_FORMATS, 20)}.")


def _chained(found: list[InputFile]) -> list[InputFile]:
    """Tell each llm.c file which follow it: those with the next numbers, so that a gap never joins two documents."""
    numbered = {index: _NUMBERED.fullmatch(file.url) for index, file in enumerate(found) if file.format == "llmc"}
    series = {(match[1], int(match[2]), match[3]): index for index, match in numbered.items() if match}
    chained = list(found)
    for (head, number, tail), index in series.items():
        following = (series.get((head, number + step, tail)) for step in range(1, MOST_FOLLOWERS + 2))
        followers = tuple(found[at or 0] for at in takewhile(lambda at: at is not None, following))
        continues = (head, number - 1, tail) in series
        chained[index] = msgspec.structs.replace(found[index], continues=continues, followers=followers)
    return chained
