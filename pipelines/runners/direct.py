"""DirectRunner: Beam's own Python engine, in this process."""

from apache_beam.options.pipeline_options import PipelineOptions

from tokenmill.pipelines.runners import Construct, Runner
from tokenmill.pipelines.runners.beam_options import COMMON_OPTIONS, check_spelling, run_pipeline


def check(runner: Runner) -> None:
    """Refuse unknown options."""
    check_spelling(runner)


def run(construct: Construct, runner: Runner, weight: int) -> None:
    """Run the job on FnApiRunner. Given the name DirectRunner, Beam would first try to download Prism."""
    run_pipeline(construct, "FnApiRunner", PipelineOptions([*COMMON_OPTIONS, *runner.beam_options]))
