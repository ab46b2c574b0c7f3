"""The same build on the local runner, DirectRunner and Prism.

If TOKENMILL_BASELINE is the path of another installation's `tokenmill`, only the two local runners race. This one then
keeps near copies and uses the reference engine, as release 0.1 does.
Prism needs Linux, with `unshare`.
"""

import os
import subprocess

from harness import HERE, Bench


def run(bench: Bench) -> None:
    if other := os.environ.get("TOKENMILL_BASELINE"):
        baseline = bench.build(bench.main_corpus)
        local = bench.build(bench.main_corpus, "--near-copies=keep", "--engine=reference")
        baseline.command = [other, *baseline.command[1:]]
        bench.compare("The local runner beside the baseline's", {"baseline": baseline, "local": local})
        return
    contestants = {
        name: bench.build(bench.main_corpus, f"--runner={name}") for name in ("local", "DirectRunner", "prism")
    }
    subprocess.run([HERE.parent / "scripts" / "prism" / "setup"], check=True)
    bench.compare("The runners that need neither Java nor a cloud.", contestants)
