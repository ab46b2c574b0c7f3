"""An export's folder: what it already holds, and the lists and links that make its files a version."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from tokenmill.exports.layout import Layout, Splits
from tokenmill.schemas.errors import DatasetError, listed
from tokenmill.schemas.manifest import Manifest, RelativePath, Shard
from tokenmill.schemas.recipe import differences
from tokenmill.storage import files, urls
from tokenmill.storage.outputs import EXPORT_STATE

_SHARD_FILE = re.compile(r"shards/[^/]+/(part-)?\d{6,}-[0-9a-f]{16}[.-][^/]+")
_LIST = re.compile(r"lists/(\d{6,})/[^/]+\.txt")


class _State(msgspec.Struct):
    settings: dict[str, Any]
    fingerprints: dict[int, str] = {}
    current: int | None = None
    """The version whose export was finished last, and has not been disturbed since."""
    links: dict[RelativePath, str] = {}
    """Each link's file, or "" while that is uncertain."""


class Folder:
    def __init__(self, layout: Layout, splits: Splits, manifest: Manifest, scratch: str) -> None:
        """Open an empty folder, or one with an export of the same settings and the same dataset."""
        self._layout, self._splits, self._scratch = layout, splits, scratch
        self._sizes = self._walk()
        settings = {
            "format": layout.settings.format,
            "name": layout.settings.name,
            "sequence_length": layout.settings.sequence_length,
            "tokenizer": layout.tokenizer.sha256,
            "bos_id": layout.tokenizer.bos_id,
            "eos_id": layout.eos_id,
            **{name: layout.recipe.get(name) for name in ("eos", "allow_special", "unscored_span")},
        }
        self._state = self._read_state() or _State(settings)
        if found := list(differences(self._state.settings, settings)):
            raise DatasetError(f"{layout.out} holds another export: {listed(found, 3)}. Choose another --out.")
        own = {1: manifest.first_fingerprint, manifest.version: manifest.fingerprint}
        if any(self._state.fingerprints.setdefault(version, digest) != digest for version, digest in own.items()):
            raise DatasetError(f"{layout.out} holds an export of another dataset. Choose another --out.")

    def _url(self, path: str) -> str:
        return urls.join(self._layout.out, path)

    def _walk(self) -> dict[str, int]:
        entries = files.walk(self._layout.out, skip=lambda url: urls.base_name(url).startswith("."))
        return {entry.url.removeprefix(self._url("")): entry.size for entry in entries}

    def _read_state(self) -> _State | None:
        out = self._layout.out
        if EXPORT_STATE not in self._sizes:
            if self._sizes or files.stat(out):
                raise DatasetError(
                    f"{out} is not empty and is not a tokenmill export (found: {listed(self._sizes or [out], 3)}). "
                    "Choose another --out."
                )
            return None
        try:
            return msgspec.json.decode(files.read(self._url(EXPORT_STATE)), type=_State)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise DatasetError(f"{self._url(EXPORT_STATE)} is damaged: {error}. Export to another folder.") from None

    def _save(self) -> None:
        files.write(
            self._url(EXPORT_STATE), msgspec.json.format(msgspec.json.encode(self._state)) + b"\n", self._scratch
        )

    @property
    def is_current(self) -> bool:
        return self._state.current == self._layout.version

    def holds(self, split: str, shard: Shard) -> bool:
        paths = self._layout.paths(split, shard)
        whole = self._layout.token_file_bytes(shard) in (None, self._sizes.get(paths[0]))
        return whole and all(self._sizes.get(path) for path in paths)

    def begin(self, rewritten: list[str]) -> None:
        """Claim the folder. A link to a file that is written again would keep the old content."""
        stale = set(rewritten)
        self._state.links = {name: "" if path in stale else path for name, path in self._state.links.items()}
        self._state.current = None
        self._save()
        for path, data in self._layout.constants().items():
            if not self._sizes.get(path):
                files.write(self._url(path), data, self._scratch)

    def finish(self, descriptions: dict[str, bytes]) -> None:
        """Make this version the one that lists, links and descriptions show."""
        layout, self._sizes = self._layout, self._walk()
        for split, shards in self._splits.items():
            if absent := [shard.stem for shard in shards if not self.holds(split, shard)]:
                raise DatasetError(f"{layout.out} lacks shard {listed(absent, 3)} of {split}. Export again.")
            lines = "".join(f"{layout.listed_path(split, shard)}\n" for shard in shards)
            files.write(layout.list_path(split), os.fsencode(lines), self._scratch)
        self._relink()
        for path, data in descriptions.items():
            files.write(self._url(path), data, self._scratch)
        self._state.current = layout.version
        self._save()

    def _same(self, name: str, path: str) -> bool:
        if self._sizes.get(name) != self._sizes[path]:
            return False
        return not urls.is_local(self._layout.out) or os.path.samefile(self._url(name), self._url(path))

    def _relink(self) -> None:
        wanted = {
            name: path
            for split, shards in self._splits.items()
            for index, shard in enumerate(shards)
            for name, path in zip(self._layout.links(split, index), self._layout.paths(split, shard), strict=False)
        }
        known = self._state.links
        right = {name: path for name, path in wanted.items() if known.get(name) == path and self._same(name, path)}
        self._state.links = dict.fromkeys(known | wanted, "") | right
        self._save()
        # All that is wrong goes first, so that a crash leaves no glob with a document twice.
        files.remove([self._url(name) for name in self._state.links if name not in right and name in self._sizes])
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(lambda name: _link(self._url(wanted[name]), self._url(name)), wanted.keys() - right))
        self._state.links = wanted

    def unused(self) -> list[str]:
        """The shard files that only other versions need."""
        splits = self._splits.items()
        needed = {path for split, shards in splits for shard in shards for path in self._layout.paths(split, shard)}
        return [path for path in self._sizes if _SHARD_FILE.fullmatch(path) and path not in needed]

    def prune(self) -> int:
        """Remove the other versions, their lists first."""
        lists = (match for match in map(_LIST.fullmatch, self._sizes) if match)
        files.remove([self._url(match[0]) for match in lists if int(match[1]) != self._layout.version])
        unused = self.unused()
        files.remove(list(map(self._url, unused)))
        return len(unused)


def _link(file: str, name: str) -> None:
    """A hard link on a disk, and a server-side copy in a bucket."""

    def link() -> None:
        if urls.is_local(file):
            os.makedirs(urls.parent(name), exist_ok=True)
            os.link(file, name)
        else:
            filesystem, path = files.locate(file)
            filesystem.cp_file(path, files.locate(name)[1])

    files.attempt("write", name, link)
