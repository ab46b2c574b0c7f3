"""Reading and publishing files. A file appears whole or not at all, and every failure is a StorageError."""

import errno
import os
import re
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import PurePath
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar

from tokenmill.schemas.errors import MissingFileError, StorageError, TokenmillError, UsageError
from tokenmill.storage.urls import is_glob, is_local, join, parent, redacted

T = TypeVar("T")

RETRY_SECONDS: tuple[float, ...] = (0.5, 2, 8)
_FLUSH_BYTES = 1 << 23
_FINAL = (PermissionError, IsADirectoryError, NotImplementedError, ValueError)
_CONTENT_STAMPS = ("crc32c", "md5Hash", "ETag", "etag", "blob_id")
_TIME_STAMPS = ("mtime", "ctime", "updated", "LastModified", "last_modified", "Last-Modified", "created")


class Entry(NamedTuple):
    url: str
    size: int
    stamp: str
    """Changes when the file does. Empty where the storage reports nothing of the kind."""


def locate(url: str) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path in it."""
    import fsspec

    protocol = url.partition("://")[0]
    # A stale listing makes gcsfs cut reads short without an error.
    options: dict[str, Any] = {"use_listings_cache": False} if protocol in ("gs", "s3") else {}
    if protocol == "gs":
        options["consistency"] = "md5"
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        cure = " Install tokenmill with its extra `s3`." if protocol == "s3" else ""
        raise UsageError(f"cannot use {url}: {str(error).rstrip('.')}.{cure}") from None
    return filesystem, path


def attempt(verb: str, url: str, action: Callable[[], T]) -> T:
    """Run one storage operation, again after a pause if remote storage failed in a way that may pass."""
    pauses = [] if is_local(url) else list(RETRY_SECONDS)
    while True:
        try:
            return action()
        except (TokenmillError, FileExistsError):
            raise
        except Exception as raised:  # Each storage client has its own family of errors.
            error: BaseException = raised
            # fsspec reports any failure to ask a web server about a file as the file's absence.
            if url.startswith("http") and raised.__cause__ and getattr(raised.__cause__, "status", None) != 404:
                error = raised.__cause__
            if isinstance(error, FileNotFoundError | NotADirectoryError):
                raise MissingFileError(f"cannot {verb} {url}: no such file or folder.") from None
            cause = redacted(" ".join(str(getattr(error, "strerror", None) or error).split())) or type(error).__name__
            if not pauses or isinstance(error, _FINAL) or _is_refusal(error):
                # Not chained: runners log tracebacks, and a client's own message may hold a signed URL.
                raise StorageError(f"cannot {verb} {url}: {cause[:500].rstrip('.')}.") from None
            time.sleep(pauses.pop(0))


def _is_refusal(error: BaseException) -> bool:
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(error, "code", None) or getattr(response, "status_code", None)
    return status in (401, 403) or str(error).startswith("Forbidden")


def _remote(verb: str, url: str, action: Callable[[Any, str], T]) -> T:
    return attempt(verb, url, lambda: action(*locate(url)))


def read(url: str, start: int = 0, stop: int | None = None) -> bytes:
    """The file's bytes from `start` to `stop`. A negative start counts from the end."""

    def local() -> bytes:
        with open(url, "rb") as file:
            file.seek(start, os.SEEK_END if start < 0 else os.SEEK_SET)
            return file.read(-1 if stop is None else stop - start)

    if stop == start:
        return b""
    if is_local(url):
        return attempt("read", url, local)
    # The Hub's client would fetch 5 MB past the end of every range.
    options = {"cache_type": "none"} if url.startswith("hf://") else {}
    data: bytes = _remote("read", url, lambda fs, path: fs.cat_file(path, start=start or None, end=stop, **options))
    if stop is not None and len(data) > stop - start:
        raise StorageError(
            f"cannot read {url}: its server sends the whole file when asked for a part, as buckets do for an object "
            "stored with Content-Encoding: gzip. Download it first."
        )
    return data


def read_into(url: str, ranges: Sequence[tuple[int, memoryview]]) -> None:
    """Fill each buffer with the bytes at its offset."""

    def local() -> bool:
        with open(url, "rb") as file:
            return all(file.seek(start) == start and file.readinto(buffer) == len(buffer) for start, buffer in ranges)

    def remote(fs: Any, path: str) -> bool:
        starts, stops = [start for start, _ in ranges], [start + len(buffer) for start, buffer in ranges]
        for (_, buffer), data in zip(ranges, fs.cat_ranges([path] * len(ranges), starts, stops), strict=True):
            if isinstance(data, Exception):
                raise data
            if len(data) != len(buffer):
                return False
            buffer[:] = data
        return True

    if not (attempt("read", url, local) if is_local(url) else _remote("read", url, remote)):
        raise StorageError(f"cannot read {url}: it is shorter than expected.")


def _local_entry(path: str) -> Entry:
    status = os.stat(path)
    return Entry(path, status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")


def _remote_entry(url: str, info: dict[str, Any]) -> Entry:
    stamp = next((info[key] for key in (*_CONTENT_STAMPS, *_TIME_STAMPS) if info.get(key)), "")
    # Some file systems give a time as a number in a listing, and as a datetime for one file.
    stamp = stamp.timestamp() if isinstance(stamp, datetime) else stamp
    if info["size"] is None:
        raise StorageError(f"cannot read {url}: its server does not tell its size. Download it first.")
    return Entry(url, info["size"], str(stamp).strip('"'))


def stat(url: str) -> Entry | None:
    """The file at this URL, or None if there is none or it is a folder."""

    def local() -> Entry | None:
        return None if os.path.isdir(url) else _local_entry(url)

    def remote(fs: Any, path: str) -> Entry | None:
        info = fs.info(path)
        return None if info["type"] == "directory" else _remote_entry(url, info)

    with suppress(MissingFileError):
        return attempt("read", url, local) if is_local(url) else _remote("read", url, remote)
    return None


def fixed_part(url: str) -> str:
    """The folder before a glob's first wildcard, or all of any other URL. A name that exists holds no wildcard."""
    for segment in re.finditer(r"[*?[][^/]*", url):
        path = url[: segment.end()]
        if not (os.path.exists(path) if is_local(path) else _remote("read", path, lambda fs, own: fs.exists(own))):
            return parent(path)
    return url


def walk(
    folder: str, *, depth: int | None = None, skip: Callable[[str], bool] = lambda url: False, follow_links: bool = True
) -> list[Entry]:
    """The files at most `depth` levels below a folder, sorted. A folder that does not exist has none."""

    def local(path: str, above: tuple[str, ...]) -> Iterator[Entry]:
        real = os.path.realpath(path)
        if real in above or len(above) == depth:
            return
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as children:
            for child in children:
                if skip(child.path) or (child.is_symlink() and not follow_links):
                    continue
                if child.is_dir():
                    yield from local(child.path, (*above, real))
                elif child.is_symlink() and not os.path.exists(child.path):
                    raise StorageError(f"cannot read {child.path}: it links to a file that does not exist.")
                elif child.is_file():
                    with suppress(FileNotFoundError):
                        yield _local_entry(child.path)

    def remote(fs: Any, path: str) -> list[Entry]:
        prefix = path.rstrip("/") + "/"
        found = fs.find(path, maxdepth=depth, detail=True).items()
        # Consoles mark a bucket's folders with empty objects whose names end in a slash.
        inside = ((name, info) for name, info in found if name.startswith(prefix) and not name.endswith("/"))
        entries = (_remote_entry(join(folder, name.removeprefix(prefix)), info) for name, info in inside)
        return [entry for entry in entries if not skip(entry.url)]

    with suppress(MissingFileError):
        if is_local(folder):
            return attempt("list", folder, lambda: sorted(local(folder, ())))
        return sorted(_remote("list", folder, remote))
    return []


def remove(urls: Sequence[str]) -> None:
    """Delete these files, if they are still there."""

    def local() -> None:
        for url in urls:
            with suppress(FileNotFoundError):
                os.unlink(url)

    def remote(fs: Any, _: str) -> None:
        # fsspec's rm takes its paths for globs, and would delete a1 for a[1].
        paths = list(map(fs._strip_protocol, urls))
        if not any(map(is_glob, urls)):
            with suppress(FileNotFoundError):
                fs.rm(paths)
                # S3 answers a bulk delete with success even if it refused some keys. Deleted singly, those raise.
                paths = _still_there(fs, paths) if urls[0].startswith("s3") else []
        for path in paths:
            with suppress(FileNotFoundError):
                fs.rm_file(path)

    if urls and is_local(urls[0]):
        attempt("delete", urls[0], local)
    elif urls:
        _remote("delete", urls[0], remote)


def _still_there(fs: Any, paths: list[str]) -> list[str]:
    present = {name for folder in set(map(parent, paths)) for name in fs.find(folder, maxdepth=1)}
    return [path for path in paths if path in present]


def remove_folder(folder: str) -> None:
    """Delete a folder with all that it holds. A link is deleted, never followed."""

    def refused(_: object, __: object, raised: Any) -> None:
        # Another run may be clearing the same folder, or still be writing to it.
        if raised[1].errno not in (errno.ENOENT, errno.ENOTDIR, errno.ENOTEMPTY):
            raise raised[1]

    if is_local(folder):
        attempt("delete", folder, lambda: shutil.rmtree(folder, onerror=refused))
    else:
        remove([entry.url for entry in walk(folder)])


def sync(path: str) -> None:
    """Wait until a local file's content, or a local folder's list of names, would survive a power cut."""

    def flush() -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network mounts cannot sync a folder. Their servers keep its names.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not os.path.isdir(path):
                raise
        finally:
            os.close(descriptor)

    attempt("sync", path, flush)


def sync_tree(root: str, paths: Iterable[str]) -> None:
    """Sync these files below a folder, and every folder on the way to them. A bucket needs none of that."""
    if not is_local(root):
        return
    names = [PurePath(root, path) for path in paths]
    folders = {folder for each in {name.parent for name in names} for folder in (each, *each.parents)}
    # A folder above the root may be new too. One that cannot be read was not made by this user.
    for path in map(str, (*names, *(folder for folder in folders if os.access(folder, os.R_OK | os.W_OK)))):
        sync(path)


class Draft:
    """A local file that is being written, to be published under a name once it is complete.

    gcsfs publishes whatever was written when a handle closes, so only finished files are ever uploaded.
    `scratch` is a folder on the same disk as that name, and is not used for remote storage.

    A `durable` file is synced before it gets its name, so that after a power cut the name has the whole file or is
    absent. Whoever relies on the name syncs its folder, with `sync_tree`.
    """

    def __init__(self, scratch: str, digest: Callable[[], Any] | None = None, *, durable: bool = True) -> None:
        self._path = join(scratch if is_local(scratch) else tempfile.gettempdir(), f".draft-{uuid.uuid4().hex}")
        self._digest = digest() if digest else None
        self._durable = durable and is_local(scratch)
        self.size = self._flushed = 0

    def __enter__(self) -> Self:
        def create() -> BinaryIO:
            os.makedirs(parent(self._path), exist_ok=True)
            return open(self._path, "wb")

        self._file = attempt("write", self._path, create)
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._file.close()
        with suppress(OSError):
            os.unlink(self._path)

    def write(self, data: Any) -> int:
        written = attempt("write", self._path, lambda: self._file.write(data))
        if self._digest:
            self._digest.update(data)
        self.size += written
        if self._durable and self.size - self._flushed >= _FLUSH_BYTES and sys.platform == "linux":
            # This advice starts the write to disk without waiting for it, so the final sync finds little left to do.
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._flushed, 0, os.POSIX_FADV_DONTNEED)
            self._flushed = self.size
        return written

    @property
    def checksum(self) -> str:
        return self._digest.hexdigest() if self._digest else ""

    def publish(self, url: str, *, create_only: bool = False) -> None:
        """Give the file its name. With `create_only`, a name that is taken raises FileExistsError."""

        def local() -> None:
            os.makedirs(parent(url), exist_ok=True)
            (os.link if create_only else os.replace)(self._path, url)

        def remote(fs: Any, path: str) -> None:
            # Emulators and some stores ignore the condition, and looking first narrows the race on those.
            if create_only and fs.exists(path):
                raise FileExistsError(url)
            if not url.startswith(("gs://", "s3://")):
                fs.makedirs(parent(path), exist_ok=True)
            fs.put_file(self._path, path, **({"mode": "create"} if create_only else {}))

        attempt("write", self._path, self._file.close)
        if self._durable:
            sync(self._path)
        if is_local(url):
            attempt("write", url, local)
        else:
            _remote("write", url, remote)


@contextmanager
def publishing(
    url: str, scratch: str | None = None, *, create_only: bool = False, durable: bool = True
) -> Iterator[Draft]:
    with Draft(scratch or parent(url), durable=durable) as draft:
        yield draft
        draft.publish(url, create_only=create_only)


def write(url: str, data: bytes, scratch: str | None = None, *, durable: bool = True) -> None:
    with publishing(url, scratch, durable=durable) as draft:
        draft.write(data)


def overwrite(path: str, data: bytes) -> None:
    """Write over a local file's start, in place. Replacing or deleting it would wait behind all else on the disk."""

    def write_at_start() -> None:
        os.makedirs(parent(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(data)

    attempt("write", path, write_at_start)


def create(url: str, data: bytes, scratch: str | None = None) -> bool:
    """Write a file unless it exists. True if it now holds these bytes, whoever wrote them."""
    try:
        with publishing(url, scratch, create_only=True) as draft:
            draft.write(data)
    except FileExistsError:
        return read(url) == data
    return True
