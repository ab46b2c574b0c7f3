"""datatrove's files, which nanotron reads: bare tokens, the documents' ends, a summary, and perhaps a loss mask."""

import pyarrow as pa

from tokenmill.exports.layout import Layout, Splits
from tokenmill.schemas.errors import printable
from tokenmill.schemas.manifest import Shard
from tokenmill.storage.files import Draft


class Datatrove(Layout):
    options = ("eos_token",)
    reads_in_order = True
    keeps_mask = True

    def _set(self, prefix: str) -> list[str]:
        return [f"{prefix}.ds{suffix}" for suffix in ("", ".index", ".metadata", *[".loss"] * self.masked)]

    def paths(self, split: str, shard: Shard) -> list[str]:
        return self._set(f"shards/{split}/{shard.stem}")

    def links(self, split: str, index: int) -> list[str]:
        return self._set(f"data/{split}/{index:06d}")

    def fill(self, drafts: list[Draft], shard: Shard, table: pa.Table) -> None:
        tokens, index, metadata, *losses = drafts
        self.write_tokens(shard, table, tokens, *losses)
        ends = self.offsets(table)[1:]
        index.write(ends.astype("<u8"))
        tokenizer = printable(self.recipe.tokenizer).replace("|", "_")
        metadata.write(f"{tokenizer}|{self.dtype.itemsize}\n{ends[-1]}\n{ends[-1] / 1e6:.2f} MT".encode())

    def usage(self, splits: Splits) -> list[str]:
        return [
            f"datatrove, {split}: DatatroveFolderDataset({self.version_url(f'data/{split}')!r}, seq_len, "
            f"token_size={self.dtype.itemsize})"
            for split in splits
        ] + ["the mask is in the .ds.loss files, which that class does not read"] * self.masked
