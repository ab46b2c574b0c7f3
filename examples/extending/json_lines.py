"""JSON Lines: a line of token ids for each document."""

import msgspec
import numpy as np
import pyarrow as pa

from tokenmill.exports.layout import Layout, Splits
from tokenmill.schemas.manifest import Shard
from tokenmill.storage.files import Draft


class JsonLines(Layout):
    def paths(self, split: str, shard: Shard) -> list[str]:
        return [f"shards/{split}/{shard.stem}.jsonl"]

    def token_file_bytes(self, shard: Shard) -> None:
        """A text file's size is not known before it is written."""

    def fill(self, drafts: list[Draft], shard: Shard, table: pa.Table) -> None:
        for chunk in self.chunks(shard, table):
            for tokens in np.split(self.tokens_of(chunk), self.offsets(chunk.table)[1:-1]):
                drafts[0].write(msgspec.json.encode({"tokens": tokens.tolist()}) + b"\n")

    def usage(self, splits: Splits) -> list[str]:
        return [f"read the files that {self.list_path(split)} lists" for split in splits]
