"""Gives a loader slices of its shards' arrays: from memory maps on a disk, and through the cache in a bucket.

Every file that a slice comes from is checked against its checksum, by its download or else in the background.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tokenmill.reader.arrays import RemoteArray, TokenArray
from tokenmill.reader.cache import DiskCache
from tokenmill.reader.checks import BackgroundChecks, check_once
from tokenmill.reader.dataset import OPEN_SHARDS, Dataset
from tokenmill.reader.fetcher import ArrayKey, Fetcher
from tokenmill.schemas.errors import DatasetError
from tokenmill.schemas.keys import Array
from tokenmill.schemas.listed_file import File
from tokenmill.storage import files, urls

PADDING = -1
"""In place of a shard's index, this marks a span of padding."""
MOST_EXPECTED_SHARDS = 2 * OPEN_SHARDS


class CacheOptions(NamedTuple):
    """A loader's `cache_dir` and `cache_bytes`."""

    folder: str | None
    most_bytes: int | None


class Spans(NamedTuple):
    """Slices of shards. As a list of tuples, they would keep the garbage collector busy."""

    shards: list[int]
    """Each slice's shard, or PADDING."""
    starts: list[int]
    stops: list[int]


class ShardArrays:
    """The arrays of a split on a disk.

    Args:
        dataset: The dataset to read.
        split: The split's name.
        names: The arrays that will be read.
        cache: Where the machine's processes share files and the results of checks.
    """

    def __init__(self, dataset: Dataset, split: str, names: Sequence[str], cache: CacheOptions) -> None:
        self._dataset = dataset
        self._split = dataset[split]
        self._names = names
        self._cache = cache
        self._views: dict[str, dict[int, memoryview]] = {}
        self._checks = BackgroundChecks()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._dataset, self._split.name, self._names, self._cache)

    def __del__(self) -> None:
        self._checks.stop()

    @property
    def checks(self) -> BackgroundChecks:
        """The checks of the files that this process has read."""
        if self._checks.process != os.getpid():
            # A forked worker has its parent's checks without their threads, so it opens each file anew.
            self._checks = BackgroundChecks()
            self._views = {}
        return self._checks

    def expect(self, shards: Iterable[int]) -> None:
        """Say which shards will be read from now on, the most urgent first."""

    def array(self, shard: int, name: str) -> TokenArray:
        """Return one of a shard's arrays."""
        reader = self._split.shard(shard)
        found: TokenArray = getattr(reader, name)
        file = getattr(reader.entry.files, name)
        self.checks.add(file, self._check_of((shard, name), file))
        return found

    def _check_of(self, key: ArrayKey, file: File) -> partial[None]:
        return partial(check_once, self._split.root, file, self._cache.folder)

    def slices(self, name: str, spans: Spans, padding: memoryview) -> list[Any]:
        """Return a buffer with the values of each span."""
        try:
            views = self._views[name]
            return [views[shard][start:stop] for shard, start, stop in zip(*spans, strict=True)]
        except KeyError:
            views = self._open_views(name, set(spans.shards), padding)
        return [views[shard][start:stop] for shard, start, stop in zip(*spans, strict=True)]

    def _open_views(self, name: str, shards: set[int], padding: memoryview) -> dict[int, memoryview]:
        """Slicing a memoryview takes a third of the time that slicing an array does."""
        views = self._views.get(name, {})
        if len(views) >= OPEN_SHARDS:
            views = {}
        opened = {shard: np.asarray(self.array(shard, name)).data for shard in shards - {PADDING, *views}}
        views = views | opened | {PADDING: padding}
        self._views[name] = views
        return views

    def check_ids(self, tokens: Array, spans: Spans) -> None:
        """Raise a DatasetError if an id is outside the vocabulary. `tokens` are the spans' values, end to end."""
        vocab_size = self._dataset.manifest.tokenizer.vocab_size
        # Unlike `max`, `argmax` does not go through NumPy's slow start of a reduction.
        position = tokens.argmax()
        if tokens.item(position) < vocab_size:
            return
        ends = np.cumsum(np.subtract(spans.stops, spans.starts))
        shard = spans.shards[int(ends.searchsorted(position, "right"))]
        url = urls.join(self._split.root, self._split.entry_of(shard).files.tokens.path)
        raise DatasetError(
            f"{url} is damaged: it holds the id {tokens[position]:,}, and the vocabulary has {vocab_size:,} ids."
        )


class CachedArrays(ShardArrays):
    """The arrays of a remote split. Threads fetch the expected shards' files, and the others are read by range."""

    _fetcher: Fetcher | None = None

    def __del__(self) -> None:
        super().__del__()
        if self._own_fetcher:
            self._own_fetcher.stop()

    @property
    def _own_fetcher(self) -> Fetcher | None:
        """A forked worker has its parent's fetcher without the threads, and must not use it."""
        return self._fetcher if self._fetcher and self._fetcher.process == os.getpid() else None

    def expect(self, shards: Iterable[int]) -> None:
        if self._cache.most_bytes == 0:
            return
        self._fetcher = self._own_fetcher or self._new_fetcher()
        urgent = list(dict.fromkeys(shards))[:MOST_EXPECTED_SHARDS]
        entries = {shard: self._split.entry_of(shard) for shard in urgent}
        self._fetcher.expect({(shard, name): entry for shard, entry in entries.items() for name in self._names})

    def _new_fetcher(self) -> Fetcher:
        cache = DiskCache(self._dataset.manifest.first_fingerprint, *self._cache)
        # A cached file that this version does not list may hold a text that has been taken down.
        splits = self._dataset.splits.values()
        cache.remove_outdated({file.sha256 for split in splits for shard in split.entries() for file in shard.files})
        return Fetcher(self._split.root, cache)

    def array(self, shard: int, name: str) -> TokenArray:
        fetcher = self._own_fetcher
        cached = fetcher.array((shard, name)) if fetcher else None
        return super().array(shard, name) if cached is None else cached

    def _check_of(self, key: ArrayKey, file: File) -> partial[None]:
        return partial(_check_unless_fetched, self._own_fetcher, key, super()._check_of(key, file))

    def slices(self, name: str, spans: Spans, padding: memoryview) -> list[Any]:
        arrays = {shard: self.array(shard, name) for shard in set(spans.shards) - {PADDING}}
        remote = {shard: array for shard, array in arrays.items() if isinstance(array, RemoteArray)}
        views = {shard: array.data for shard, array in arrays.items() if isinstance(array, np.ndarray)}
        views[PADDING] = padding
        wanted = list(zip(*spans, strict=True))

        def by_range(shard: int) -> Iterator[Array]:
            return iter(remote[shard].slices([(start, stop) for own, start, stop in wanted if own == shard]))

        read = dict(zip(remote, files.map_requests(self._split.root, by_range, remote), strict=True)) if remote else {}
        return [views[shard][start:stop] if shard in views else next(read[shard]) for shard, start, stop in wanted]


def _check_unless_fetched(fetcher: Fetcher | None, key: ArrayKey, check: partial[None]) -> None:
    """A download that is under way checks the file, so the file need not be read a second time."""
    if not (fetcher and fetcher.wait_for(key)):
        check()


def open_arrays(dataset: Dataset, split: str, names: Sequence[str], cache: CacheOptions) -> ShardArrays:
    """Return a split's arrays, of the kind that suits its storage."""
    kind = ShardArrays if files.backend(dataset.root).is_disk else CachedArrays
    return kind(dataset, split, names, cache)
