"""Lists the files of all sources in input order, and decides which are held out and which are read only once."""

import posixpath
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenmill.formats.finder import Finder, Reason, Skipped
from tokenmill.formats.input_format import FORMATS
from tokenmill.formats.links import Links
from tokenmill.schemas.errors import InputError, listed
from tokenmill.schemas.plan import InputFile
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.source import Source
from tokenmill.schemas.splits import Split
from tokenmill.storage import files

_NOTES: dict[Reason, str] = {
    "unknown_extension": "skipped files whose extension is unknown or not wanted",
    "description": "skipped files that describe the data",
    "tokenmill_output": "skipped folders that tokenmill wrote",
    "link": "skipped links to files that are read under another name",
    "not_in_table": "skipped files that are not in their Delta table's latest version",
}


@dataclass
class Listing:
    """The files to read, and what a user should know about the others."""

    files: list[InputFile] = field(default_factory=list)
    skipped: set[Skipped] = field(default_factory=set)
    """The files and folders that were passed over, other than the dataset's own folder and its exports."""
    unmatched: list[str] = field(default_factory=list)
    """Paths and globs at which there is no file."""
    revisions: dict[str, str] = field(default_factory=dict)
    """The commit that each Hub source was read at."""
    unread_splits: dict[str, list[str]] = field(default_factory=dict)
    """For each source, those of its own splits that no setting names."""
    ownerless: list[str] = field(default_factory=list)
    """Held-out files that no source lists, where it matters which source reads them."""

    def notes(self) -> list[str]:
        """A sentence for each thing that may surprise the user."""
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
    """List the files that a recipe reads.

    Args:
        recipe: A recipe whose paths are absolute.
        revisions: The commit at which to read each Hub source, by the source's name.

    Returns:
        Source by source, the sorted train files and then the held-out ones.

    Raises:
        InputError: A file's format is unknown or does not suit the settings, or a folder would likely be misread.
        UsageError: A glob is not valid, or a split is named of a source that has none.
    """
    listing, links = Listing(), Links()
    finders = {s.name: Finder(s, root_of(s), recipe, links, (revisions or {}).get(s.name)) for s in recipe.sources}
    train = {source.name: finders[source.name].split(source.split, None) for source in recipe.sources}
    held: dict[str, dict[str, list[InputFile]]] = {name: {} for name in finders}
    taken: dict[str, dict[str, str]] = {}
    for split in recipe.held_out():
        found = list(_held_out_files(split, recipe.sources_of(split), finders, train, listing))
        for file in _once(found, finders, links):
            if file.source not in (takers := taken.setdefault(finders[file.source].target(file.url), {})):
                held[file.source].setdefault(split.name, []).append(file)
                takers[file.source] = file.url
                taken.setdefault(file.url, takers)
    kept: dict[str, list[InputFile]] = {name: [] for name in finders}
    for name, finder in finders.items():
        for file in train[name]:
            if not (taken and (takers := taken.get(finder.target(file.url)) or taken.get(file.url, {}))):
                kept[name].append(file)
            elif file.url not in takers.values():
                finder.skip(file.url, "link")
    unique = set(map(id, _once([file for own in kept.values() for file in own], finders, links)))
    for name, finder in finders.items():
        own = [file for file in kept[name] if id(file) in unique]
        if kept[name] and not (own or held[name]):
            raise InputError(
                f'through links, source "{name}" has only files that another source reads, such as '
                f"{kept[name][0].url}. Leave it out, or give --as-is to read them twice."
            )
        finder.check_splits(own)
        for found in (own, *held[name].values()):
            formats = {file.format for file in found}
            for link_files in filter(None, {FORMATS[each].link_files for each in formats}):
                found = link_files(found)
            listing.files += found
        listing.skipped |= finder.skipped
        listing.unmatched += finder.unmatched
        listing.unread_splits[name] = finder.unread_splits
    listing.revisions = {name: finder.revision for name, finder in finders.items() if finder.revision}
    return listing


def _once(found: list[InputFile], finders: dict[str, Finder], links: Links) -> list[InputFile]:
    """Keep one path to each file that links would have read twice in the same way: the one with the fewest links."""
    if all(finders[file.source].target(file.url) == file.url for file in found):
        return found
    paths: dict[tuple[object, str], list[InputFile]] = {}
    for file in found:
        paths.setdefault((finders[file.source].way_of_reading, finders[file.source].target(file.url)), []).append(file)
    repeats = set()
    for same in (same for same in paths.values() if len(same) > 1):
        best = min(same, key=lambda file: links.count(file.url))
        for file in (file for file in same if file.url != best.url):
            finders[file.source].skip(file.url, "link")
            repeats.add(file)
    return [file for file in found if file not in repeats]


def _held_out_files(
    split: Split,
    sources: list[Source],
    finders: dict[str, Finder],
    train: dict[str, list[InputFile]],
    listing: Listing,
) -> Iterator[InputFile]:
    """The files that a split names.

    A named file belongs to the source that lists it, since its texts and ids must match that source's.
    """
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
