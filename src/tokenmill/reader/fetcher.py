"""Downloads the files that a loader is about to need into the cache, in threads."""

import os
import threading
import time
from collections import deque

from tokenmill.reader.cache import DiskCache
from tokenmill.schemas.errors import StorageError
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Shard
from tokenmill.storage.dataset.shard_reader import array_extent
from tokenmill.storage.work.segments import map_extent

_THREADS = 8
# A batch waits this long for files that have just come to be needed, and then reads its own rows by range. So a slow
# link delays the first batches by seconds, and not by the time that whole shards take.
_PATIENCE_SECONDS = 5.0

ArrayKey = tuple[int, str]
"""A shard's index, and the name of one of its arrays."""


class Fetcher:
    """Brings the expected files into the cache, and maps them."""

    def __init__(self, root: str, cache: DiskCache) -> None:
        self._root = root
        self._cache = cache
        self.process = os.getpid()
        self._changed = threading.Condition()
        self._expected: dict[ArrayKey, Shard] = {}
        self._waiting: deque[ArrayKey] = deque()
        self._running: dict[ArrayKey, Shard] = {}
        self._done: dict[ArrayKey, Array | Exception | None] = {}
        """Each file's array, its error, or None if it is not in the cache."""
        self._threads = 0
        self._deadline = 0.0

    def expect(self, expected: dict[ArrayKey, Shard]) -> None:
        """Fetch these files in order, and keep no others."""
        with self._changed:
            if expected.keys() - self._expected.keys():
                self._deadline = time.monotonic() + _PATIENCE_SECONDS
            self._done = {key: found for key, found in self._done.items() if key in expected and found is not None}
            if expected.keys() != self._expected.keys():
                self._cache.pin(getattr(shard.files, name) for (_, name), shard in (expected | self._running).items())
            self._expected = expected
            self._changed.notify_all()
            self._waiting = deque(key for key in expected if key not in self._done and key not in self._running)
            while self._threads < min(_THREADS, len(self._waiting)):
                # The threads are daemons, so that a process that is done does not wait for files fetched ahead.
                threading.Thread(target=self._work, daemon=True).start()
                self._threads += 1

    def stop(self) -> None:
        """Start no further download. This takes no lock, since the garbage collector may call it from any thread."""
        self._waiting = deque()

    def array(self, key: ArrayKey) -> Array | None:
        """The array of an expected file, if it is in the cache by the deadline, and else None."""
        found = self._done.get(key)
        if found is None and key in self._expected:
            with self._changed:
                self._changed.wait_for(lambda: key in self._done, self._deadline - time.monotonic())
                found = self._done.get(key)
        if isinstance(found, Exception):
            raise found
        return found

    def wait_for(self, key: ArrayKey) -> bool:
        """Wait until a file is no longer being fetched, and return whether it has arrived and passed its check."""
        with self._changed:
            self._changed.wait_for(lambda: key not in self._running and key not in self._waiting)
            found = self._done.get(key)
        if isinstance(found, Exception):
            raise found
        return found is not None

    def _work(self) -> None:
        while True:
            with self._changed:
                waiting = self._waiting
                if not waiting:
                    self._threads -= 1
                    self._changed.notify_all()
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
