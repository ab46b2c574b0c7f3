"""What a refresh costs beside a build of the new file alone, and what deduplicating and shuffling add."""

import os
import shutil

from harness import BIN, Bench, Contestant, files_in, measure, print_table

from tokenmill.reader import Dataset


def run(bench: Bench) -> None:
    weekly, built = bench.scratch / "weekly", bench.scratch / "built"
    weekly.mkdir()
    (weekly / "0.jsonl").write_text('{"text": "The first week."}\n')
    measure(bench.build([*bench.main_corpus, weekly], out=built).command)
    new = weekly / "1.jsonl"
    new.write_bytes(files_in(bench.main_corpus)[0].read_bytes().replace(b'"text": "', b'"text": "New: '))

    def restore() -> None:
        shutil.copytree(built, bench.out, copy_function=os.link)

    refresh = Contestant([BIN / "tokenmill", "refresh", bench.out], [new], restore)
    bench.compare("Adding one file", {"build of the file alone": bench.build([new]), "refresh": refresh})
    shutil.rmtree(built)

    shuffled = bench.build(bench.main_corpus, "--dedup", "--shuffle-seed", 0)
    bench.compare("Deduplicating and shuffling", {"build": bench.build(bench.main_corpus), "with both": shuffled})
    train = Dataset.open(bench.out)["train"].entry
    rows = [
        (
            name,
            f"{part.documents:,}",
            *(f"{getattr(part.sources['prose'], unit) / getattr(part, unit):.1%}" for unit in _UNITS),
        )
        for name, part in (("all", train), *enumerate(train.shards))
    ]
    print_table("The share of prose after a shuffle", ("Shard", "Documents", *(f"Of {unit}" for unit in _UNITS)), rows)


_UNITS = ("documents", "tokens")
