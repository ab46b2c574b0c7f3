"""Any other Beam runner, and Spark or Prism behind the user's own job server, with Beam's defaults."""

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners import create_runner

from tokenmill.pipelines.runners import Construct, Runner
from tokenmill.pipelines.runners.beam_options import COMMON_OPTIONS, JOB_SERVER_TIMEOUT, run_pipeline
from tokenmill.pipelines.runners.settings import OWN_RUNNERS
from tokenmill.schemas.errors import JobError, UsageError, suggestion

# Without a job server of the user's own, these classes of Beam's start a Prism that is open to the network.
_STARTS_PRISM = {"PrismRunner", "SwitchingDirectRunner", "InteractiveRunner"}


def check(runner: Runner) -> None:
    """Refuse a name that Beam does not know, and a runner that would start Prism unconfined."""
    try:
        beam_runner = create_runner(runner.name)
    except (ValueError, ImportError, AttributeError) as error:
        hint = suggestion(runner.name, (*OWN_RUNNERS, "flink")) or f" Beam says: {error}"
        raise UsageError(f'there is no runner "{runner.name}".{hint}') from None
    classes = {each.__name__ for each in type(beam_runner).__mro__}
    has_own_server = "PrismRunner" in classes and runner.option("job_endpoint")
    if classes & _STARTS_PRISM and not has_own_server:
        raise UsageError(
            f"{runner.name} would start a Prism server that runs the code of anyone on the network. Give --runner "
            "prism, which confines it, or --runner DirectRunner."
        )


def run(construct: Construct, runner: Runner, weight: int) -> None:
    """Submit the job and wait for it. An interrupt cancels it."""
    options = PipelineOptions([*COMMON_OPTIONS, JOB_SERVER_TIMEOUT, *runner.beam_options])
    result = run_pipeline(construct, runner.name, options)
    try:
        state = result.wait_until_finish()
    except KeyboardInterrupt:
        result.cancel()
        raise
    if state != "DONE":
        raise JobError(f"the job ended in the state {state}. Run the same command again to resume.")
