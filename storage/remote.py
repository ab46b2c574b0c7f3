"""Files in buckets and on servers, through fsspec. `disk.py` has the same operations for local files."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from tokenmill.schemas.errors import StorageError, UsageError
from tokenmill.storage.urls import Entry, is_glob, join, parent

_CONTENT_STAMPS = ("crc32c", "md5Hash", "ETag", "etag", "blob_id")
_TIME_STAMPS = ("mtime", "ctime", "updated", "LastModified", "last_modified", "Last-Modified", "created")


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


class Remote:
    """Its methods raise the clients' own errors. `files.py` retries them and turns them into messages."""

    is_disk = False
    request_bytes = 1 << 23
    request_threads = 16
    heartbeat_seconds = 20.0
    retry_seconds: tuple[float, ...] = (0.5, 2, 8)

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        fs, path = locate(url)
        # The Hub's client would fetch 5 MB past the end of every range.
        options = {"cache_type": "none"} if url.startswith("hf://") else {}
        data: bytes = fs.cat_file(path, start=start or None, end=stop, **options)
        if stop is not None and len(data) > stop - start:
            raise StorageError(
                f"cannot read {url}: its server sends the whole file when asked for a part, as buckets do for an "
                "object stored with Content-Encoding: gzip. Download it first."
            )
        return data

    def read_with_entry(self, url: str, size: int) -> tuple[bytes, Entry | None]:
        return self.read(url, 0, size), self.stat(url)

    def read_into(self, url: str, ranges: Sequence[tuple[int, memoryview]]) -> bool:
        fs, path = locate(url)
        starts, stops = [start for start, _ in ranges], [start + len(buffer) for start, buffer in ranges]
        for (_, buffer), data in zip(ranges, fs.cat_ranges([path] * len(ranges), starts, stops), strict=True):
            if isinstance(data, Exception):
                raise data
            if len(data) != len(buffer):
                return False
            buffer[:] = data
        return True

    def exists(self, url: str) -> bool:
        fs, path = locate(url)
        return bool(fs.exists(path))

    def stat(self, url: str) -> Entry | None:
        fs, path = locate(url)
        return None if (info := fs.info(path))["type"] == "directory" else _entry(url, info)

    def times(self, url: str) -> tuple[float, float]:
        fs, path = locate(url)
        return (time := fs.modified(path).timestamp()), time

    def walk(self, folder: str, depth: int | None, skip: Callable[[str], bool], follow_links: bool) -> Iterable[Entry]:
        fs, path = locate(folder)
        prefix, found = path.rstrip("/") + "/", fs.find(path, maxdepth=depth, detail=True).items()
        # Consoles mark a bucket's folders with empty objects whose names end in a slash.
        inside = ((name, info) for name, info in found if name.startswith(prefix) and not name.endswith("/"))
        entries = (_entry(join(folder, name.removeprefix(prefix)), info) for name, info in inside)
        return (entry for entry in entries if not skip(entry.url))

    def remove(self, urls: Sequence[str]) -> None:
        fs, _ = locate(urls[0])
        paths = list(map(fs._strip_protocol, urls))
        # fsspec's rm takes its paths for globs, and would delete a1 for a[1].
        if not any(map(is_glob, urls)):
            with suppress(FileNotFoundError):
                fs.rm(paths)
                # S3 answers a bulk delete with success even if it refused some keys. Deleted singly, those raise.
                folders = set(map(parent, paths)) if urls[0].startswith("s3") else ()
                paths = sorted({name for folder in folders for name in fs.find(folder, maxdepth=1)} & set(paths))
        for path in paths:
            with suppress(FileNotFoundError):
                fs.rm_file(path)

    def remove_folder(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            if urls := [entry.url for entry in self.walk(folder, None, lambda _: False, False)]:
                self.remove(urls)

    def remove_empty_folders(self, top: str) -> None:
        """A bucket has no folders."""

    def copy(self, source: str, url: str, *, move: bool) -> None:
        """A copy on the server. A bucket cannot move, so the source stays in either case."""
        fs, path = locate(source)
        fs.cp_file(path, locate(url)[1])

    def publish(self, draft: str, url: str, *, create_only: bool) -> None:
        fs, path = locate(url)
        # Emulators and some stores ignore the condition, and looking first narrows the race on those.
        if create_only and fs.exists(path):
            raise FileExistsError(url)
        if not url.startswith(("gs://", "s3://")):
            fs.makedirs(parent(path), exist_ok=True)
        fs.put_file(draft, path, **({"mode": "create"} if create_only else {}))

    def sync_tree(self, root: str, paths: Iterable[str]) -> None:
        """What a server has accepted is durable."""


def _entry(url: str, info: dict[str, Any]) -> Entry:
    stamp = next((info[key] for key in (*_CONTENT_STAMPS, *_TIME_STAMPS) if info.get(key)), "")
    # Some file systems give a time as a number in a listing, and as a datetime for one file.
    stamp = stamp.timestamp() if isinstance(stamp, datetime) else stamp
    if info["size"] is None:
        raise StorageError(f"cannot read {url}: its server does not tell its size. Download it first.")
    return Entry(url, info["size"], str(stamp).strip('"'))
