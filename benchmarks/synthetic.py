"""A corpus that exists only as a listing, and the summaries that workers would make of it."""

import hashlib
from collections.abc import Iterator

import fsspec
import numpy as np

from tokenmill.formats.batching import BATCH_CHARACTERS
from tokenmill.schemas.listed_file import File
from tokenmill.schemas.manifest import Shard, ShardFiles, Totals
from tokenmill.schemas.plan import PieceTally, Unit
from tokenmill.transforms.write.partition import PartTally

DOCUMENT_BYTES = 4000
DOCUMENT_TOKENS = 1000
# What gcsfs keeps of each object besides its name, size and checksum.
_METADATA = (
    *("kind", "id", "selfLink", "mediaLink", "bucket", "generation", "metageneration", "contentType", "storageClass"),
    *("md5Hash", "etag", "timeCreated", "updated", "timeStorageClassUpdated", "timeFinalized"),
)


def digest(number: int) -> str:
    return hashlib.sha256(str(number).encode()).hexdigest()


class SyntheticFileSystem(fsspec.AbstractFileSystem):
    """`count` objects of `size` bytes, spread over the subfolders of `folder`. None can be read."""

    protocol = "synthetic"
    folder, subfolders, count, size = "corpus", "0123456789abcdef", 0, 0
    removed: set[str] = set()  # noqa: RUF012

    def info(self, path, **_):
        return {"name": path, "type": "directory", "size": 0}

    def find(self, path, **_):
        found = {}
        for first, subfolder in enumerate(self.subfolders):
            place = f"{self.folder}/{subfolder}/"
            if place.startswith(f"{path}/") and place not in self.removed:
                for number in range(first, self.count, len(self.subfolders)):
                    name = f"{place}crawl-segment-{number:08d}.jsonl"
                    found[name] = {key: f"{key:20}{number:020d}" for key in _METADATA}
                    found[name] |= {"name": name, "type": "file", "size": self.size, "crc32c": f"{number:08d}"}
        return found

    def rm(self, paths, **_):
        self.removed.update(path.rpartition("/")[0] + "/" for path in paths)


def mount(count: int, size: int, folder: str = "corpus") -> str:
    fsspec.register_implementation("synthetic", SyntheticFileSystem, clobber=True)
    SyntheticFileSystem.count, SyntheticFileSystem.size, SyntheticFileSystem.folder = count, size, folder
    return f"synthetic://{folder}"


def _rows(start: int, stop: int) -> int:
    return stop // DOCUMENT_BYTES - start // DOCUMENT_BYTES


def part_tallies(unit: Unit) -> Iterator[PartTally]:
    """One for each batch of each file. The last also tells what the reader found in the unit's files."""
    sequence = 0
    for piece in unit.pieces:
        for start in range(piece.start, piece.stop, BATCH_CHARACTERS):
            rows = _rows(start, min(start + BATCH_CHARACTERS, piece.stop))
            last = piece is unit.pieces[-1] and start + BATCH_CHARACTERS >= piece.stop
            pieces = [
                PieceTally(p.number, p.file.url, _rows(p.start, p.stop), 0, digest(p.number)[:32], True, {})
                for p in (unit.pieces if last else ())
            ]
            by_file = np.array([[piece.number, rows, rows * DOCUMENT_TOKENS, rows * DOCUMENT_BYTES, 0, 0]], np.int64)
            yield PartTally(unit.number << 28 | sequence, rows, pieces, by_file)
            sequence += 1


def shard(split: str, number: int, documents: int) -> Shard:
    tokens = documents * DOCUMENT_TOKENS
    totals = {"documents": documents, "tokens": tokens, "text_bytes": documents * DOCUMENT_BYTES}
    names = ("tokens.npy", "byte_lengths.npy", "text_mask.npy", "documents.parquet")
    stem = f"{split}/{number:06d}-{digest(number)[:16]}"
    files = ShardFiles(*(File(f"{stem}.{name}", tokens, digest(number)) for name in names))
    return Shard(number=number, hashes_sha256=digest(number), files=files, sources={"web": Totals(**totals)}, **totals)
