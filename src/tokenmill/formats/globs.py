"""Globs, and paths that only look like them. A name that exists holds no wildcard, whatever its characters."""

import re
from collections.abc import Callable

from tokenmill.schemas.errors import UsageError
from tokenmill.storage import files

_THROUGH_WILDCARD = re.compile(r"[*?[][^/]*")


def literal_parts(path: str) -> list[str]:
    """The files and folders along a path that exist and have *, ? or [ in their names."""
    fixed = files.fixed_part(path)
    return [fixed[: name.end()] for name in _THROUGH_WILDCARD.finditer(fixed)]


class Glob:
    """A path, cut before its first name that has a wildcard and does not exist."""

    def __init__(self, pattern: str) -> None:
        self.folder = files.fixed_part(pattern)
        self.rest = pattern.removeprefix(self.folder).lstrip("/")
        """Empty if the path is no glob."""
        self.through_first_name = pattern.removesuffix(self.rest) + self.rest.partition("/")[0]
        """The path up to the end of the first name that has a wildcard."""
        self.depth = None if "**" in self.rest else self.rest.count("/") + 1
        """How many levels below the folder the matches lie, or None for any number."""

    def leads_on(self, folder: str) -> bool:
        """Whether a folder below this one may hold files that match."""
        if self.depth is None:
            return True
        levels = len(folder.removeprefix(self.folder).strip("/").split("/"))
        first_names = self.rest.split("/")[:levels]
        return self.matcher("/".join(first_names))(folder)

    def matcher(self, part: str | None = None) -> Callable[[str], bool]:
        """A test of whether a URL below the folder matches the glob, or this first part of it."""
        from fsspec.utils import glob_translate

        try:
            matches = re.compile(glob_translate(part or self.rest)).fullmatch
        except (ValueError, re.error) as error:
            raise UsageError(f"{self.folder}/{self.rest} is not a valid glob: {error}.") from None
        return lambda url: bool(matches(url.removeprefix(self.folder).lstrip("/")))
