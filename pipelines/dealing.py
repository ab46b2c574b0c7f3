"""Dealing a stage's elements to local workers as they fall idle.

Beam's engine gives each worker an equal count at the start, so a stage lasts as long as its slowest core or its
heaviest share.
"""

import copy
import threading
import time
from collections import deque
from typing import Any

from apache_beam.runners.portability.fn_api_runner.execution import ListBuffer
from apache_beam.runners.portability.fn_api_runner.fn_runner import BundleManager, FnApiRunner
from apache_beam.utils.thread_pool_executor import shared_unbounded_instance

_SLICES_PER_WORKER = 128
# A bundle costs some milliseconds, so none should be much shorter than this.
_BUNDLE_SECONDS = 0.1
# Those milliseconds are the launcher's, so workers join one by one, and a short stage is over before most do.
_JOIN_SECONDS = 0.015


class DealingRunner(FnApiRunner):
    """For graphs without state or timers."""

    def _get_bundle_manager(self, stage: Any) -> Any:
        return _Dealer(stage) if stage.num_workers > 1 else super()._get_bundle_manager(stage)


class _Dealer(BundleManager):
    def process_bundle(self, inputs: dict[str, Any], *arguments: Any, **options: Any) -> Any:
        stage = self.bundle_context_manager
        # Both are made on first use, and the copies of the stage below must share them.
        workers, _ = stage.worker_handlers, stage.process_bundle_descriptor
        waiting = deque((name, data) for name, buffer in inputs.items() for data in _slices(buffer, len(workers)))
        lock, dealt, results, joined = threading.Lock(), threading.Event(), [], set[int]()

        def take(least: int) -> list[tuple[str, bytes]]:
            """Shares shrink towards the end, so that all finish together."""
            with lock:
                count = max(len(waiting) // (4 * len(workers)), min(least, -(-len(waiting) // len(joined))), 1)
                if count >= len(waiting):
                    dealt.set()
                return [waiting.popleft() for _ in range(min(count, len(waiting)))]

        def run(worker: Any, taken: list[tuple[str, bytes]]) -> None:
            own = copy.copy(stage)
            own._worker_handlers = [worker]
            share = {name: [data for owner, data in taken if owner == name] for name in inputs}
            manager = BundleManager(own, cache_token_generator=FnApiRunner.get_cache_token_generator(static=False))
            results.append(manager.process_bundle(share, *arguments, **options))

        def serve(turn: int, worker: Any) -> None:
            dealt.wait(max(turn - 1, 0) * _JOIN_SECONDS)
            joined.add(turn)
            least = 1
            while taken := take(least):
                began = time.perf_counter()
                run(worker, taken)
                least = int(len(taken) * _BUNDLE_SECONDS / (time.perf_counter() - began))

        if not waiting:
            run(workers[0], [])
        # These threads do not keep the process alive when they wait on a worker that has died.
        list(shared_unbounded_instance().map(serve, range(len(workers)), workers))
        # The results hold only metrics, which tokenmill does not use. A failure has been raised.
        return results[0]


def _slices(buffer: Any, workers: int) -> list[bytes]:
    """Encoded elements, in the order of their keys' arrival. A list is cut further only if it must be."""
    count = max(len(list(buffer)), workers) if isinstance(buffer, ListBuffer) else workers * _SLICES_PER_WORKER
    return [data for piece in buffer.partition(count) for data in piece if data]
