"""Running one job, and watching it."""

import importlib
import logging
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self, TypeVar

from tokenmill.pipelines import overheads
from tokenmill.pipelines.runners import Runner
from tokenmill.pipelines.worker_pool import WorkerPool
from tokenmill.schemas.errors import JobError, StorageError, TokenmillError, recovered
from tokenmill.storage import urls
from tokenmill.storage.workspace import HEARTBEAT_SECONDS, Workspace
from tokenmill.tokenization.finding import TokenizerFiles

T = TypeVar("T")
Construct = Callable[[Any], object]
"""Adds a job's stages to a Beam pipeline."""
Watcher = Callable[[int, int, dict[str, int]], None]
"""Called now and then with the input bytes done, their total, and all counts of work done."""


class Engine:
    """A runner made ready for one job of about `weight` bytes. Leaving it ends every process that it started."""

    def __init__(self, runner: Runner, weight: int) -> None:
        self.runner, self._workers, self._weight = runner, runner.processes(weight), weight
        self._stack = ExitStack()
        self._pool: WorkerPool | None = None

    def __enter__(self) -> Self:
        if self.runner.name != "local" or self.runner.beam_options:
            from tokenmill.pipelines.remote import check_runner

            check_runner(self.runner)
        if self.runner.name == "local" and self._workers > 1:
            self._pool = self._stack.enter_context(WorkerPool())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def load(self, tokenizer: TokenizerFiles, function: Callable[..., T], *arguments: object) -> T:
        """Call a function that loads a tokenizer. Local workers inherit it, unless it cannot cross a fork."""
        result: T | None = None
        if self._pool and tokenizer.kind not in ("tokenmonster", "python"):
            self._pool.prepare(function, tokenizer, *arguments)
            self._import_beam()
            importlib.import_module("tokenmill.pipelines.graph")
            result = self._pool.result()
        return result or function(tokenizer, *arguments)

    def _import_beam(self) -> None:
        if self.runner.name == "local" and self.runner.owns_process:
            overheads.import_beam()
        else:
            overheads.import_beam_quietly()

    def run(self, construct: Construct) -> str | None:
        """Run the job, and return its id if the runner gives one."""
        self._import_beam()
        try:
            if self.runner.name == "local":
                from tokenmill.pipelines.local import run_locally

                run_locally(construct, self.runner.beam_options, self._pool, self._workers)
                return None
            from tokenmill.pipelines.remote import run_remotely

            return run_remotely(construct, self.runner, self._workers, self._weight)
        except Exception as error:
            text = "".join(traceback.format_exception(error))
            logging.getLogger("tokenmill").debug("The job failed.", exc_info=True)
            if isinstance(error, TokenmillError) and "[while running" not in str(error):
                raise
            cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
            raise recovered(text) or JobError(f"the job failed: {cause[0][:1000]}") from error


@contextmanager
def watching(workspace: Workspace, total: int, watcher: Watcher | None) -> Iterator[None]:
    """Keep the launcher's heartbeat fresh, and pass the workers' progress on."""
    stopped = threading.Event()

    def watch() -> None:
        reported: Counter[str] = Counter()
        while not stopped.wait(0.25 if urls.is_local(workspace.root) and watcher else HEARTBEAT_SECONDS / 2):
            with suppress(StorageError):
                workspace.beat()
                done = workspace.progress()
                # The commit clears the counts with the rest of the workspace.
                if watcher and done >= reported:
                    reported = done
                    watcher(min(done["input_bytes"] + done["reused_bytes"], total), total, done)

    workspace.beat()
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
