"""Megatron's IndexedDataset: bare tokens in PREFIX.bin, and one sequence for each document in PREFIX.idx."""

import shlex
import struct

import numpy as np
import pyarrow as pa

from tokenmill.exports.layout import Layout, Splits
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.recipe import TRAIN, VALIDATION
from tokenmill.storage.files import Draft

_TYPE_CODES = {"<u2": 8, "<i4": 4}
_READ_COMMANDS = {"gs": "gcloud storage cat {}", "s3": "aws s3 cp {} -"}


class Megatron(Layout):
    options = ("eos_token",)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype("<u2" if self.tokenizer.vocab_size < 65_500 else "<i4")

    def paths(self, split: str, shard: Shard) -> list[str]:
        return [f"shards/{split}/{shard.stem}.{suffix}" for suffix in ("bin", "idx")]

    def listed_path(self, split: str, shard: Shard) -> str:
        return super().listed_path(split, shard).removesuffix(".bin")

    def fill(self, drafts: list[Draft], shard: Shard, table: pa.Table) -> None:
        tokens, index = drafts
        self.write_tokens(shard, table, tokens)
        offsets, count = self.offsets(table), len(table)
        index.write(struct.pack("<9sQBQQ", b"MMIDIDX", 1, _TYPE_CODES[self.dtype.str], count, count + 1))
        index.write(np.diff(offsets).astype("<i4"))
        index.write((offsets[:-1] * self.dtype.itemsize).astype("<i8"))
        index.write(np.arange(count + 1, dtype="<i8"))

    def usage(self, splits: Splits) -> list[str]:
        flags = {TRAIN: "--train-data-path", VALIDATION: "--valid-data-path"}
        cat = _READ_COMMANDS.get(self.out.partition("://")[0], "cat {}")
        given = [
            f"{flag} $({cat.format(shlex.quote(self.list_path(name)))})"
            for name, flag in flags.items()
            if name in splits
        ]
        return [f"Megatron: {' '.join(given)}", f"its tokenizer's end-of-document id must be {self.eos_id}"]
