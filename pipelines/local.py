"""The local runner: Beam's Python engine, which needs no Java and downloads nothing, over a WorkerPool."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import apache_beam as beam
import grpc
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import fn_runner, worker_handlers
from apache_beam.transforms import environments

from tokenmill.pipelines.dealing import DealingRunner
from tokenmill.pipelines.worker_pool import WorkerPool
from tokenmill.schemas.errors import JobError, recovered

# Checking the stages' type hints takes longer than a small job does.
COMMON_OPTIONS = ("--no_pipeline_type_check", "--no_save_main_session")
_CAUSE_SECONDS = 3
_LOOPBACK = "127.0.0.1"
_URN = "tokenmill:env:pool:v1"
_pools: dict[bytes, WorkerPool] = {}


class _PoolEnvironment(environments.Environment):
    def __init__(self, key: bytes) -> None:
        super().__init__(environments.python_sdk_capabilities(), artifacts=())
        self._key = key

    def to_runner_api_parameter(self, context: object) -> tuple[str, bytes]:
        return _URN, self._key


class _PoolWorker(worker_handlers.GrpcWorkerHandler):
    def __init__(self, key: bytes, *arguments: object) -> None:
        super().__init__(*arguments)
        self._pool = _pools[key]

    def host_from_worker(self) -> str:
        return _LOOPBACK

    def start_worker(self) -> None:
        self._pool.start_worker(self.control_address, self.worker_id)

    def stop_worker(self) -> None:
        """The pool ends its processes."""


worker_handlers.WorkerHandler.register_environment(_URN, bytes)(_PoolWorker)
# Beam does not know that this environment has processes, and warns that the workers will not run side by side.
logging.getLogger(fn_runner.__name__).addFilter(lambda record: not (_pools and "direct_num_workers" in str(record.msg)))


def _loopback_server(*arguments: Any, **options: Any) -> Any:
    """Beam's servers listen on all interfaces, and unpickle what they are sent by anyone."""
    server = grpc.server(*arguments, **options)
    bind = server.add_insecure_port
    server.add_insecure_port = lambda _: bind(f"{_LOOPBACK}:0")
    return server


def _ignore_lost_workers(failure: threading.ExceptHookArgs, report: Any = threading.excepthook) -> None:
    """When a worker goes, each of Beam's threads that listened to it raises. The pool has the cause."""
    if not isinstance(failure.exc_value, grpc.RpcError):
        report(failure)


def run_locally(
    construct: Callable[[Any], object], options: Sequence[str], pool: WorkerPool | None, workers: int
) -> None:
    key = str(id(pool)).encode()
    pipeline = beam.Pipeline(
        DealingRunner(default_environment=_PoolEnvironment(key) if pool else None),
        PipelineOptions([*COMMON_OPTIONS, f"--direct_num_workers={workers if pool else 1}", *options]),
    )
    # Beam parses the flags anew for each view, several times a step. Views share their values, so one of each will do.
    vars(pipeline.options)["view_as"] = cache(pipeline.options.view_as)
    construct(pipeline)
    if not pool:
        pipeline.run(test_runner_api=False)
        return

    raised: list[BaseException] = []

    def run() -> None:
        try:
            pipeline.run(test_runner_api=False)
        except BaseException as error:
            raised.append(error)
            # Beam may see a dead worker's channel close before the pool, which knows the cause, sees the death.
            time.sleep(_CAUSE_SECONDS)
        pool.events.put(None)

    # Beam waits for ever on a worker that has died, so this thread waits on the pool instead.
    threading.excepthook = _ignore_lost_workers
    with (
        patch.dict(_pools, {key: pool}),
        patch.object(worker_handlers, "grpc", SimpleNamespace(server=_loopback_server)),
    ):
        threading.Thread(target=run, daemon=True).start()
        failure = pool.events.get()
    if failure:
        error = recovered(failure) or JobError(f"{failure.splitlines()[-1]} Run the same command again to resume.")
        raise error from RuntimeError(failure)
    if raised:
        raise raised[0]
