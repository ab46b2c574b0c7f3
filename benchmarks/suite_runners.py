"""The same build on the local runner, DirectRunner and Prism.

If TOKENMILL_BASELINE is the path of another installation's `tokenmill`, its local runner races too, and comes first.
Prism listens on every interface, so it runs in a network namespace. That needs Linux, with `unshare` and `ip`.
"""

import os
import subprocess

from harness import HERE, Bench

ISOLATED = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def run(bench: Bench) -> None:
    subprocess.run([HERE.parent / "scripts" / "prism" / "setup"], check=True)
    contestants = {}
    if other := os.environ.get("TOKENMILL_BASELINE"):
        baseline = contestants["local, of the baseline"] = bench.build(bench.main_corpus)
        baseline.command = [other, *baseline.command[1:]]
    for name in ("local", "DirectRunner", "prism"):
        contestants[name] = bench.build(bench.main_corpus, f"--runner={name}")
    contestants["prism"].command = [*ISOLATED, *contestants["prism"].command]
    bench.compare("The runners that need neither Java nor a cloud.", contestants)
