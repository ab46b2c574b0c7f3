"""Cutting input files into units by size alone, so that any number of workers does the same work."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import msgspec
import xxhash

from tokenmill.formats.input_format import FORMATS
from tokenmill.schemas.plan import BLOCK_BYTES, InputFile, Piece, Unit
from tokenmill.schemas.source import Source
from tokenmill.storage import files

# Opening a file costs about as much as reading this much of it.
_FILE_BYTES = 8 << 10
_COMPRESSION_RATIO = 4
# Each piece of a remote Parquet file downloads the footer, which is a small share of a piece of this size.
_REMOTE_PIECE_BYTES = 64 << 20
# A piece also downloads the end of its last row group, which the next piece downloads again for its digest. The Hub
# limits downloads, so there a piece has enough row groups to make that a few percent.
_HUB_PIECE_BLOCKS = 16


class _Cut(NamedTuple):
    """What becomes a unit."""

    pieces: list[Piece]
    spread: bool = False
    """Whether other workers should tokenize what one reads."""


def weight(file: InputFile) -> int:
    """A guess at the bytes of text in a file, which serves only to balance the work."""
    ratio = _COMPRESSION_RATIO if file.compression else FORMATS[file.format].compression_ratio
    return file.size * ratio + _FILE_BYTES


def unit_weight(total: int) -> int:
    """The weight to aim at for a unit: 1/128 of the total, from 2 to 16 MB, or more to stay within 262,144 units."""
    wanted = max(min(total // 128, 16 << 20), total >> 18, 2 * BLOCK_BYTES)
    # A power of two seldom changes when files come and go, so that an interrupted run's parts stay of use.
    return 1 << (wanted - 1).bit_length()


def unit_name(settings: str, pieces: Sequence[Piece], rows: Sequence[int] | None = None) -> str:
    """A digest of what a unit reads and how, by which a later run recognizes its parts."""
    identity = settings, [(piece.file, piece.start, piece.stop) for piece in pieces], rows
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(identity))


def plan_units(
    numbered: Sequence[tuple[int, InputFile]], sources: Sequence[Source], settings: Mapping[str, str]
) -> list[Unit]:
    """Cut large files into pieces, and group small ones.

    Args:
        numbered: The files to read, each with its place in input order.
        sources: The sources that they belong to.
        settings: For each source's name, a digest of all that affects its parts.

    Returns:
        The units, in input order. Each reads one split of one source.
    """
    total = sum(weight(file) for _, file in numbered)
    target = unit_weight(total)
    by_name = {source.name: source for source in sources}
    units: list[Unit] = []
    for (name, split), grouped in groupby(numbered, lambda item: (item[1].source, item[1].split)):
        source = by_name[name]
        if source.limit_docs and not split:
            # One reader counts the rows up to the limit.
            whole_files = [Piece(number, file, 0, file.size) for number, file in grouped]
            cuts: Iterable[_Cut] = [_Cut(whole_files, spread=True)]
        else:
            cuts = _cut(grouped, source, target, total)
        for pieces, spread in cuts:
            units.append(Unit(number=len(units), name=unit_name(settings[name], pieces), pieces=pieces, spread=spread))
    return units


def _cut(numbered: Iterable[tuple[int, InputFile]], source: Source, target: int, total: int) -> Iterator[_Cut]:
    """Make units of about the `target` weight of one split's files. `total` is the weight of all the job's files."""
    most = target * 5 // 4
    small: list[Piece] = []
    filled = 0
    block_sizes: dict[str, int] = {}
    for number, file in numbered:
        size = weight(file)
        if small and filled + size > most:
            yield _Cut(small)
            small = []
            filled = 0
        if size <= most:
            small.append(Piece(number, file, 0, file.size))
            filled += size
            continue
        # Left to one worker, such a file would hold up the whole job.
        is_dominant = size > max(min(total // 16, 4 << 30), 32 << 20)
        blocks = math.ceil(file.size / BLOCK_BYTES)
        count = min(round(size / target), blocks) if _can_be_cut(file, source) else 1
        block_size = FORMATS[file.format].block_size
        if block_size and count > 1:
            # Measuring row groups means opening a file. So only the first file of each format and the dominant files
            # are measured, and the others reuse the last result.
            if is_dominant or file.format not in block_sizes:
                block_sizes[file.format] = block_size(file, is_dominant)
            count = min(count, _most_pieces(file, block_sizes[file.format]))
        if count <= 1:
            yield _Cut([Piece(number, file, 0, file.size)], spread=is_dominant)
            continue
        for start, stop in pairwise(blocks * index // count * BLOCK_BYTES for index in range(count + 1)):
            yield _Cut([Piece(number, file, start, min(stop, file.size))])
    if small:
        yield _Cut(small)


def _can_be_cut(file: InputFile, source: Source) -> bool:
    declared = FORMATS[file.format]
    return not file.compression and bool(declared.block_size or (declared.has_lines and source.is_utf8))


def _most_pieces(file: InputFile, group_bytes: int) -> int:
    """Into how many pieces it pays to cut a file of row groups. More pieces than groups would leave workers idle."""
    count = round(file.size / group_bytes)
    if not files.backend(file.url).is_disk:
        count = min(count, file.size // _REMOTE_PIECE_BYTES)
    if file.url.startswith("hf://"):
        count = min(count, file.size // (_HUB_PIECE_BLOCKS * group_bytes))
    return count
