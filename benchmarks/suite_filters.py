"""What --where, --apply and --keep-field cost, and what a --where that keeps a tenth saves."""

import os
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Bench, Contestant, files_in

KEEPS_ALL = "language = 'en' AND meta.score >= 0 AND length(text) > 0"
KEEPS_A_TENTH = "language = 'en' AND meta.score >= 9 AND length(text) > 0"


def annotate(paths: list[Path], folder: Path) -> None:
    """Write the corpus with a language and with scores from 0 to 9 in turn, as JSON Lines and as Parquet."""
    for kind in ("jsonl", "parquet"):
        (folder / kind).mkdir()
    for number, path in enumerate(paths):
        records = msgspec.json.Decoder().decode_lines(path.read_bytes())
        records = [each | {"language": "en", "meta": {"score": row % 10 + 0.5}} for row, each in enumerate(records)]
        (folder / f"jsonl/{number:04}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(records))
        pq.write_table(pa.Table.from_pylist(records), folder / f"parquet/{number:04}.parquet")


def run(bench: Bench) -> None:
    annotate(files_in(bench.main_corpus), bench.scratch)
    (bench.scratch / "unchanged.py").write_text('def text(record):\n    return record["text"]\n')
    for kind, title in (("jsonl", "JSON Lines"), ("parquet", "Parquet")):
        inputs = [bench.scratch / kind]
        contestants = {
            "No filter": bench.build(inputs),
            "--where keeps every row": bench.build(inputs, "--where", KEEPS_ALL),
            "--where keeps a tenth": bench.build(inputs, "--where", KEEPS_A_TENTH),
        }
        if kind == "jsonl":
            path = os.pathsep.join(filter(None, [str(bench.scratch), os.environ.get("PYTHONPATH")]))
            applying = bench.build(inputs, "--apply", "python:unchanged:text").command
            contestants["--apply changes nothing"] = Contestant(["env", f"PYTHONPATH={path}", *applying], inputs)
            contestants["Two kept fields"] = bench.build(inputs, "--keep-field=id", "--keep-field=meta.score")
        plain, every, tenth, *_ = bench.compare(f"Choosing rows of {title}", contestants).values()
        print(
            f"\nKeeping every row costs {every.wall / plain.wall - 1:.0%} (the target is at most 10%), and keeping a "
            f"tenth is {plain.wall / tenth.wall:.1f} times as fast (at least 2)."
        )
