"""Prism, Beam's portable runner for one machine. Each job gets a server of its own, which starts `tokenmill-worker`.

Prism listens on every interface, runs the jobs of anyone who connects, and has no option to change that. So the server
and its worker run in a network namespace of their own, which nothing else can reach. The launcher talks to the server
through a Unix socket in a private folder: see prism_relay.py.

Beam's PrismRunner is not used. It would download the server, leave it running and open to the network, replace the
handler of Ctrl-C, and run the workers as threads of the caller's process.
"""

import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import apache_beam as beam
import grpc
from apache_beam.runners.runner import PipelineState

from tokenmill.pipelines.runners import Construct, Runner
from tokenmill.pipelines.runners.beam_options import JOB_SERVER_TIMEOUT, check_spelling, with_worker_command
from tokenmill.pipelines.runners.settings import setup_file, setup_folder
from tokenmill.pipelines.runners.worker_pool import end_group
from tokenmill.schemas.errors import JobError, UsageError

_NEW_NAMESPACE = ("unshare", "--map-root-user", "--net")
# Every port is free in a new namespace.
_PORT = 8073
_POLL_SECONDS = 0.05
_DEATH_SECONDS = 1
_KILLED = "Prism or its Python worker was killed, perhaps for lack of memory. Run the same command again to resume."
# The time-out ends a server whose launcher was killed, once its job is over.
_SERVER_OPTIONS = (f"--job_port={_PORT}", "--serve_http=false", "--idle_shutdown_timeout=60s")
_log = logging.getLogger("tokenmill.prism")


def find_server(runner: Runner) -> Path:
    """Return the path of Prism's program, or raise a UsageError that says how to get it."""
    path = Path(runner.option("prism_location") or setup_folder("prism") / f"prism-{beam.__version__}")
    return setup_file("prism", path, "give --prism_location")


def check(runner: Runner) -> None:
    """Refuse options that cannot apply, a missing server, and a machine on which the server cannot be confined."""
    check_spelling(runner)
    for name in ("job_port", "job_endpoint", "artifact_endpoint"):
        if runner.option(name) is not None:
            raise UsageError(f"Prism runs in a network of its own, where --{name} means nothing. Leave it out.")
    if runner.option("environment_type") not in (None, "PROCESS"):
        raise UsageError("Prism runs in a network of its own, and starts its worker there. Remove --environment_type.")
    find_server(runner)
    _check_namespaces()


def _check_namespaces() -> None:
    try:
        subprocess.run([*_NEW_NAMESPACE, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.stderr.strip() if isinstance(error, subprocess.CalledProcessError) else str(error)
        raise UsageError(
            "Prism would run the code of anyone on the network, so it starts only in a network namespace of its own. "
            f"`{' '.join(_NEW_NAMESPACE)}` cannot make one here ({cause}). Use the local runner, or a Linux machine "
            "that allows user namespaces."
        ) from None


def run(construct: Construct, runner: Runner, weight: int) -> None:
    """Start a server, run the job on it, and end the server and its worker."""
    with tempfile.TemporaryDirectory(prefix="tokenmill-") as folder:
        socket = Path(folder, "prism")
        endpoints = [f"--job_endpoint=unix:{socket}", f"--artifact_endpoint=unix:{socket}"]
        pipeline = beam.Pipeline("PortableRunner", with_worker_command(runner, [JOB_SERVER_TIMEOUT, *endpoints]))
        construct(pipeline)
        with _confined_server(find_server(runner), socket) as server:
            _run_on(server, pipeline)


@contextmanager
def _confined_server(program: Path, socket: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start Prism in a new network namespace, and wait until the socket leads to it."""
    relay = [sys.executable, "-I", str(Path(__file__).with_name("prism_relay.py")), str(socket), str(_PORT)]
    command = [*_NEW_NAMESPACE, *relay, str(program), *_SERVER_OPTIONS]
    output = None if _log.isEnabledFor(logging.INFO) else subprocess.DEVNULL
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True)
    try:
        while not socket.exists():
            if server.poll() is not None:
                raise JobError(
                    f"Prism ended with status {server.returncode} as it started. TOKENMILL_DEBUG=1 shows its log."
                )
            time.sleep(_POLL_SECONDS)
        yield server
    finally:
        end_group(server)


def _run_on(server: subprocess.Popen[bytes], pipeline: beam.Pipeline) -> None:
    try:
        result = pipeline.run(test_runner_api=False)
        while not PipelineState.is_terminal(state := result.state):
            time.sleep(_POLL_SECONDS)
        if state == PipelineState.FAILED:
            # A killed worker may take the server with it, which during wait_until_finish would print a traceback.
            time.sleep(_DEATH_SECONDS)
        if server.poll() is not None:
            raise JobError(_KILLED)
        result.wait_until_finish()
    except (grpc.RpcError, RuntimeError) as error:
        server_died = isinstance(error, grpc.RpcError) and error.code() == grpc.StatusCode.UNAVAILABLE
        if not server_died and "SDK worker disconnected" not in str(error):
            raise
        raise JobError(_KILLED) from None
