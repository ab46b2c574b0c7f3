"""Cutting input files into units by size alone, so that any number of workers does the same work."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise

import msgspec
import xxhash

from tokenmill.schemas.plan import BLOCK_BYTES, InputFile, Piece, Unit
from tokenmill.schemas.recipe import Source

# Opening a file costs about as much as reading this much of it.
_FILE_BYTES = 8 << 10
_COMPRESSION_RATIO = {"parquet": 2}


def weight(file: InputFile) -> int:
    """A guess at the bytes of text in a file, which serves only to balance the work."""
    return file.size * (4 if file.compression else _COMPRESSION_RATIO.get(file.format, 1)) + _FILE_BYTES


def unit_weight(total: int) -> int:
    """About 128 units of at most 16 MB, and larger ones where there would be more than 262,144."""
    wanted = max(min(total // 128, 16 << 20), total >> 18, 2 * BLOCK_BYTES)
    # A power of two seldom changes when files come and go, so that an interrupted run's parts stay of use.
    return 1 << (wanted - 1).bit_length()


def unit_name(settings: str, pieces: Sequence[Piece], rows: Sequence[int] | None = None) -> str:
    identity = settings, [(piece.file, piece.start, piece.stop) for piece in pieces], rows
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(identity))


def plan_units(
    numbered: Sequence[tuple[int, InputFile]], sources: Sequence[Source], settings: Mapping[str, str]
) -> list[Unit]:
    """`settings` maps each source to a digest of all that affects its parts."""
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
    small: list[Piece] = []
    filled = 0
    group_size = 0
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
        count = min(round(size / target), blocks) if _splittable(file, source) else 1
        if file.format == "parquet" and count > 1:
            # Pieces without a row group would unbalance the deal. One footer stands for a source's many files.
            if dominant or not group_size:
                group_size = _group_size(file, dominant)
            count = min(count, round(file.size / group_size))
        if count <= 1:
            yield [Piece(number, file, 0, file.size)], dominant
            continue
        for start, stop in pairwise(blocks * index // count * BLOCK_BYTES for index in range(count + 1)):
            yield [Piece(number, file, start, min(stop, file.size))], False
    if small:
        yield small, False


def _splittable(file: InputFile, source: Source) -> bool:
    return not file.compression and (file.format == "parquet" or (file.format in ("jsonl", "lines") and source.is_utf8))


def _group_size(file: InputFile, dominant: bool) -> int:
    """The bytes that a Parquet file has for each row group; all of them if one group would hold up the job."""
    from tokenmill.formats.readers.columnar import row_groups

    sizes = row_groups(file)
    if not sizes or (dominant and max(sizes) > max(64 << 20, weight(file) // 16)):
        return file.size
    return max(file.size // len(sizes), 1)
