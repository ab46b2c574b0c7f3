"""The local runner: Beam's Python engine plans the stages, and a WorkerPool runs them."""

from tokenmill.pipelines.runners import Construct, Runner
from tokenmill.pipelines.runners.beam_options import COMMON_OPTIONS, check_spelling, run_pipeline
from tokenmill.pipelines.runners.beam_subclasses import CachedOptions, PoolRunner
from tokenmill.pipelines.runners.worker_pool import WorkerPool
from tokenmill.schemas.errors import UsageError


def check(runner: Runner) -> None:
    """Refuse unknown options, and those that would start Beam's own workers."""
    check_spelling(runner)
    for name in ("direct_running_mode", "direct_num_workers"):
        if runner.option(name) is not None:
            raise UsageError(f"--{name} means nothing to the local runner. Give --workers, or --runner DirectRunner.")


def run(construct: Construct, runner: Runner, weight: int, pool: WorkerPool | None = None) -> None:
    """Run the job on the workers of `pool`, or without one in this process."""
    run_pipeline(construct, PoolRunner(pool), CachedOptions([*COMMON_OPTIONS, *runner.beam_options]))
