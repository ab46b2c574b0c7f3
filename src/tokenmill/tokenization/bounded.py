"""Calls a function in a helper process that has a limit on its memory and its CPU time.

A chat template or a `where` expression may come from a stranger, and a short one can ask for any amount of either.
The operating system enforces the limits, so they hold inside any library, and the caller's process is never limited.
A helper serves one call at a time. It is kept for the next call, and ends when none has come for a few seconds.
"""

import atexit
import mmap
import os
import pickle
import resource
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from tokenmill.schemas.errors import JobError
from tokenmill.schemas.threads import THREAD_LIMITS

T = TypeVar("T")

MOST_SECONDS: float = 10
MOST_BYTES = 1_000_000_000
BYTES_FOR_EACH_INPUT_BYTE = 32
"""A call may use this much more memory for each byte of its arguments."""

_IDLE_SECONDS = 5
_STEP = struct.Struct("q")
# Arrow's own allocator reserves a gigabyte at once, and its thread for each core has a stack. Both would count as used.
_ENVIRONMENT = THREAD_LIMITS | {"ARROW_DEFAULT_MEMORY_POOL": "system", "OMP_NUM_THREADS": "1"}
_PROGRAM = "from tokenmill.tokenization.bounded import serve; serve()"


class OverLimit(Exception):
    """A call passed a limit. The message, such as "needs more than…", follows the name of what was evaluated."""

    def __init__(self, message: str, step: int | None) -> None:
        super().__init__(message)
        self.step = step
        """The last number that the function gave to `begin_step`."""


def call(function: Callable[..., T], *arguments: Any, more_seconds: float = 0) -> T:
    """Return `function(*arguments)`, or raise what that raises. All of these must be picklable.

    Args:
        function: A function at the top level of a module.
        arguments: Its arguments.
        more_seconds: The CPU time that it may take beyond MOST_SECONDS.

    Raises:
        OverLimit: The function needed too much memory or time.
    """
    helper = _pool.take()
    try:
        result, error = helper.call(function, arguments, MOST_SECONDS + more_seconds)
    except BaseException:
        helper.stop()
        raise
    _pool.give_back(helper)
    if error is not None:
        raise error
    value: T = result
    return value


def begin_step(number: int) -> None:
    """Start the time limit anew, and note which step, such as a row, a failure belongs to. Only a helper acts on it."""
    if _server is not None:
        _server.begin_step(number)


class _Helper:
    """The caller's end of a helper process."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        # The number of the current step lies in shared memory, where it outlasts a helper that is killed.
        with theirs, tempfile.TemporaryFile() as shared:
            shared.truncate(_STEP.size)
            self._step = mmap.mmap(shared.fileno(), _STEP.size)
            descriptors = (theirs.fileno(), shared.fileno())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, descriptors)],
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=descriptors,
            )

    def call(self, function: Callable[..., Any], arguments: object, seconds: float) -> tuple[Any, Exception | None]:
        """Return the function's result and its exception, of which one is None."""
        request = pickle.dumps((function, arguments), protocol=5)
        memory = MOST_BYTES + BYTES_FOR_EACH_INPUT_BYTE * len(request)
        _STEP.pack_into(self._step, 0, -1)
        try:
            self._connection.send((seconds, memory))
            self._connection.send_bytes(request)
            answer: tuple[Any, Exception | None] = self._connection.recv()
        except (EOFError, OSError):
            raise self._cause_of_death(seconds, memory) from None
        return answer

    def _cause_of_death(self, seconds: float, memory: int) -> Exception:
        status = self._process.wait()
        (number,) = _STEP.unpack(self._step)
        step = number if number >= 0 else None
        if status == -signal.SIGPROF:
            return OverLimit(f"needs more than the limit of {seconds:.0f} CPU-seconds", step)
        # A library that cannot allocate may abort, or use the null pointer that it was given.
        if -status in (signal.SIGUSR1, signal.SIGABRT, signal.SIGSEGV):
            return OverLimit(f"needs more than the limit of {memory / 1e9:.1f} GB of memory", step)
        return JobError(f"the process that evaluates --where and chat templates ended with status {status}.")

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._step.close()


class _Pool:
    """The idle helpers of one process, each with the timer that will stop it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[_Helper, threading.Timer] = {}
        self._inherited: list[_Helper] = []

    def take(self) -> _Helper:
        with self._lock:
            if self._idle:
                helper, timer = self._idle.popitem()
                timer.cancel()
                return helper
        return _Helper()

    def give_back(self, helper: _Helper) -> None:
        timer = threading.Timer(_IDLE_SECONDS, self._stop_if_idle, [helper])
        timer.daemon = True
        with self._lock:
            self._idle[helper] = timer
            timer.start()

    def _stop_if_idle(self, helper: _Helper) -> None:
        with self._lock:
            timer = self._idle.pop(helper, None)
        if timer is not None:
            timer.cancel()
            helper.stop()

    def stop_idle(self) -> None:
        for helper in list(self._idle):
            self._stop_if_idle(helper)

    def leave_to_parent(self) -> None:
        """A forked process starts helpers of its own, and neither uses nor stops those of its parent."""
        self._inherited += self._idle
        self._idle = {}
        self._lock = threading.Lock()


class _Server:
    """The helper's own end."""

    def __init__(self, connection: Connection, step: mmap.mmap) -> None:
        self._connection = connection
        self._step = step
        self._seconds = MOST_SECONDS

    def begin_step(self, number: int) -> None:
        _STEP.pack_into(self._step, 0, number)
        signal.setitimer(signal.ITIMER_PROF, self._seconds)

    def answer(self) -> None:
        """Wait for one call, and answer it. At either limit, the process ends by a signal."""
        self._seconds, memory = self._connection.recv()
        _limit_memory(memory)
        # Unpickling imports the function's module, which does not count as the function's time.
        function, arguments = pickle.loads(self._connection.recv_bytes())
        self.begin_step(-1)
        try:
            answer = pickle.dumps((function(*arguments), None), protocol=5)
        except MemoryError:
            signal.raise_signal(signal.SIGUSR1)
        except Exception as error:
            error.add_note(traceback.format_exc())
            answer = pickle.dumps((None, error))
        signal.setitimer(signal.ITIMER_PROF, 0)
        self._connection.send_bytes(answer)


def _limit_memory(size: int) -> None:
    if sys.platform == "linux":  # Only Linux counts mapped memory as data.
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (size if hard == resource.RLIM_INFINITY else min(size, hard), hard))


def serve() -> None:
    """Be a helper, until the caller's end of the connection closes."""
    global _server
    connection, shared = map(int, sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller gets a terminal's Ctrl-C too, and stops its helper.
    # A process inherits the signals that its parent ignores or blocks, and these two must end it.
    for number in (signal.SIGPROF, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _server = _Server(Connection(connection), mmap.mmap(shared, _STEP.size))
    try:
        while True:
            _server.answer()
    except (EOFError, ConnectionError):
        return


_server: _Server | None = None
_pool = _Pool()
stop_helpers = _pool.stop_idle
atexit.register(stop_helpers)
os.register_at_fork(after_in_child=_pool.leave_to_parent)
