"""Each document's exact text with its id and kept fields, as JSON Lines compressed with zstd."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import xxhash
import zstandard

from tokenmill.exports.file_sets import FileSet, Splits
from tokenmill.exports.layout import LOST_TEXT, Append, Layout
from tokenmill.schemas.errors import DatasetError
from tokenmill.schemas.fields import FIELDS
from tokenmill.schemas.keys import Array
from tokenmill.schemas.ragged import offsets_of
from tokenmill.storage.files import Draft
from tokenmill.storage.work.segments import Documents
from tokenmill.tokenization.codec import Codec
from tokenmill.tokenization.pinning import PinnedTokenizer

_ENCODER = msgspec.json.Encoder(enc_hook=str)


def _scored(lengths: Array, mask: Array) -> list[list[int]]:
    """The start and stop of each stretch of a text's bytes that is scored."""
    offsets, has_bytes = offsets_of(lengths[lengths > 0]), mask[lengths > 0]
    spans: list[list[int]] = (
        offsets[np.flatnonzero(np.diff(has_bytes, prepend=False, append=False))].reshape(-1, 2).tolist()
    )
    return spans


class JsonLines(Layout):
    splits_at_boundary_id = False
    keeps_mask = True
    keeps_fields = True
    mixes = True
    needs_texts = True

    def paths(self, files: FileSet) -> list[str]:
        return [f"shards/{files.split}/{files.stem}.jsonl.zst"]

    def token_file_bytes(self, files: FileSet) -> None:
        return None

    @contextmanager
    def writer(self, files: FileSet, drafts: list[Draft]) -> Iterator[Append]:
        codec = PinnedTokenizer(self.root, self.tokenizer, tuple(self.recipe.allow_special)).load()
        codec = codec.with_controls if self.tokenizer.chat else codec
        zstd = zstandard.ZstdCompressor(write_checksum=True).compressobj()
        yield lambda chunk: drafts[0].write(zstd.compress(_ENCODER.encode_lines(self._records(chunk, codec))))
        drafts[0].write(zstd.flush())

    def _records(self, chunk: Documents, codec: Codec) -> Iterator[dict[str, Any]]:
        assert chunk.text_mask is not None
        ids = chunk.tokens.clip(max=len(codec.vocabulary.pieces) - 1)  # Damage is reported below, or by the checksum.
        names = ["id", "hash", "source", "file", "row", "exact", LOST_TEXT, *[FIELDS] * bool(self.fields_schema)]
        spans = pairwise(self.offsets(chunk.table).tolist())
        for row, (start, stop) in zip(chunk.table.select(names).to_pylist(), spans, strict=True):
            text = row.pop(LOST_TEXT) or codec.text_of(ids[start + 1 : stop - self.stored_eos])
            is_exact = xxhash.xxh3_128_digest(text) == row["hash"]
            if row["exact"] and not is_exact:
                raise DatasetError(
                    f"{self.root} is damaged: the tokens of the document with hash {row['hash'].hex()} do not spell "
                    "its text. Run `tokenmill verify`."
                )
            record = {"id": None, "text": text.decode(errors="replace")} | row | {"exact": is_exact}
            record |= {"id": row["id"] or row["hash"].hex(), "hash": row["hash"].hex()}
            if self.masked:
                record["scored"] = _scored(chunk.byte_lengths[start:stop], chunk.text_mask[start:stop])
            yield record

    def usage(self, splits: Splits) -> list[str]:
        mixture = f"each source's files and share are in {self.version_url('mixture.json')}"
        return [
            "Python, with zstandard installed:",
            "  import fsspec, io, json, zstandard",
            "  def documents(split):",
            f"      with fsspec.open({self.version_url('')!r} + split + '.txt') as paths:",
            "          for path in paths.read().decode().splitlines():",
            "              with fsspec.open(path) as file:",
            "                  yield from map(json.loads, io.BufferedReader(zstandard.open(file)))",
            *[mixture] * self.follows_mixture,
        ]
