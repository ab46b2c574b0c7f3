"""What syncing costs: a default build, the same with fsync made to do nothing, and that followed by `sync`."""

import shlex
import subprocess

from harness import Bench, Contestant

_NO_SYNC = "int fsync(int descriptor) { return 0; } int posix_fadvise64() { return 0; }"


def run(bench: Bench) -> None:
    library = bench.scratch / "no_sync.so"
    subprocess.run(["cc", "-shared", "-x", "c", "-o", library, "-"], input=_NO_SYNC, text=True, check=True)
    synced = bench.build(bench.main_corpus)
    unsynced = ["env", f"LD_PRELOAD={library}", *map(str, synced.command)]
    bench.compare(
        "The cost of syncing",
        {
            "Without syncing": Contestant(unsynced, synced.inputs),
            "tokenmill": synced,
            "Without syncing, then `sync`": Contestant(["sh", "-c", f"{shlex.join(unsynced)} && sync"], synced.inputs),
        },
    )
