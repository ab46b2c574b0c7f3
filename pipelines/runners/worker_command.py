"""tokenmill-worker: the Python process that Prism or a Spark executor starts, in Beam's PROCESS environment."""

import argparse
import hashlib
import json
import os
import signal
import sys
import traceback
from importlib import metadata
from typing import Any, NoReturn

from tokenmill.pipelines.runners.worker_wheel import source_files
from tokenmill.schemas.errors import JobError

EXPECTED = "TOKENMILL_LAUNCHER_VERSIONS"


def versions() -> dict[str, str]:
    """Return the versions that the launcher and its workers must share.

    The graph is pickled for the first three, and pyarrow decides the bytes of Parquet files.
    """
    # Two commits of a clone have one version number.
    code = hashlib.sha256(b"".join(data for name, data in source_files() if name.endswith(".py"))).hexdigest()
    return {
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "tokenmill": f"{metadata.version('tokenmill')} (code {code[:8]})",
        "apache-beam": metadata.version("apache-beam"),
        "pyarrow": metadata.version("pyarrow"),
    }


def mismatch(expected: dict[str, str]) -> JobError | None:
    """Return an error that names each version here that is not the `expected` one, if there is any."""
    here = versions()
    wrong = [
        f"{name} {here.get(name)}, not {version}" for name, version in expected.items() if here.get(name) != version
    ]
    if not wrong:
        return None
    return JobError(f"a worker ({sys.executable}) has {'; '.join(wrong)}. Install the launcher's versions there.")


def main() -> NoReturn:
    """Serve the runner that started this process, until it goes."""
    parser = argparse.ArgumentParser(prog="tokenmill-worker", description=__doc__)
    parser.add_argument("--id", required=True)
    parser.add_argument("--provision_endpoint", required=True)
    arguments, _ = parser.parse_known_args()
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
    os._exit(bool(status))


def _serve(worker_id: str, endpoint: str) -> None:
    import grpc
    from apache_beam.portability.api import beam_fn_api_pb2, beam_provision_api_pb2, beam_provision_api_pb2_grpc
    from apache_beam.runners.worker.bundle_processor import DATA_INPUT_URN
    from apache_beam.runners.worker.sdk_worker import SdkHarness

    problem = mismatch(json.loads(os.environ.get(EXPECTED, "{}")))

    class Refusing(SdkHarness):
        """Fails each bundle, which brings the message to the launcher. An exit status would not."""

        def _request_process_bundle(self, request: Any) -> None:
            # The executor looks at no answer until the worker has connected for the bundle's data.
            for step in self._fns[request.process_bundle.process_bundle_descriptor_id].transforms.values():
                if step.spec.urn == DATA_INPUT_URN:
                    self._data_channel_factory.create_data_channel(
                        beam_fn_api_pb2.RemoteGrpcPort.FromString(step.spec.payload)
                    )
            error = "".join(traceback.format_exception_only(problem))
            self._responses.put(beam_fn_api_pb2.InstructionResponse(instruction_id=request.instruction_id, error=error))

    with grpc.insecure_channel(endpoint) as channel:
        service = beam_provision_api_pb2_grpc.ProvisionServiceStub(channel)
        request = beam_provision_api_pb2.GetProvisionInfoRequest()
        info = service.GetProvisionInfo(request, metadata=[("worker_id", worker_id)], timeout=60).info
    (Refusing if problem else SdkHarness)(
        info.control_endpoint.url,
        worker_id=worker_id,
        state_cache_size=100 << 20,
        runner_capabilities=frozenset(info.runner_capabilities),
    ).run()
