"""Which files a source has now, in input order."""

import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, NamedTuple

import msgspec

from tokenmill.formats import split_files
from tokenmill.formats.compression import SUFFIXES
from tokenmill.formats.globs import Glob
from tokenmill.formats.lake_tables import dead_files
from tokenmill.formats.links import Links
from tokenmill.formats.readers.token_files import MOST_FOLLOWERS
from tokenmill.formats.split_names import held_out_names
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

Reason = Literal["hidden", "unknown_extension", "tokenmill_output", "link", "not_in_table"]
_NOTES: dict[Reason, str] = {
    "unknown_extension": "skipped files with no known extension",
    "tokenmill_output": "skipped folders that tokenmill wrote",
    "link": "skipped links to files that are read under another name",
    "not_in_table": "skipped files that are not in their Delta table's latest version",
}


class Skipped(NamedTuple):
    source: str
    name: str
    """The path relative to the source."""
    reason: Reason
    url: str


@dataclass
class Listing:
    files: list[InputFile] = field(default_factory=list)
    skipped: set[Skipped] = field(default_factory=set)
    """The files and folders that were passed over, other than the dataset's own folder and its exports."""
    unmatched: list[str] = field(default_factory=list)
    """Paths and globs at which there is no file."""
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit that each Hub source was read at."""
    unread_splits: dict[str, list[str]] = field(default_factory=dict)
    """For each source that has splits, those that no setting names."""
    ownerless: list[str] = field(default_factory=list)
    """Held-out files that no source lists, where it matters which source reads them."""

    def notes(self) -> list[str]:
        notes = [
            f'source "{source}" has splits that are not read: {listed(names)}. --validation-split holds one out.'
            for source, names in self.unread_splits.items()
            if names
        ]
        found = {
            **{note: sorted({s.url for s in self.skipped if s.reason == reason}) for reason, note in _NOTES.items()},
            "these input files are empty": [file.url for file in self.files if not file.size],
            "more than one source reads": [url for url, n in Counter(f.url for f in self.files).items() if n > 1],
        }
        return notes + [f"{what}: {listed(names, 3)}." for what, names in found.items() if names]


def list_inputs(recipe: Recipe, revisions: dict[str, str] | None = None) -> Listing:
    """Each source's train files, sorted, and then its held-out ones. `revisions` pins Hub sources."""
    listing, links = Listing(), Links()
    finders = {s.name: _Finder(s, recipe, listing, links, (revisions or {}).get(s.name)) for s in recipe.sources}
    train = {source.name: finders[source.name].split(source.split, None) for source in recipe.sources}
    held: dict[str, dict[str, list[InputFile]]] = {name: {} for name in finders}
    taken: dict[str, dict[str, str]] = {}
    for split in recipe.held_out():
        for file in _once(list(_held_out_files(split, recipe.sources_of(split), finders, train, listing)), finders):
            if file.source not in (takers := taken.setdefault(finders[file.source].target(file.url), {})):
                held[file.source].setdefault(split.name, []).append(file)
                takers[file.source] = file.url
                taken.setdefault(file.url, takers)
    kept: dict[str, list[InputFile]] = {name: [] for name in finders}
    for name, finder in finders.items():
        for file in train[name]:
            if not (takers := taken.get(finder.target(file.url)) or taken.get(file.url, {})):
                kept[name].append(file)
            elif file.url not in takers.values():
                finder.skip(file.url, "link")
    unique = set(_once([file for own in kept.values() for file in own], finders))
    for name, finder in finders.items():
        own = [file for file in kept[name] if file in unique]
        if kept[name] and not (own or held[name]):
            raise InputError(
                f'through links, source "{name}" has only files that another source reads, such as '
                f"{kept[name][0].url}. Leave it out, or give --as-is to read them twice."
            )
        finder.check_splits(own)
        for found in (own, *held[name].values()):
            listing.files += _chained(found)
    return listing


def _once(found: list[InputFile], finders: "dict[str, _Finder]") -> list[InputFile]:
    """Keep one path to each file that links would have read twice in the same way: the one with the fewest links."""
    paths: dict[tuple[object, str], list[InputFile]] = {}
    for file in found:
        paths.setdefault((finders[file.source].way_of_reading, finders[file.source].target(file.url)), []).append(file)
    repeats = set()
    for same in (same for same in paths.values() if len(same) > 1):
        best = min(same, key=lambda file: finders[file.source].links.count(file.url))
        for file in (file for file in same if file.url != best.url):
            finders[file.source].skip(file.url, "link")
            repeats.add(file)
    return [file for file in found if file not in repeats]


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
    owners = {finders[s.name].target(file.url): s.name for s in reversed(sources) for file in train[s.name]}
    alike = len({source.reading_only(name="-", as_is=False) for source in sources}) == 1 and not sources[0].id_field
    for entry in finders[sources[0].name].entries(split.files):
        owner = owners.get(entry.url) or owners.get(finders[sources[0].name].target(entry.url))
        if not owner and len(sources) > 1 and not alike:
            listing.ownerless.append(entry.url)
        yield finders[owner or sources[0].name].describe(entry, split.name)


def root_of(source: Source) -> str:
    """The folder that a source's file names count from. It does not depend on which files match."""
    folders = [files.fixed_part(path) for path in source.paths]
    return "/".join(posixpath.commonprefix([folder.split("/") for folder in folders]))


def _extensions(url: str) -> tuple[Format | None, str | None]:
    stem, _, suffix = url.lower().rpartition(".")
    compression = SUFFIXES.get(f".{suffix}")
    return _FORMATS.get(f".{stem.rpartition('.')[2] if compression else suffix}"), compression


class _Finder:
    def __init__(self, source: Source, recipe: Recipe, listing: Listing, links: Links, revision: str | None) -> None:
        self._source, self._listing, self.links = source, listing, links
        self._outputs = tuple(f"{url}/" for url in (recipe.out, *(export.out for export in recipe.exports)))
        self._literal_paths = recipe.literal_paths
        self._folders: list[tuple[str, list[Entry]]] = []
        """Each folder or glob that was listed, with its files."""
        self._hidden: set[str] = set()
        is_sampled = source.token_budget is not None or source.limit_docs
        self.way_of_reading = source.name if is_sampled else source.reading_only(name="-")
        """Equal for two sources that would make the same documents of a file."""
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

    def target(self, url: str) -> str:
        """What two paths to the same file have in common. A dataset's own list of files is taken at its word."""
        return url if self._source.as_is or self._dataset else self.links.target(url)

    def skip(self, url: str, reason: Reason) -> None:
        name = self._name(url).encode(errors="backslashreplace").decode()
        self._listing.skipped.add(Skipped(self._source.name, name, reason, url))

    def check_splits(self, train: list[InputFile]) -> None:
        """Refuse a folder or glob that would put a corpus's test or validation split into train."""
        is_document = {file.url: file.format == "text" and not self._source.separator for file in train}
        for folder, entries in () if self._source.as_is else self._folders:
            names = {e.url.removeprefix(f"{folder}/"): is_document[e.url] for e in entries if e.url in is_document}
            if held := held_out_names(names):
                raise InputError(
                    f"{folder} holds a train split and also {listed(held, 3)}, which would be trained on. Name the "
                    "train files alone with a glob, hold the others out with --validation-files, or give --as-is to "
                    "train on all."
                )

    def entries(self, paths: Sequence[str]) -> list[Entry]:
        found: dict[str, Entry] = {}
        unsearched: set[str] = set()
        for path in paths:
            if entry := files.stat(path):
                entries = [entry]
            elif entries := self._folder(path):
                self._folders.append((path, entries))
            else:
                entries = self._glob(glob := Glob(path))
                self._folders.append((glob.folder, entries))
            self._listing.unmatched += [] if entries else [path]
            found |= {entry.url: entry for entry in entries}
            # A search to any depth has seen all that lies below its folder.
            is_deep = not entry and ("**" in path or self._folders[-1][0] == path)
            unsearched |= {self._folders[-1][0]} if is_deep else {urls.parent(each.url) for each in entries}
        parquet = [url for url in found if (self._source.format or _extensions(url)[0]) == "parquet"]
        for url in () if self._source.as_is else set(dead_files(parquet, self._hidden, unsearched)):
            self.skip(found.pop(url).url, "not_in_table")
        return sorted(found.values())

    def _walk(self, folder: str, depth: int | None = None, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        """The files below a folder that are no litter or output. Of the others, the `wanted` ones are recorded."""
        hidden: set[str] = set()

        def skip(url: str) -> bool:
            if f"{url}/".startswith(self._outputs):
                return True
            names = url.removeprefix(folder).split("/")
            if not any(map(_LITTER.fullmatch, names)):
                return False
            # A bucket lists each file of a hidden folder, and a disk only the folder.
            plain = list(takewhile(lambda name: not _LITTER.fullmatch(name), names))
            hidden.add(folder + "/".join(names[: len(plain) + 1]))
            return True

        entries = files.walk(folder, depth=depth, skip=skip)
        # An export is corpus only for a source that reads token ids.
        own = [url for url in output_folders(entries, exports=not self._source.source_tokenizer) if url != folder]
        for url in own:
            self.skip(url, "tokenmill_output")
        inside = tuple(f"{url}/" for url in own)
        self._hidden |= hidden
        for url in filter(wanted, hidden):
            if not (url.startswith(inside) or any(output.startswith(f"{url}/") for output in self._outputs)):
                self.skip(url, "hidden")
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
        for url in (url for url, kind in kinds.items() if not kind):
            self.skip(url, "unknown_extension")
        if entries and not known:
            raise _unknown_format(entries[0].url)
        texts = [url for url, kind in kinds.items() if kind == "text"]
        if 0 < len(texts) < len(known):
            raise InputError(
                f"{folder} holds records and also plain text, such as {texts[0]}, which may not be corpus. "
                f"Say which to read with globs, such as '{folder}/**/*.jsonl'."
            )
        return known

    def _glob(self, glob: Glob) -> list[Entry]:
        if not glob.rest or glob.through_first_name in self._literal_paths:
            return []
        matches = glob.matcher()
        # Under `**`, any hidden folder may hold files that match.
        entries = self._walk(glob.folder, glob.depth, matches if glob.depth else bool)
        return [entry for entry in entries if matches(entry.url)]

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
        if not entry.url.isascii() and re.search("[\ud800-\udfff]", entry.url):
            raise InputError(f"the name of {entry.url} is not valid UTF-8. Rename the file.")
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
            return urls.base_name(url)
        if url.startswith(f"{self._root}/"):
            return url[len(self._root) + 1 :]
        if self._root and url.rpartition("://")[0] == self._root.rpartition("://")[0]:
            return posixpath.relpath(f"/{url}", f"/{self._root}")
        return url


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
