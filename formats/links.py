"""Where local paths lead through symbolic links."""

import os

from tokenmill.storage import urls


class Links:
    """Resolves paths, and each folder only once."""

    def __init__(self) -> None:
        self._resolved: dict[str, tuple[str, int]] = {"/": ("/", 0)}

    def target(self, url: str) -> str:
        """The path without links. Any other URL is its own target."""
        return self._resolve(url)[0]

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
