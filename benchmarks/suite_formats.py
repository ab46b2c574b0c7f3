"""What the input's format costs: compression, Parquet, one large file."""

import shutil
from itertools import cycle
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from harness import Bench, files_in
from isal import igzip

# With the full corpus. A smaller one scales this down.
FULL_CORPUS_BYTES = 900_000_000
GZIP_BYTES = 1_000_000_000


def texts_in(path: Path) -> list[str]:
    return [record["text"] for record in msgspec.json.Decoder().decode_lines(path.read_bytes())]


def formats(bench: Bench, paths: list[Path], folder: Path) -> None:
    for kind in ("zst", "parquet"):
        (folder / kind).mkdir()
    for number, path in enumerate(paths):
        (folder / f"zst/{number:04}.jsonl.zst").write_bytes(zstandard.compress(path.read_bytes()))
        pq.write_table(pa.table({"text": texts_in(path)}), folder / f"parquet/{number:04}.parquet")
    contestants = {
        "JSON Lines": bench.build(bench.main_corpus),
        "JSON Lines, zstd": bench.build([folder / "zst"]),
        "Parquet, Snappy": bench.build([folder / "parquet"]),
    }
    bench.compare("One corpus in three formats", contestants)


def large_gzip(bench: Bench, paths: list[Path], folder: Path, size: int) -> None:
    """The size is that of the compressed file, in which the corpus repeats."""
    members = [igzip.compress(path.read_bytes(), 1) for path in paths]
    text_bytes = 0
    with open(folder / "a.jsonl.gz", "wb") as file:
        for path, member in cycle(zip(paths, members, strict=True)):
            if file.tell() >= size:
                break
            file.write(member)
            text_bytes += path.stat().st_size
    del members
    title = f"One .jsonl.gz that holds {text_bytes / 1e6:,.0f} MB of JSON Lines"
    bench.compare(title, {"tokenmill": bench.build([folder / "a.jsonl.gz"])}, repeats=1)


def run(bench: Bench) -> None:
    paths, folder = files_in(bench.main_corpus), bench.scratch / "inputs"
    scale = min(1, sum(path.stat().st_size for path in paths) / FULL_CORPUS_BYTES)
    for case, *sizes in ((formats,), (large_gzip, round(GZIP_BYTES * scale))):
        folder.mkdir()
        case(bench, paths, folder, *sizes)
        shutil.rmtree(folder)
