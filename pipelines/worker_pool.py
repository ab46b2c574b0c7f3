"""Worker processes for the local runner.

Beam's own each import everything anew, and when one is killed the job hangs. Here one template process does the
imports while the launcher does its own, and forks the workers. It reports any that dies, and when the launcher
goes, however it goes, the template sees its pipe close and ends them all.
"""

import gc
import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, Self

WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "no_grpc_proxy": "127.0.0.1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
    # Each batch needs the same large buffers. Giving them back between batches costs a page fault every 4 KB.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 28),
    "MALLOC_ARENA_MAX": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


class WorkerPool:
    """The launcher's end."""

    def __enter__(self) -> Self:
        self.events: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        """Failures, as text. The job's own thread adds None when it is done."""
        self._log = tempfile.TemporaryFile()
        commands, self._commands = os.pipe()
        failures, failures_end = os.pipe()
        replies, replies_end = os.pipe()
        self._process = subprocess.Popen(
            # -P and the launcher's own path keep a stray module in the current folder from replacing a library.
            [sys.executable, "-P", __file__, str(commands), str(replies_end), str(failures_end)],
            env=WORKER_ENVIRONMENT | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=(commands, replies_end, failures_end),
            start_new_session=True,
        )
        for end in (commands, replies_end, failures_end):
            os.close(end)
        self._replies = Connection(replies, writable=False)
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        for task in (self._send, self._await_exit, lambda: self._await_failure(failures)):
            threading.Thread(target=task, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._outbox.put(b"")
        self._replies.close()
        self._log.close()

    def prepare(self, function: Callable[..., object], *arguments: object) -> None:
        """Call a function in the template, for every worker to inherit its effect. `result` must follow."""
        self._outbox.put(pickle.dumps((function, arguments)))

    def result(self) -> Any:
        """What that function returned, or None if it failed."""
        with suppress(EOFError):
            return self._replies.recv()
        return None

    def start_worker(self, address: str, worker_id: str) -> None:
        self._outbox.put(pickle.dumps((None, (address, worker_id))))

    def _send(self) -> None:
        # The template reads nothing while it imports, and the launcher has better to do than wait.
        with suppress(OSError), Connection(self._commands, readable=False) as commands:
            while message := self._outbox.get():
                commands.send_bytes(message)

    def _await_exit(self) -> None:
        ending = _ending(self._process.wait())
        with suppress(OSError, ValueError):
            self._log.seek(0)
            last_line = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
            self.events.put(" ".join([f"the workers' parent process {ending}.", *last_line]))

    def _await_failure(self, failures: int) -> None:
        with open(failures, errors="replace") as lines:
            if line := lines.readline():
                self.events.put(line.replace("\0", "\n"))


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by {signal.Signals(-code).name}" + (", perhaps for lack of memory" if code == -9 else "")


class _Report(logging.Handler):
    """Beam tells the launcher of a worker's exception only when the others have finished their share."""

    def __init__(self, failures: int) -> None:
        super().__init__(logging.ERROR)
        self._failures = failures

    def send(self, text: str) -> None:
        os.write(self._failures, text.strip().replace("\n", "\0").encode(errors="replace") + b"\n")

    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith("Error processing instruction"):
            self.send(record.getMessage()[-4000:])


def _work(report: _Report, address: str, worker_id: str) -> None:
    from apache_beam.runners.portability.fn_api_runner import worker_handlers
    from apache_beam.runners.worker.sdk_worker import SdkHarness

    logging.getLogger().addHandler(report)
    capabilities = worker_handlers.FNAPI_RUNNER_CAPABILITIES
    SdkHarness(address, worker_id=worker_id, state_cache_size=100 << 20, runner_capabilities=capabilities).run()


def _call(function: Callable[..., object], arguments: tuple[object, ...]) -> object:
    with suppress(Exception):  # The launcher then does the same, and reports the failure.
        return function(*arguments)
    return None


@cache
def _import_stages() -> None:
    from tokenmill.pipelines import overheads

    overheads.import_beam()
    import tokenmill.pipelines.graph  # noqa: F401


def _fork(report: _Report, address: str, worker_id: str) -> int:
    _import_stages()
    gc.freeze()
    if pid := os.fork():
        return pid
    try:
        gc.enable()
        _work(report, address, worker_id)
        os._exit(0)
    finally:
        os._exit(1)


def _template(commands: Connection, replies: Connection, report: _Report) -> None:
    gc.disable()
    from tokenmill.pipelines import overheads

    overheads.import_arrow()
    workers = set()
    while True:
        # A launcher that has sent a command is waiting for it, so that goes before these imports.
        if not commands.poll():
            _import_stages()
        if commands.poll(0.1):
            function, arguments = commands.recv()
            if function:
                replies.send(_call(function, arguments))
            else:
                workers.add(_fork(report, *arguments))
        for pid in list(workers):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                workers.remove(pid)
            if status:
                report.send(f"worker process {pid} {_ending(os.waitstatus_to_exitcode(status))}.")


if __name__ == "__main__":
    with suppress(EOFError, OSError):
        ends = list(map(int, sys.argv[1:]))
        _template(Connection(ends[0], writable=False), Connection(ends[1], readable=False), _Report(ends[2]))
    os.killpg(0, signal.SIGKILL)
