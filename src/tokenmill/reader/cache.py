"""A bounded folder of downloaded files, which all processes of one user on a machine share.

A file is named by its checksum, and gets that name only once its content has matched and is synced. Each process lists
the files that it needs in a file of its own, which it keeps locked. Files that no locked list names may be evicted.
"""

import fcntl
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import IO, Any

from tokenmill.schemas.errors import DatasetError, StorageError
from tokenmill.schemas.listed_file import File
from tokenmill.storage import files, urls

# Two pools of default shards.
DEFAULT_BYTES = 64 * 10**9
# Making room looks at every file.
_MOST_FILES = 4096
_RANGE_BYTES = 1 << 22
_RANGES_AT_ONCE = 4
_ENTRY = re.compile(r"[0-9a-f]{64}\.tokenmill(\.part)?")
# A checked file gets this as the time of its last change, so that any later change shows. Its last use is its atime.
_CHECKED_NS = 10**18


def _name(file: File) -> str:
    return f"{file.sha256}.tokenmill"


@contextmanager
def _locked(file: IO[Any]) -> Iterator[None]:
    fcntl.flock(file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        # Closing would not release the lock while a forked worker still has the file open.
        fcntl.flock(file, fcntl.LOCK_UN)


class DiskCache:
    """One process's use of the cache.

    Args:
        folder: By default one in the folder for temporary files.
        most_bytes: By default DEFAULT_BYTES, or half of the disk's room if that is less.

    Raises:
        StorageError: The folder cannot be written, or the default one is another user's.
    """

    def __init__(self, folder: str | None, most_bytes: int | None) -> None:
        self._folder = folder or os.path.join(tempfile.gettempdir(), f"tokenmill-cache-{os.getuid()}")
        self._most_bytes = most_bytes
        files.attempt("write", self._folder, lambda: os.makedirs(self._folder, 0o777 if folder else 0o700, True))
        if not folder and os.lstat(self._folder).st_uid != os.getuid():
            raise StorageError(f"{self._folder} belongs to another user. Give the loader a cache_dir.")
        self._pins = files.attempt("write", self._folder, self._open_pins)

    def _open_pins(self) -> IO[bytes]:
        with self._alone():
            self._pinned()
            self._make_room(0)  # The bound may be lower than the last run's.
            pins = open(self._path(f"{uuid.uuid4().hex}.pins"), "wb", buffering=0)  # noqa: SIM115
            fcntl.flock(pins, fcntl.LOCK_EX)
            return pins

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._pins.close()

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with open(self._path("cache.lock"), "ab") as lock, _locked(lock):
            yield

    def pin(self, needed: Iterable[File]) -> None:
        """Keep these files from being evicted, and no others."""
        with suppress(OSError), self._alone():
            self._pins.seek(0)
            self._pins.truncate(self._pins.write(" ".join(map(_name, needed)).encode()))

    def fetch(self, root: str, file: File) -> str | None:
        """Return the local path of a dataset's pinned file, or None if there is no room for it.

        Raises:
            DatasetError: The file does not match its checksum.
            StorageError: It cannot be downloaded.
        """
        path = self._path(_name(file))
        with suppress(OSError):  # Such as a disk that others have filled.
            while True:
                with self._alone():
                    if os.path.exists(path) and os.stat(path).st_mtime_ns == _CHECKED_NS:
                        os.utime(path, ns=(time.time_ns(), _CHECKED_NS))
                        return path
                    if not os.path.exists(f"{path}.part") and not self._make_room(file.bytes):
                        return None
                    part = open(os.open(f"{path}.part", os.O_RDWR | os.O_CREAT, 0o666), "r+b")  # noqa: SIM115
                    part.truncate(file.bytes)
                with part, _locked(part):
                    # Whoever had the lock before has finished the file, or has given it up.
                    if os.path.exists(f"{path}.part") and os.path.samestat(
                        os.stat(f"{path}.part"), os.fstat(part.fileno())
                    ):
                        self._download(urls.join(root, file.path), file, part)
                        return path
        return None

    def _download(self, url: str, file: File, part: IO[bytes]) -> None:
        path, digest = self._path(_name(file)), sha256()
        buffer = memoryview(bytearray(min(file.bytes, _RANGES_AT_ONCE * _RANGE_BYTES)))
        try:
            for first in range(0, file.bytes, len(buffer)):
                data = buffer[: file.bytes - first]
                starts = range(0, len(data), _RANGE_BYTES)
                files.read_into(url, [(first + start, data[start : start + _RANGE_BYTES]) for start in starts])
                digest.update(data)
                part.write(data)
            if digest.hexdigest() != file.sha256:
                raise DatasetError(f"{url} is damaged: its checksum is not the one in the manifest.")
            part.flush()
            os.fsync(part.fileno())
            with self._alone():
                os.utime(part.fileno(), ns=(time.time_ns(), _CHECKED_NS))
                os.replace(f"{path}.part", path)
        except BaseException:
            os.unlink(f"{path}.part")
            raise

    def _make_room(self, size: int) -> bool:
        """Evict the files that were used longest ago, if that is enough to fit in `size` bytes."""
        found = {entry.name: entry.stat() for entry in os.scandir(self._folder) if _ENTRY.fullmatch(entry.name)}
        used, count, most = sum(each.st_size for each in found.values()), len(found), self._most_bytes
        if most is None:
            written = sum(each.st_blocks * 512 for each in found.values())
            most = min(DEFAULT_BYTES, (shutil.disk_usage(self._folder).free + written) // 2)

        def fits() -> bool:
            return used + size <= most and count < _MOST_FILES

        pinned, evicted = set() if fits() else self._pinned(), []
        for name in sorted(found, key=lambda name: found[name].st_atime_ns):
            if not fits() and name.removesuffix(".part") not in pinned:
                evicted.append(self._path(name))
                used, count = used - found[name].st_size, count - 1
        for path in evicted if fits() else ():
            os.unlink(path)
        return fits()

    def _pinned(self) -> set[str]:
        """What running processes need. This deletes the lists of those that have ended."""
        found: set[str] = set()
        for name in (name for name in os.listdir(self._folder) if re.fullmatch(r"[0-9a-f]{32}\.pins", name)):
            with open(self._path(name)) as pins:
                try:
                    fcntl.flock(pins, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    os.unlink(pins.name)
                except BlockingIOError:
                    found.update(pins.read().split())
        return found
