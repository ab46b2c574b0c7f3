"""Where local paths lead through symbolic links."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from tokenmill.storage import urls

_MANY_FILES = 16


class Links:
    """Resolves paths, and each folder only once."""

    def __init__(self) -> None:
        self._resolved: dict[str, tuple[str, int]] = {"/": ("/", 0)}
        """For each path so far: its target, and how many of its names are links."""

    def survey(self, paths: Iterable[str]) -> None:
        """List the folders of these paths to learn which files are not links. That saves a request for each file."""
        for folder, count in Counter(map(urls.parent, paths)).items():
            if count >= _MANY_FILES and folder.startswith("/"):
                target, links = self._resolve(folder)
                with suppress(OSError), os.scandir(folder) as children:
                    plain = (child for child in children if not child.is_symlink())
                    self._resolved |= {child.path: (urls.join(target, child.name), links) for child in plain}

    def target(self, url: str) -> str:
        """The path without links. Any other URL is its own target."""
        return (self._resolved.get(url) or self._resolve(url))[0]

    def count(self, url: str) -> int:
        """How many of the path's names are links."""
        return self._resolve(url)[1]

    def _resolve(self, url: str) -> tuple[str, int]:
        if not url.startswith("/"):
            return url, 0
        if url not in self._resolved:
            folder, links = self._resolve(urls.parent(url))
            path = urls.join(folder, urls.base_name(url))
            self._resolved[url] = (os.path.realpath(path), links + 1) if os.path.islink(path) else (path, links)
        return self._resolved[url]
