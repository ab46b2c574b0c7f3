"""Megatron's IndexedDataset: bare tokens in PREFIX.bin, one sequence for each document in PREFIX.idx, and a blend."""

import shlex
import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

import numpy as np

from tokenmill.exports import advice
from tokenmill.exports.file_sets import FileSet, Splits, file_set, joined
from tokenmill.exports.layout import Append, Layout, as_json
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.ragged import offsets_of
from tokenmill.schemas.splits import TRAIN, VALIDATION
from tokenmill.storage.files import Draft
from tokenmill.storage.work.segments import Documents

_TYPE_CODES = {"<u2": 8, "<i4": 4}
# A prefix has a source's part of so many shard numbers. A refresh adds higher ones, and leaves earlier prefixes alone.
BLOCK_SHARDS = 8
# A prefix should hold many samples of even the longest context.
LEAST_TOKENS = 1 << 20
_MOST_PREFIXES = 32_766


class Megatron(Layout):
    options = ("eos_token",)
    mixes = True

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype("<u2" if self.tokenizer.vocab_size < 65_500 else "<i4")

    def divide(self, split: str, shards: list[Shard]) -> list[FileSet]:
        # With all sources in one prefix, Megatron can score each held-out token once.
        sources: list[str | None] = (
            [*sorted({name for s in shards for name in s.sources})] if split == TRAIN else [None]
        )
        size = BLOCK_SHARDS
        while len(sets := [each for source in sources for each in _prefixes(split, shards, source, size)]) > max(
            _MOST_PREFIXES, len(sources)
        ):
            size *= 2
        return sets

    def paths(self, files: FileSet) -> list[str]:
        return [f"shards/{files.split}/{files.stem}.{suffix}" for suffix in ("bin", "idx")]

    def listed_path(self, files: FileSet) -> str:
        return super().listed_path(files).removesuffix(".bin")

    @contextmanager
    def writer(self, files: FileSet, drafts: list[Draft]) -> Iterator[Append]:
        (tokens, index), sizes, count = drafts, [], files.documents

        def append(chunk: Documents) -> None:
            tokens.write(self.tokens_of(chunk))
            sizes.append(np.diff(self.offsets(chunk.table)).astype("<i4"))

        yield append
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, _TYPE_CODES[self.dtype.str], count, count + 1))
        index.write(lengths := np.concatenate(sizes))
        index.write((offsets_of(lengths)[:-1] * self.dtype.itemsize).astype("<i8"))
        index.write(np.arange(count + 1, dtype="<i8"))

    def lists(self, splits: Splits) -> dict[str, bytes]:
        names = {"train": TRAIN, "valid": VALIDATION, "test": "test"}
        blend = {name: self._blend(splits[split]) if split in splits else None for name, split in names.items()}
        return super().lists(splits) | {"blend.json": as_json(blend)}

    def _blend(self, sets: list[FileSet]) -> list[str]:
        """Each prefix after its weight. Without weights, Megatron would stop after one epoch."""
        tokens, found = Counter[str | None](), []
        for each in sets:
            tokens[each.source] += self.exported_tokens(each)
        for each in sets:
            weight: float = self.exported_tokens(each)
            if self.mixture and each.source is not None:
                weight *= self.mixture[each.source].weight / tokens[each.source] if each.source in self.mixture else 0
            if weight:
                found += [str(weight), f"{advice.local_folder(self)}/{self.paths(each)[0].removesuffix('.bin')}"]
        return found

    def usage(self, splits: Splits) -> list[str]:
        flags = f"--per-split-data-args-path {shlex.quote(advice.on_disk(self, 'blend.json'))}"
        return [
            *advice.download(self, "Megatron", "shards"),
            f"Megatron, with a tokenizer whose end-of-document id is {self.eos_id}:",
            f"  {flags}{' --eval-iters 0' * (VALIDATION not in splits)}",
        ]


def _prefixes(split: str, shards: list[Shard], source: str | None, size: int) -> Iterator[FileSet]:
    own = (shard for shard in shards if source is None or source in shard.sources)
    blocks = (list(block) for _, block in groupby(own, lambda shard: shard.number // size))
    for group in joined(blocks, source, LEAST_TOKENS):
        yield file_set(split, group, source, task=group[0].number // size)
