"""Dataflow: Beam's own runner, with this installation of tokenmill staged for the workers."""

import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.dataflow.dataflow_runner import DataflowRuntimeException

from tokenmill.pipelines.runners import Construct, Runner
from tokenmill.pipelines.runners.beam_options import COMMON_OPTIONS, check_spelling
from tokenmill.pipelines.runners.worker_wheel import worker_wheel
from tokenmill.schemas.errors import JobError, UsageError, recovered


def check(runner: Runner) -> None:
    """Refuse unknown options, and a Beam without its Google Cloud libraries."""
    try:
        import apache_beam.runners.dataflow.internal.apiclient  # noqa: F401
    except ImportError:
        raise UsageError(
            '--runner dataflow needs Beam\'s Google Cloud libraries: pip install ".[dataflow]" in a clone of tokenmill.'
        ) from None
    check_spelling(runner)


def options(runner: Runner, wheel: str) -> list[str]:
    """The defaults, and after them the user's options, which so win."""
    name = f"tokenmill-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:6]}"
    defaults = [f"--job_name={name}", f"--extra_package={wheel}", "--sdk_location=container"]
    # Without a cache, every bundle would fetch the held-out texts and the prefix sums again.
    defaults.append("--max_cache_memory_usage_mb=256")
    if runner.workers:
        defaults += [f"--num_workers={runner.workers}", f"--max_num_workers={runner.workers}"]
    return [*COMMON_OPTIONS, *defaults, *runner.beam_options]


def run(construct: Construct, runner: Runner, weight: int) -> str | None:
    """Submit the job and, unless told otherwise, wait for it. Returns its id, or None if no job was started."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            pipeline = beam.Pipeline("DataflowRunner", PipelineOptions(options(runner, worker_wheel(Path(folder)))))
        except ValueError as error:
            raise UsageError(" ".join(str(error).split())) from None
        construct(pipeline)
        result = pipeline.run(test_runner_api=False)
    if not getattr(result, "has_job", False):  # A dry run, or a template.
        return None
    job_id: str = result.job_id()
    if runner.wait:
        _wait(result, job_id)
    return job_id


def _wait(result: Any, job_id: str) -> None:
    print(f"note: waiting for Dataflow job {job_id}. Interrupting this cancels it.", file=sys.stderr)
    said = ""
    try:
        result.wait_until_finish()
    except DataflowRuntimeException as error:
        said = str(error).partition("Error:\n")[2].strip().removesuffix("None")
    except BaseException:
        # The launcher now removes the plan. A job left running would be billed until it failed for the lack of it.
        with suppress(Exception):
            result.cancel()
        raise
    if (state := result.state) != "DONE":
        cause = "".join(f": {line[:1000].rstrip('.')}" for line in said.splitlines()[-1:])
        ended = JobError(f"Dataflow job {job_id} ended in the state {state}{cause}. The same command resumes.")
        raise (recovered(said) or ended) from RuntimeError(said)
