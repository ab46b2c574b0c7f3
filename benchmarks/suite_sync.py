"""What syncing costs: a default build, and the same with fsync made to do nothing."""

import subprocess

from harness import Bench, Contestant

_NO_SYNC = "int fsync(int descriptor) { return 0; } int posix_fadvise64() { return 0; }"


def run(bench: Bench) -> None:
    library = bench.scratch / "no_sync.so"
    subprocess.run(["cc", "-shared", "-x", "c", "-o", library, "-"], input=_NO_SYNC, text=True, check=True)
    synced = bench.build(bench.main_corpus)
    unsynced = Contestant(["env", f"LD_PRELOAD={library}", *synced.command], synced.inputs)
    bench.compare("The cost of syncing", {"Without syncing": unsynced, "tokenmill": synced})
