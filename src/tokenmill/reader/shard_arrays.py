"""Gives a loader slices of its shards' arrays: from memory maps on a disk, and through the cache in a bucket."""

import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenmill.reader.arrays import RemoteArray, TokenArray
from tokenmill.reader.cache import DiskCache
from tokenmill.reader.dataset import OPEN_SHARDS, SplitReader
from tokenmill.schemas.errors import StorageError
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Shard
from tokenmill.storage import files
from tokenmill.storage.dataset.shard_reader import array_extent
from tokenmill.storage.work.segments import map_extent

PADDING = -1
MOST_EXPECTED_SHARDS = 2 * OPEN_SHARDS
_THREADS = 8
# A batch waits this long for files that have just come to be needed, and then reads its own rows by range. So a slow
# link delays the first batches by seconds, and not by the time that whole shards take.
_PATIENCE_SECONDS = 5.0


class Spans(NamedTuple):
    """Slices of shards. As a list of tuples, they would keep the garbage collector busy."""

    shards: list[int]
    """Each one's shard, or PADDING."""
    starts: list[int]
    stops: list[int]


class ShardArrays:
    """The arrays of a split on a disk."""

    def __init__(self, split: SplitReader) -> None:
        self._split = split
        self._views: dict[str, dict[int, memoryview]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardArrays, (self._split,)

    def expect(self, shards: Iterable[int]) -> None:
        """Say which shards will be read from now on, the most urgent first."""

    def array(self, shard: int, name: str) -> TokenArray:
        found: TokenArray = getattr(self._split.shard(shard), name)
        return found

    def slices(self, name: str, spans: Spans, padding: memoryview) -> list[Any]:
        """Return a buffer with the values of each span."""
        views = self._views.get(name, {})
        if absent := set(spans.shards).difference(views):
            if len(views) >= OPEN_SHARDS:
                views, absent = {}, set(spans.shards)
            # Slicing a memoryview takes a third of the time that slicing an array does.
            opened = {shard: np.asarray(self.array(shard, name)).data for shard in absent - {PADDING}}
            views = self._views[name] = views | opened | {PADDING: padding}
        return [views[shard][start:stop] for shard, start, stop in zip(*spans, strict=True)]


class CachedArrays(ShardArrays):
    """The arrays of a remote split. Threads fetch the expected shards' files, and the others are read by range.

    Args:
        split: The split to read.
        names: The arrays that will be read.
        folder: Where the cache is.
        most_bytes: How large it may grow. With 0, everything is read by range.
    """

    def __init__(self, split: SplitReader, names: Sequence[str], folder: str | None, most_bytes: int | None) -> None:
        super().__init__(split)
        self._names, self._options = names, (folder, most_bytes)
        self._fetcher: _Fetcher | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedArrays, (self._split, self._names, *self._options)

    def __del__(self) -> None:
        if self._own_fetcher:
            self._own_fetcher.stop()

    @property
    def _own_fetcher(self) -> "_Fetcher | None":
        """A forked worker has its parent's fetcher, without the threads."""
        return self._fetcher if self._fetcher and self._fetcher.process == os.getpid() else None

    def expect(self, shards: Iterable[int]) -> None:
        if self._options[1] == 0:
            return
        self._fetcher = self._own_fetcher or _Fetcher(self._split.root, DiskCache(*self._options))
        entries = {shard: self._split.entry_of(shard) for shard in list(dict.fromkeys(shards))[:MOST_EXPECTED_SHARDS]}
        self._fetcher.expect({(shard, name): entry for shard, entry in entries.items() for name in self._names})

    def array(self, shard: int, name: str) -> TokenArray:
        local = fetcher.array((shard, name)) if (fetcher := self._own_fetcher) else None
        return super().array(shard, name) if local is None else local

    def slices(self, name: str, spans: Spans, padding: memoryview) -> list[Any]:
        arrays = {shard: self.array(shard, name) for shard in set(spans.shards) - {PADDING}}
        remote = {shard: array for shard, array in arrays.items() if isinstance(array, RemoteArray)}
        views = {shard: array.data for shard, array in arrays.items() if isinstance(array, np.ndarray)}
        views[PADDING], listed = padding, list(zip(*spans, strict=True))

        def by_range(shard: int) -> Iterator[Array]:
            return iter(remote[shard].slices([span[1:] for span in listed if span[0] == shard]))

        read = dict(zip(remote, files.map_requests(self._split.root, by_range, remote), strict=True)) if remote else {}
        return [views[shard][start:stop] if shard in views else next(read[shard]) for shard, start, stop in listed]


_Key = tuple[int, str]
"""A shard's index, and the name of one of its arrays."""


class _Fetcher:
    """Brings the expected files into the cache, and maps them."""

    def __init__(self, root: str, cache: DiskCache) -> None:
        self._root, self._cache, self.process = root, cache, os.getpid()
        self._changed = threading.Condition()
        self._expected: dict[_Key, Shard] = {}
        self._waiting: deque[_Key] = deque()
        self._running: dict[_Key, Shard] = {}
        self._done: dict[_Key, Array | Exception | None] = {}
        """Each file's array, its error, or None if it is not in the cache."""
        self._threads, self._deadline = 0, 0.0

    def expect(self, expected: dict[_Key, Shard]) -> None:
        with self._changed:
            if expected.keys() - self._expected.keys():
                self._deadline = time.monotonic() + _PATIENCE_SECONDS
            self._done = {key: found for key, found in self._done.items() if key in expected and found is not None}
            is_same, self._expected = expected.keys() == self._expected.keys(), expected
            if not is_same:
                self._cache.pin(getattr(shard.files, name) for (_, name), shard in (expected | self._running).items())
            self._waiting = deque(key for key in expected if key not in self._done and key not in self._running)
            while self._threads < min(_THREADS, len(self._waiting)):
                # Daemons, so that a process that is done does not wait for files that it fetched ahead.
                threading.Thread(target=self._work, daemon=True).start()
                self._threads += 1

    def stop(self) -> None:
        """Start no further download. It takes no lock, since the garbage collector may call it from any thread."""
        self._waiting = deque()

    def array(self, key: _Key) -> Array | None:
        """The array of an expected file, if it is in the cache by the deadline, and else None."""
        if (found := self._done.get(key)) is None and key in self._expected:
            with self._changed:
                self._changed.wait_for(lambda: key in self._done, self._deadline - time.monotonic())
                found = self._done.get(key)
        if isinstance(found, Exception):
            raise found
        return found

    def _work(self) -> None:
        while True:
            with self._changed:
                if not (waiting := self._waiting):
                    self._threads -= 1
                    return
                key = waiting.popleft()
                shard = self._running[key] = self._expected[key]
            found = self._fetch(shard, key[1])
            with self._changed:
                del self._running[key]
                if key in self._expected:
                    self._done[key] = found
                self._changed.notify_all()

    def _fetch(self, shard: Shard, name: str) -> Array | Exception | None:
        try:
            path = self._cache.fetch(self._root, getattr(shard.files, name))
            return map_extent(array_extent(self._root, shard, name, path)) if path else None
        except StorageError:
            return None  # Reading by range tries again, and reports what still fails.
        except Exception as error:
            return error
