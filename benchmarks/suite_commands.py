"""verify beside the build, the largest documents, and the commands that should answer at once."""

from itertools import islice

from harness import BIN, Bench, Contestant, files_in, measure, print_table


def run(bench: Bench) -> None:
    built, ten = bench.scratch / "built", bench.scratch / "ten.jsonl"
    measure(bench.build(bench.main_corpus, out=built).command)
    bench.compare(
        "Whole commands",
        {
            "build": bench.build(bench.main_corpus),
            "verify": Contestant([BIN / "tokenmill", "verify", built], [built]),
            "build, documents of up to 24 MB": bench.build([bench.corpus / "huge"]),
        },
    )
    with open(files_in(bench.main_corpus)[0], "rb") as file:
        ten.write_bytes(b"".join(islice(file, 10)))
    quick = {
        "build of ten documents": bench.build([ten]),
        "--help": Contestant([BIN / "tokenmill", "--help"], []),
        "info": Contestant([BIN / "tokenmill", "info", built], []),
        "refresh, nothing changed": Contestant([BIN / "tokenmill", "refresh", built], []),
    }
    results = bench.race(quick, 2 * bench.repeats + 1)
    print_table("Start-up", ("Command", "Seconds"), [(name, f"{each.wall:.2f}") for name, each in results.items()])
