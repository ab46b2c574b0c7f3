"""Every runner but the local one. Spark and Dataflow get working defaults, and the others Beam's own."""

from collections.abc import Callable, Iterable
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners import create_runner

from tokenmill.pipelines import dataflow, spark
from tokenmill.pipelines.local import COMMON_OPTIONS
from tokenmill.pipelines.runners import Runner
from tokenmill.schemas.errors import JobError, UsageError, suggestion

# Beam's limit for a call to a job server also ends the status stream of a healthy job, by default after 300 s.
_JOB_SERVER_TIMEOUT = f"--job_server_timeout={30 * 24 * 3600}"


def check_runner(runner: Runner) -> None:
    """Refuse what cannot work, before anything is written."""
    if runner.name == "local":
        _check_spelling(runner, ())
    elif runner.name == "dataflow":
        dataflow.check_installed()
        _check_spelling(runner, ())
    elif _submits_to_spark(runner):
        _check_spelling(runner, spark.OWN_OPTIONS)
        spark.configuration(runner, 1, 0)
        spark.Installation.find(runner)
    else:
        try:
            create_runner(runner.name)
        except (ValueError, ImportError, AttributeError) as error:
            hint = suggestion(runner.name, ("local", "spark", "dataflow", "prism", "flink")) or f" Beam says: {error}"
            raise UsageError(f'there is no runner "{runner.name}".{hint}') from None


def run_remotely(construct: Callable[[Any], object], runner: Runner, workers: int, weight: int = 0) -> str | None:
    """Run a job of about `weight` bytes, and return its id if the runner gives one."""
    if runner.name == "dataflow":
        return dataflow.run(construct, runner)
    if _submits_to_spark(runner):
        spark.run(construct, runner, workers, weight)
        return None
    options = PipelineOptions([*COMMON_OPTIONS, _JOB_SERVER_TIMEOUT, *runner.beam_options])
    pipeline = beam.Pipeline(runner.name, options)
    construct(pipeline)
    result = pipeline.run(test_runner_api=False)
    try:
        state = result.wait_until_finish()
    except KeyboardInterrupt:
        result.cancel()
        raise
    if state != "DONE":
        raise JobError(f"the job ended in the state {state}. Run the same command again to resume.")
    return None


def unknown_options(words: Iterable[str]) -> set[str]:
    options = PipelineOptions(list(words))
    return set(options.get_all_options(retain_unknown_options=True)) - set(options.get_all_options())


def _submits_to_spark(runner: Runner) -> bool:
    """With a job server or a worker pool of the user's own, Beam's runner does the work."""
    return (
        runner.name == "spark" and not runner.option("job_endpoint") and runner.option("environment_type") != "LOOPBACK"
    )


def _check_spelling(runner: Runner, own: Iterable[str]) -> None:
    """Beam ignores an option that it does not know, and a misspelt master would mean a run on this machine."""
    for name in sorted(unknown_options(runner.beam_options) - set(own))[:1]:
        known = [*PipelineOptions([]).get_all_options(), *own]
        raise UsageError(f"--runner {runner.name} has no option --{name}.{suggestion(name, known)}")
