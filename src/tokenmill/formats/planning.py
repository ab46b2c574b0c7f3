"""Cutting input files into units by size alone, so that any number of workers does the same work."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise

import msgspec
import xxhash

from tokenmill.formats.input_format import FORMATS
from tokenmill.schemas.plan import BLOCK_BYTES, InputFile, Piece, Unit
from tokenmill.schemas.source import Source
from tokenmill.storage import files

# Opening a file costs about as much as reading this much of it.
_FILE_BYTES = 8 << 10
# Each piece of a remote Parquet file downloads the footer, which is a small share of a piece of this size.
_REMOTE_PIECE_BYTES = 64 << 20
# It also downloads the end of its last row group, which the next piece needs for its digest too. On the Hub, where
# downloads are scarcer than workers, a piece has enough row groups to make that a few percent.
_HUB_PIECE_BLOCKS = 16


def weight(file: InputFile) -> int:
    """A guess at the bytes of text in a file, which serves only to balance the work."""
    return file.size * (4 if file.compression else FORMATS[file.format].compression_ratio) + _FILE_BYTES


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
            cuts: Iterable[tuple[list[Piece], bool]] = [([Piece(n, file, 0, file.size) for n, file in grouped], True)]
        else:
            cuts = _cut(grouped, source, target, total)
        for pieces, spread in cuts:
            units.append(Unit(number=len(units), name=unit_name(settings[name], pieces), pieces=pieces, spread=spread))
    return units


def _cut(
    numbered: Iterable[tuple[int, InputFile]], source: Source, target: int, total: int
) -> Iterator[tuple[list[Piece], bool]]:
    """Each unit's pieces, and whether its batches should be spread over the workers."""
    small: list[Piece] = []
    filled = 0
    block_sizes: dict[str, int] = {}
    for number, file in numbered:
        size = weight(file)
        if small and filled + size > target * 5 // 4:
            yield small, False
            small, filled = [], 0
        if size <= target * 5 // 4:
            small.append(Piece(number, file, 0, file.size))
            filled += size
            continue
        # Left to one worker, such a file would hold up the whole job.
        dominant = size > max(min(total // 16, 4 << 30), 32 << 20)
        blocks = -(-file.size // BLOCK_BYTES)
        declared = FORMATS[file.format]
        can_be_cut = not file.compression and (declared.block_size or (declared.has_lines and source.is_utf8))
        count = min(round(size / target), blocks) if can_be_cut else 1
        if declared.block_size and count > 1:
            # More pieces than row groups would leave workers idle. Only a source's first file is opened to count them.
            if dominant or file.format not in block_sizes:
                block_sizes[file.format] = declared.block_size(file, dominant)
            count = min(count, round(file.size / block_sizes[file.format]))
            if not files.backend(file.url).is_disk:
                count = min(count, file.size // _REMOTE_PIECE_BYTES)
            if file.url.startswith("hf://"):
                count = min(count, file.size // (_HUB_PIECE_BLOCKS * block_sizes[file.format]))
        if count <= 1:
            yield [Piece(number, file, 0, file.size)], dominant
            continue
        for start, stop in pairwise(blocks * index // count * BLOCK_BYTES for index in range(count + 1)):
            yield [Piece(number, file, start, min(stop, file.size))], False
    if small:
        yield small, False
