"""Where loaders keep copies of a dataset's files on this machine, and how the outdated copies are removed.

A copy's name holds its checksum and its dataset's first fingerprint. So the copies of one dataset can be found
whatever URL a loader used for it.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Container
from contextlib import suppress
from pathlib import Path

from tokenmill.schemas.errors import StorageError
from tokenmill.schemas.listed_file import File
from tokenmill.storage import files

# Release 0.2 left the dataset out of the name. A download that is not finished ends in ".part".
COPY_NAME = re.compile(r"(?P<sha256>[0-9a-f]{64})(\.(?P<dataset>[0-9a-f]{1,16}))?\.tokenmill(\.part)?")


def copy_name(first_fingerprint: str, file: File) -> str:
    return f"{file.sha256}.{first_fingerprint[:16]}.tokenmill"


def _default_folder() -> Path:
    return Path(tempfile.gettempdir(), f"tokenmill-cache-{os.getuid()}")


def _is_own(folder: Path) -> bool:
    return folder.is_dir() and folder.lstat().st_uid == os.getuid()


def open_folder(folder: str | None) -> str:
    """Create a cache folder, by default the one among the temporary files, and return its path.

    Raises:
        StorageError: The folder cannot be made, or the default one is another user's.
    """
    if folder:
        files.attempt("write", folder, lambda: os.makedirs(folder, exist_ok=True))
        return folder
    default = _default_folder()
    files.attempt("write", str(default), lambda: default.mkdir(0o700, exist_ok=True))
    if not _is_own(default):
        raise StorageError(f"{default} belongs to another user. Give the loader a cache_dir.")
    return str(default)


def announce_folder(folder: str) -> None:
    """Leave a link to a caller's own cache folder in the default one, where `remove_copies` looks for it."""
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    # The link may exist already. A caller may also have chosen a folder because the default one cannot be used.
    with suppress(OSError, StorageError):
        Path(open_folder(None), f"{name}.elsewhere").symlink_to(folder)


def outdated_copies(folder: str, first_fingerprint: str, needed: Container[str]) -> list[str]:
    """Return the names of a dataset's copies whose checksums are not `needed`, and of those that name no dataset."""
    names = []
    for name in files.attempt("read", folder, lambda: os.listdir(folder)):
        match = COPY_NAME.fullmatch(name)
        if not match:
            continue
        if match["dataset"] is None or (match["dataset"] == first_fingerprint[:16] and match["sha256"] not in needed):
            names.append(name)
    return names


def remove_copies(first_fingerprint: str, needed: Container[str], *, dry_run: bool = False) -> list[str]:
    """Remove the outdated copies of a dataset's files from this user's caches on this machine.

    Args:
        first_fingerprint: That of the dataset's manifests.
        needed: The SHA-256 of each file that may stay.
        dry_run: Only find the copies.

    Returns:
        The copies' paths.

    Raises:
        StorageError: A copy cannot be removed.
    """
    default = _default_folder()
    if not _is_own(default):
        return []
    folders = {default, *(link.resolve() for link in default.glob("*.elsewhere") if link.is_dir())}
    paths = [
        str(folder / name)
        for folder in sorted(folders)
        for name in outdated_copies(str(folder), first_fingerprint, needed)
    ]
    if not dry_run:
        files.remove(paths)
    return paths
