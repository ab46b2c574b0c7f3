"""MosaicML Streaming's MDS: shards of samples, compressed with zstd, and an index.json that describes them.

A shard is its number of samples, their offsets and the end of the last, its settings in JSON, and the samples. A sample
is the sizes of its columns that have no fixed size, and then all its columns, in the order of their names.
"""

import math
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import xxhash
import zstandard

from tokenmill.exports.features import Feature
from tokenmill.exports.file_sets import FileSet, Splits, by_folder, folder_of, part_of
from tokenmill.exports.fixed_rows import fixed_rows
from tokenmill.exports.layout import Append, Layout, as_json
from tokenmill.schemas.errors import DatasetError, UsageError
from tokenmill.schemas.fields import FIELDS
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.ragged import offsets_of
from tokenmill.schemas.splits import TRAIN
from tokenmill.storage import urls
from tokenmill.storage.files import Draft, map_requests, read
from tokenmill.storage.work.segments import Documents

# Streaming downloads and unpacks whole shards, and advises about 64 MB for one.
SHARD_TOKENS = 1 << 24
_FIXED_SIZES = {"int32": 4}
# Where a column's arrays differ in type, each starts with a code of its type. These are the codes by item size.
_TYPE_CODES = {1: 8, 2: 16, 4: 32}


def _array(values: Array) -> bytes:
    """Encode a 1-D array: a byte with the number of axes and their lengths' type, the length, and the values."""
    axes = 1
    uint32_code = 2
    return struct.pack("<BI", axes << 2 | uint32_code, len(values)) + values.tobytes()


class Mds(Layout):
    options = ("sequence_length",)
    holds = frozenset({Feature.CONVERSATIONS, Feature.MASK, Feature.FIELDS, Feature.WEIGHTS})
    splits_at_boundary_id = False
    # Streaming unpacks a shard beside it, and would take that for the next version's shard of the same name.
    has_top_level = False

    @property
    def _columns(self) -> dict[str, str]:
        if self.settings.sequence_length:
            return {"length": "int32", "tokens": "ndarray:int32"}
        arrays = {"byte_lengths": "ndarray", "text_mask": "ndarray:uint8", "tokens": f"ndarray:{self.dtype.name}"}
        texts = {"id": "str", "source": "str"} | ({FIELDS: "json"} if self.fields_schema else {})
        return dict(sorted((arrays | texts).items()))

    def divide(self, split: str, shards: list[Shard]) -> list[FileSet]:
        found: list[FileSet] = []
        for whole in super().divide(split, shards):
            count = min(math.ceil(whole.tokens / SHARD_TOKENS), whole.documents)
            edges = [whole.documents * index // count for index in range(count + 1)]
            found += [part_of(whole, first, stop) for first, stop in pairwise(edges)]
        return found

    def paths(self, files: FileSet) -> list[str]:
        """The shard, and its entry for the index."""
        return [f"shards/{files.split}/{files.stem}.{suffix}" for suffix in ("mds.zstd", "json")]

    def token_file_bytes(self, files: FileSet) -> None:
        return None

    def links(self, sets: list[FileSet]) -> dict[str, str]:
        return {
            f"{folder}/shard.{index:05d}.mds.zstd": self.paths(files)[0]
            for folder, own in by_folder(sets).items()
            for index, files in enumerate(own)
        }

    @contextmanager
    def writer(self, files: FileSet, drafts: list[Draft]) -> Iterator[Append]:
        columns = self._columns
        sizes: list[int] = []
        # The offsets come first in the file, and are known last.
        with tempfile.TemporaryFile() as samples:

            def add(values: dict[str, bytes]) -> None:
                varying = [len(values[name]) for name, kind in columns.items() if kind not in _FIXED_SIZES]
                sample = np.array(varying, "<u4").tobytes() + b"".join(values[name] for name in columns)
                sizes.append(samples.write(sample))

            def add_documents(chunk: Documents) -> None:
                for values in self._samples(chunk):
                    add(values)

            def add_rows(tokens: Array, lengths: Array) -> None:
                for row, length in zip(tokens, lengths, strict=True):
                    add({"length": length.tobytes(), "tokens": _array(row)})

            if length := self.settings.sequence_length:
                with fixed_rows(length, self.tokenizer.bos_id, add_rows) as add_tokens:
                    yield lambda chunk: add_tokens(chunk.tokens)
            else:
                yield add_documents
            self._finish(samples, sizes, *drafts)

    def _samples(self, chunk: Documents) -> Iterator[dict[str, bytes]]:
        assert chunk.text_mask is not None
        names = ["id", "hash", "source"]
        if self.fields_schema:
            names.append(FIELDS)
        rows = chunk.table.select(names).to_pylist()
        code = bytes([_TYPE_CODES[chunk.byte_lengths.itemsize]])
        for row, (start, stop) in zip(rows, pairwise(self.offsets(chunk.table).tolist()), strict=True):
            yield {
                "tokens": _array(chunk.tokens[start:stop]),
                "byte_lengths": code + _array(chunk.byte_lengths[start:stop]),
                "text_mask": _array(chunk.text_mask[start:stop]),
                "id": (row["id"] or row["hash"].hex()).encode(),
                "source": row["source"].encode(),
                FIELDS: msgspec.json.encode(row.get(FIELDS), enc_hook=str),
            }

    def _finish(self, samples: Any, sizes: list[int], shard: Draft, entry: Draft) -> None:
        columns = self._columns
        settings = {
            "column_encodings": list(columns.values()),
            "column_names": list(columns),
            "column_sizes": [_FIXED_SIZES.get(kind) for kind in columns.values()],
            "compression": "zstd",
            "format": "mds",
            "hashes": ["xxh3_64"],
            "size_limit": None,
            "version": 2,
        }
        encoded = msgspec.json.encode(settings)
        offsets = offsets_of(sizes) + 4 * (len(sizes) + 2) + len(encoded)
        if (size := int(offsets[-1])) >= 2**32:
            raise UsageError(f"an MDS shard holds less than 4 GiB, and one has {size:,} bytes. Lower --shard-tokens.")
        raw = xxhash.xxh3_64()
        packed = xxhash.xxh3_64()
        compressor = zstandard.ZstdCompressor().compressobj(size)

        def write(compressed: bytes) -> None:
            packed.update(compressed)
            shard.write(compressed)

        samples.seek(0)
        data = struct.pack("<I", len(sizes)) + offsets.astype("<u4").tobytes() + encoded
        while data:
            raw.update(data)
            write(compressor.compress(data))
            data = samples.read(1 << 20)
        write(compressor.flush())
        described = {
            "raw_data": {"bytes": size, "hashes": {"xxh3_64": raw.hexdigest()}},
            "zip_data": {"bytes": shard.size, "hashes": {"xxh3_64": packed.hexdigest()}},
        }
        entry.write(msgspec.json.encode(settings | described | {"samples": len(sizes)}))

    def descriptions(self, splits: Splits, up: str) -> dict[str, bytes]:
        folders = {folder: own for sets in splits.values() for folder, own in by_folder(sets).items()}
        entries = {name: map_requests(self.out, self._entry, own, range(len(own))) for name, own in folders.items()}
        return {f"{folder}/index.json": as_json({"shards": own, "version": 2}) for folder, own in entries.items()}

    def _entry(self, files: FileSet, index: int) -> dict[str, Any]:
        url = urls.join(self.out, self.paths(files)[1])
        try:
            entry: dict[str, Any] = msgspec.json.decode(read(url))
            entry["raw_data"]["basename"] = f"shard.{index:05d}.mds"
            entry["zip_data"]["basename"] = f"shard.{index:05d}.mds.zstd"
        except (msgspec.DecodeError, LookupError, TypeError):
            raise DatasetError(f"{url} is damaged. Delete it, and export again.") from None
        return entry

    def usage(self, splits: Splits) -> list[str]:
        def stream(split: str, source: str | None = None) -> str:
            # Streaming unpacks shards into `local`, and takes what it finds there for its own.
            folder = folder_of(split, source)
            remote = self.version_url(folder_of(split, source))
            local = f"/{xxhash.xxh32_hexdigest(f'{remote} {self.fingerprint}'.encode())}-{urls.base_name(folder)}"
            repeat = f", repeat={self.mixture[source].repeats:.9g}" if source else ""
            return f"Stream(remote={remote!r}, local=cache + {local!r}{repeat}, validate_hash='xxh3_64')"

        def streams(split: str) -> str:
            if split == TRAIN and self.mixture:
                return ", ".join(stream(split, source) for source in self.mixture)
            return stream(split)

        return [
            "MosaicML Streaming, with a local folder as `cache`:",
            "  from streaming import Stream, StreamingDataset",
            f"  streams = {{{', '.join(f'{split!r}: [{streams(split)}]' for split in splits)}}}",
            "  data = {split: StreamingDataset(streams=own, batch_size=batch_size) for split, own in streams.items()}",
        ]
