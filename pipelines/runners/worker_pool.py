"""The local runner's worker processes. They talk to the launcher over socket pairs, so nothing listens on a port.

One fork server loads the tokenizer and imports Beam while the launcher imports Beam too, and then forks the workers,
which so share its memory. It ends them all as soon as one of them or the launcher ends, whatever the cause.
"""

import gc
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from tokenmill.schemas.errors import JobError
from tokenmill.schemas.threads import THREAD_LIMITS

WORKER_ENVIRONMENT = {
    **THREAD_LIMITS,
    "no_grpc_proxy": "127.0.0.1,localhost",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
    # Each batch needs the same large buffers. Giving them back between batches costs a page fault every 4 KB.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 28),
    "MALLOC_ARENA_MAX": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}
"""Variables for the workers of every runner that tokenmill starts itself."""

# Imports make millions of objects that live for ever, so collecting garbage meanwhile only takes time.
_FORK_SERVER = f"import gc; gc.disable(); from {__name__} import serve; serve()"


class WorkerPool:
    """The launcher's handle on `size` workers. Call `start` once, then `run` any number of times, then `close`."""

    def __init__(self, size: int) -> None:
        self.size = size
        ours, theirs = zip(*(Pipe() for _ in range(size + 1)), strict=True)
        self._server, *self._workers = ours
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._thread = ThreadPoolExecutor(1)
        self.started = False
        descriptors = [end.fileno() for end in theirs]
        self._process = subprocess.Popen(
            # -P and the launcher's own path keep a stray module in the current folder from replacing a library.
            [sys.executable, "-P", "-c", _FORK_SERVER, *map(str, descriptors)],
            env=WORKER_ENVIRONMENT | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=descriptors,
            start_new_session=True,
        )
        for end in theirs:
            end.close()

    def start(self, preload: Callable[[], object] | None = None, modules: Sequence[str] = ()) -> Future[Any]:
        """Have the fork server call `preload`, and then fork the workers, which inherit what it loaded.

        Returns a future with the result of `preload`, or with None if it raised. Once that result is sent, the fork
        server calls `warm_up` in each of the `modules`, and the launcher need not wait for this.
        """

        def exchange() -> object:
            with self._reporting_death():
                self._server.send((preload, modules))
                return self._server.recv()

        self.started = True
        self._preloaded = self._thread.submit(exchange)
        return self._preloaded

    def run(self, task: Callable[[Callable[..., Any]], None], service: object, workers: int) -> None:
        """Run `task(call)` once on each of at most `workers` workers, and wait for them.

        In a worker, `call(method, *arguments)` returns the result of that method of `service`, which stays here.
        Raises a RuntimeError with the traceback of the first task that fails, or a JobError if a process dies.
        """
        self._preloaded.result()
        busy = self._workers[:workers]
        with self._reporting_death():
            for worker in busy:
                worker.send(task)
            while busy:
                ready = wait([self._server, *busy])
                if self._server in ready:
                    raise EOFError
                for worker in [worker for worker in busy if worker in ready]:
                    match worker.recv():
                        case (method, arguments):
                            worker.send(getattr(service, method)(*arguments))
                        case None:
                            busy.remove(worker)
                        case failure:
                            raise RuntimeError(failure)

    def close(self) -> None:
        """End all the pool's processes."""
        end_group(self._process)
        self._thread.shutdown()
        for each in (self._server, *self._workers, self._log):
            each.close()

    @contextmanager
    def _reporting_death(self) -> Iterator[None]:
        """Turn a closed connection into a JobError that says which process ended, and how."""
        try:
            yield
        except (EOFError, OSError):
            try:
                cause = self._server.recv()
            except (EOFError, OSError):
                ending = _ending(self._process.wait())
                self._log.seek(0)
                last_line = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
                cause = " ".join([f"the workers' parent process {ending}.", *last_line])
            raise JobError(f"{cause} Run the same command again to resume.") from None


def end_group(leader: subprocess.Popen[bytes]) -> None:
    """Kill a process that has a session of its own, and all that it started."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, perhaps for lack of memory"
    return f"was killed by {signal.Signals(-code).name}"


def serve() -> None:
    """Be the fork server. The arguments are the descriptors of its own connection and of each worker's."""
    launcher, *connections = (Connection(int(word)) for word in sys.argv[1:])
    preload, modules = launcher.recv()
    result = None
    if preload:
        with suppress(Exception):  # The launcher then makes the same call, and reports the failure.
            result = preload()
    launcher.send(result)
    for module in ("graph", "runners.beam_subclasses"):
        importlib.import_module(f"tokenmill.pipelines.{module}")
    for module in modules:
        importlib.import_module(module).warm_up()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the launcher ignores it, os.wait would miss a death.
    workers = [_fork(connection, launcher) for connection in connections]

    def end_with_launcher() -> None:
        wait([launcher])  # The launcher sends nothing more, so this returns when it closes the connection.
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_launcher).start()
    pid = 0
    while pid not in workers:
        pid, status = os.wait()
    launcher.send(f"worker process {pid} {_ending(os.waitstatus_to_exitcode(status))}.")
    os.killpg(0, signal.SIGKILL)


def _fork(connection: Connection, servers_connection: Connection) -> int:
    """Start a worker, and return its id. It answers each task with None, or with the traceback of its failure."""
    if pid := os.fork():
        return pid

    def call(method: str, *arguments: object) -> Any:
        connection.send((method, arguments))
        return connection.recv()

    try:
        servers_connection.close()  # Otherwise the launcher would not see the fork server die.
        while task := connection.recv():
            try:
                connection.send(task(call))
            except Exception:
                connection.send(traceback.format_exc())
    finally:
        os._exit(1)
