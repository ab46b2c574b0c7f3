"""What a Dataflow Flex Template runs at each launch: a refresh, from the sources as they are at that moment.

The template's launcher passes --template_location, and submits the job that it then finds there.
"""

import argparse
import sys
from collections.abc import Sequence

import apache_beam as beam

from tokenmill.pipelines.jobs.refresh import refresh
from tokenmill.pipelines.runners import Runner
from tokenmill.pipelines.runners.beam_options import unknown_options
from tokenmill.pipelines.runners.launcher import Launcher
from tokenmill.schemas.errors import TokenmillError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--dataset", required=True)
    parser.add_argument("--max_removed", type=float, default=5)
    parser.add_argument("--allow_code", default="")
    parser.add_argument("--runner")
    arguments, options = parser.parse_known_args(argv)
    if not 0 <= arguments.max_removed <= 100:
        parser.error(f"max_removed is a percentage from 0 to 100, not {arguments.max_removed}")
    # The service may pass options that are newer than this Beam, which ignores them too.
    unknown = unknown_options(options)
    options = [word for word in options if word.removeprefix("--").partition("=")[0] not in unknown]
    try:
        runner = Runner(name="dataflow", beam_options=options, wait=False)
        modules = arguments.allow_code.replace(",", " ").split()
        outcome = refresh(arguments.dataset, runner, max_removed=arguments.max_removed, allow_code=modules)
        if outcome.status == "unchanged" and not outcome.is_exporting:
            # A launch that leaves no job behind counts as failed.
            with Launcher(runner, 0) as engine:
                engine.run(lambda pipeline: pipeline | "Up to date" >> beam.Create([outcome.root]) | beam.Map(print))
    except TokenmillError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(*(f"note: {note}" for note in outcome.notes), sep="\n", file=sys.stderr)
    counts = ", ".join(f"{len(getattr(outcome, how)):,} {how}" for how in ("added", "changed", "removed"))
    print(f"{outcome.root}: input files {counts}")
    return 0
