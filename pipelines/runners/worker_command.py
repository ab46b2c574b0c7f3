"""tokenmill-worker: the Python process that Prism or a Spark executor starts, in Beam's PROCESS environment."""

import argparse
import hashlib
import json
import os
import signal
import sys
import traceback
from importlib import metadata
from typing import NoReturn

from tokenmill.pipelines.runners.worker_wheel import source_files
from tokenmill.schemas.errors import JobError

EXPECTED = "TOKENMILL_LAUNCHER_VERSIONS"
# When a worker does not start, only its exit status reaches the launcher. So a worker with the wrong versions exits
# with this number, plus one bit for each entry of `versions` that differs.
_MISMATCH = 96


def versions() -> dict[str, str]:
    """Return the versions that the launcher and its workers must share.

    The pickled graph loads only with the same Python, tokenmill and Beam, and pyarrow's version decides the bytes of
    Parquet files.
    """
    # Different commits may have the same version number, so a digest of the code is compared too.
    code = hashlib.sha256(b"".join(data for name, data in source_files() if name.endswith(".py"))).hexdigest()
    return {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "tokenmill": f"{metadata.version('tokenmill')} (code {code[:8]})",
        "apache-beam": metadata.version("apache-beam"),
        "pyarrow": metadata.version("pyarrow"),
    }


def mismatch_status(expected: dict[str, str]) -> int:
    """Return the exit status that tells which versions here are not the `expected` ones, or 0 if all are."""
    here = versions()
    wrong = sum(1 << bit for bit, name in enumerate(here) if expected.get(name, here[name]) != here[name])
    return _MISMATCH + wrong if wrong else 0


def mismatch_error(status: int) -> JobError | None:
    """In the launcher, return the error that a worker's exit status stands for, if it tells of other versions."""
    here = versions()
    wrong = status - _MISMATCH
    if not 0 < wrong < 2 ** len(here):
        return None
    lacking = [f"{name} {version}" for bit, (name, version) in enumerate(here.items()) if wrong >> bit & 1]
    return JobError(f"a worker has other versions than the launcher. Install {' and '.join(lacking)} there.")


def main() -> NoReturn:
    """Serve the runner that started this process, until that runner ends."""
    parser = argparse.ArgumentParser(prog="tokenmill-worker", description=__doc__)
    parser.add_argument("--id", required=True)
    parser.add_argument("--provision_endpoint", required=True)
    arguments, _ = parser.parse_known_args()
    if status := mismatch_status(json.loads(os.environ.get(EXPECTED, "{}"))):
        print(f"error: this worker has {versions()}, and the launcher {os.environ[EXPECTED]}.", file=sys.stderr)
        sys.exit(status)
    if EXPECTED in os.environ and (child := os.fork()):
        _supervise(child)
    try:
        _serve(arguments.id.strip("'"), arguments.provision_endpoint)  # Prism puts quotes around the id.
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    # Once the executor has gone, bundles in flight would wait on it for ever.
    os._exit(0)


def _supervise(child: int) -> NoReturn:
    """Kill the parent process if the worker is killed, since Beam would go on sending it bundles.

    Spark then replaces the executor, and a job on Prism ends.
    """
    executor = os.getppid()

    def stop(*_: object) -> None:
        os.kill(child, signal.SIGKILL)
        os._exit(0)

    signal.signal(signal.SIGTERM, stop)
    _, status = os.waitpid(child, 0)
    if os.WIFSIGNALED(status) and os.getppid() == executor:
        os.kill(executor, signal.SIGKILL)
    os._exit(1 if status else 0)


def _serve(worker_id: str, endpoint: str) -> None:
    import grpc
    from apache_beam.portability.api import beam_provision_api_pb2, beam_provision_api_pb2_grpc
    from apache_beam.runners.worker.sdk_worker import SdkHarness

    with grpc.insecure_channel(endpoint) as channel:
        service = beam_provision_api_pb2_grpc.ProvisionServiceStub(channel)
        request = beam_provision_api_pb2.GetProvisionInfoRequest()
        info = service.GetProvisionInfo(request, metadata=[("worker_id", worker_id)], timeout=60).info
    SdkHarness(
        info.control_endpoint.url,
        worker_id=worker_id,
        state_cache_size=100 << 20,
        runner_capabilities=frozenset(info.runner_capabilities),
    ).run()
