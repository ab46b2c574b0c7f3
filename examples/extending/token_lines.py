"""JSON Lines: a line of token ids for each document."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import numpy as np

from tokenmill.exports.file_sets import FileSet, Splits
from tokenmill.exports.layout import Append, Layout
from tokenmill.storage.files import Draft
from tokenmill.storage.work.segments import Documents


class TokenLines(Layout):
    def paths(self, files: FileSet) -> list[str]:
        return [f"shards/{files.split}/{files.stem}.jsonl"]

    def token_file_bytes(self, files: FileSet) -> None:
        """A text file's size is not known before it is written."""

    @contextmanager
    def writer(self, files: FileSet, drafts: list[Draft]) -> Iterator[Append]:
        def append(chunk: Documents) -> None:
            for tokens in np.split(self.tokens_of(chunk), self.offsets(chunk.table)[1:-1]):
                drafts[0].write(msgspec.json.encode({"tokens": tokens.tolist()}) + b"\n")

        yield append

    def usage(self, splits: Splits) -> list[str]:
        return [f"read the files that {self.list_path(split)} lists" for split in splits]
