"""llm.c's token files, which modded-nanogpt reads too: a header of 256 int32, then the tokens as stored."""

import shlex
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenmill.exports.layout import Layout, Splits
from tokenmill.formats.readers.token_files import LLMC_HEADER_BYTES, LLMC_TYPES
from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.recipe import TRAIN, VALIDATION
from tokenmill.storage.files import Draft

_VALIDATION_TOKENS = 10_485_760
_MAGIC_AND_VERSION = {np.dtype(kind).itemsize: pair for pair, kind in LLMC_TYPES.items()}


def header(itemsize: int, count: int) -> bytes:
    return np.array([*_MAGIC_AND_VERSION[itemsize], count], "<i4").tobytes().ljust(LLMC_HEADER_BYTES, b"\0")


def file_name(prefix: str, split: str, number: str) -> str:
    """Name a split's file, so that a split called `val` or `train_2` does not match the globs of the main splits."""
    label = {TRAIN: "train_", VALIDATION: "val_"}.get(split, f"heldout.{split}.")
    return f"{prefix}_{label}{number}.bin"


class Llmc(Layout):
    options = ("name",)
    reads_in_order = True

    @property
    def name(self) -> str:
        return self.settings.name or "data"

    def check(self, shard: Shard) -> None:
        if shard.tokens >= 2**31:
            raise UsageError(
                f"shard {shard.stem} has {shard.tokens:,} tokens, and a {self.settings.format} file holds fewer than "
                f"{2**31:,}. Build with a lower --shard-tokens."
            )

    def paths(self, split: str, shard: Shard) -> list[str]:
        return [f"shards/{split}/{shard.stem}.bin"]

    def links(self, split: str, index: int) -> list[str]:
        return [file_name(self.name, split, f"{index:06d}")]

    def token_file_bytes(self, shard: Shard) -> int:
        return LLMC_HEADER_BYTES + shard.tokens * self.dtype.itemsize

    def fill(self, drafts: list[Draft], shard: Shard, table: pa.Table) -> None:
        drafts[0].write(header(self.dtype.itemsize, shard.tokens))
        self.write_tokens(shard, table, drafts[0])

    def warnings(self, splits: Splits) -> Iterator[str]:
        yield from super().warnings(splits)
        if (tokens := sum(shard.tokens for shard in splits.get(VALIDATION, ()))) < _VALIDATION_TOKENS:
            yield (
                f"validation has {tokens:,} tokens, and modded-nanogpt and its kin read a fixed "
                f"{_VALIDATION_TOKENS:,}. Lower that number, or build with more --validation-bytes."
            )

    def usage(self, splits: Splits) -> list[str]:
        globs = {
            flag: shlex.quote(self.version_url(file_name(self.name, split, "*")))
            for flag, split in (("-i", TRAIN), ("-j", VALIDATION))
            if split in splits
        }
        return [
            f"llm.c: {' '.join(f'{flag} {glob}' for flag, glob in globs.items())}",
            f"modded-nanogpt: the same globs as train_files and val_files, with BOS id {self.tokenizer.bos_id}",
        ]
