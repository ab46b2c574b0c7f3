"""Paths and URLs, in the one spelling that tokenmill stores and compares."""

import os
import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple

from tokenmill.schemas.errors import UsageError

# Matches a URL with a password or a query. A password may contain a slash. A "?" counts as a glob's wildcard, unless a
# "=" follows it or the URL is http(s).
_WITH_SECRET = re.compile(r"://[^/@]*:(?!\d+/).*@|://.*\?[^/]*=|https?://([^/]*@|.*\?)", re.IGNORECASE | re.DOTALL)
_IN_ARCHIVE = re.compile(r"\w+://[^[]*::")


Test = Callable[[str], bool]
"""A predicate on URLs."""


class Entry(NamedTuple):
    """A file, as a listing gives it."""

    url: str
    size: int
    stamp: str
    """Changes when the file does. Empty where the storage reports nothing of the kind."""
    encoding: str | None = None
    """The Content-Encoding with which a bucket stores it. Its size and its ranges are those of the encoded bytes."""


def is_local(url: str) -> bool:
    return "://" not in url


def is_glob(url: str) -> bool:
    return bool(re.search(r"[*?[]", url))


def join(folder: str, path: str) -> str:
    return f"{folder.removesuffix('/')}/{path}"


def parent(url: str) -> str:
    return url.rpartition("/")[0] or "/"


def base_name(url: str) -> str:
    return url.rpartition("/")[2]


def redacted(message: str) -> str:
    """A client's message without the passwords and signatures in its URLs."""
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"://[^\s/@]*@", "://", message))


def absolute(url: str | os.PathLike[str], base: str = ".") -> str:
    """An absolute path, or a URL without a final slash. A relative path counts from `base`."""
    url = os.fspath(url)
    if _WITH_SECRET.search(url):
        protocol = url.partition("://")[0]
        raise UsageError(
            f"a {protocol}:// URL holds a password or a query, which would be stored with the dataset. "
            f"Give credentials through the environment, such as fsspec's FSSPEC_{protocol.upper()} variable."
        )
    if re.search("[\0\ud800-\udfff]", url):
        raise UsageError(f"the path {url} holds NUL or is not valid UTF-8. Rename it.")
    if _IN_ARCHIVE.match(url):
        raise UsageError(f"{url} names a file inside an archive. Unpack the archive first.")
    url = os.path.expanduser(url.removeprefix("file://"))
    if not is_local(url):
        return re.sub(r"^gcs://", "gs://", url).rstrip("/")
    if is_local(base) or os.path.isabs(url):
        return os.path.abspath(os.path.join(base, url))
    protocol, _, folder = base.partition("://")
    return f"{protocol}://{posixpath.normpath(join(folder, url))}"
