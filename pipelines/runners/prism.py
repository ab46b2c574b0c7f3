"""Prism, Beam's portable runner for one machine. Each job gets a server of its own, which starts `tokenmill-worker`.

Beam's PrismRunner would download the server, leave it running, replace the handler of Ctrl-C, and run the workers as
threads of the caller's process. The server listens on all interfaces, and has no option to change that.
"""

import logging
import socket
import subprocess
import time
from pathlib import Path

import apache_beam as beam
import grpc
from apache_beam.runners.runner import PipelineState
from apache_beam.utils.subprocess_server import pick_port

from tokenmill.pipelines.runners import Construct, Runner
from tokenmill.pipelines.runners.beam_options import JOB_SERVER_TIMEOUT, check_spelling, with_worker_command
from tokenmill.pipelines.runners.settings import setup_file, setup_folder
from tokenmill.pipelines.runners.worker_pool import end_group
from tokenmill.schemas.errors import JobError

_POLL_SECONDS = 0.05
_DEATH_SECONDS = 1
_KILLED = "Prism or its Python worker was killed, perhaps for lack of memory. Run the same command again to resume."
# The time-out ends a server whose launcher was killed, once its job is over.
_SERVER_OPTIONS = ("--serve_http=false", "--idle_shutdown_timeout=60s")
_log = logging.getLogger("tokenmill.prism")


def find_server(runner: Runner) -> Path:
    """Return the path of Prism's program, or raise a UsageError that says how to get it."""
    path = Path(runner.option("prism_location") or setup_folder("prism") / f"prism-{beam.__version__}")
    return setup_file("prism", path, "give --prism_location")


def check(runner: Runner) -> None:
    """Refuse unknown options and a missing server."""
    check_spelling(runner)
    find_server(runner)


def run(construct: Construct, runner: Runner, weight: int) -> None:
    """Start a server, run the job on it, and end the server and its workers."""
    (port,) = pick_port(int(runner.option("job_port") or 0))
    options = with_worker_command(runner, [JOB_SERVER_TIMEOUT, f"--job_endpoint=127.0.0.1:{port}"])
    pipeline = beam.Pipeline("PortableRunner", options)
    construct(pipeline)
    command = [str(find_server(runner)), f"--job_port={port}", *_SERVER_OPTIONS]
    output = None if _log.isEnabledFor(logging.INFO) else subprocess.DEVNULL
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True)
    try:
        _await_port(server, port)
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
    finally:
        end_group(server)


def _await_port(server: subprocess.Popen[bytes], port: int) -> None:
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(_POLL_SECONDS)
    raise JobError(f"Prism ended with status {server.returncode} as it started. TOKENMILL_DEBUG=1 shows its log.")
