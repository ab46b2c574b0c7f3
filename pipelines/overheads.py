"""Cutting a local job's fixed costs: imports that it never uses, and work that Beam repeats."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any

_CONNECTORS = (
    *("pandas", "pymongo", "bson", "boto3", "apitools", "dill"),
    *("google.cloud", "google.api_core", "google.auth"),
)


@contextmanager
def _hidden(*names: str) -> Iterator[None]:
    """Make packages look absent for now, with no warning about any that is. Whatever needs one later can import it."""

    class Finder:
        def find_spec(self, name: str, *_: object) -> None:
            if name in names:
                raise ModuleNotFoundError(name, name=name)

    finder, disabled = Finder(), logging.root.manager.disable
    sys.meta_path.insert(0, finder)
    logging.disable(max(disabled, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(disabled)
        sys.meta_path.remove(finder)


def import_arrow() -> None:
    """Arrow looks for pandas once, on first use."""
    with _hidden("pandas"):
        import pyarrow

        pyarrow.array([])


def import_beam_quietly() -> None:
    """For a process that is the user's. Beam would warn of connectors that no job here uses."""
    with _hidden():
        import apache_beam  # noqa: F401


def import_beam() -> None:
    """Beam then has no cloud connectors in this process."""
    import_arrow()
    with _hidden(*_CONNECTORS):
        import apache_beam  # noqa: F401
    trim_beam()


@cache
def trim_beam() -> None:
    """Remove two costs that add up over a job's many short stages. Beam then does not time the steps."""
    from apache_beam.runners.worker.statesampler import StateSampler, set_current_tracker
    from apache_beam.transforms import core

    # Each bundle would start a thread that times its steps, and end by waiting up to 200 ms for it to wake.
    def track(sampler: Any) -> None:
        sampler.tracked_thread = threading.current_thread()
        set_current_tracker(sampler)

    StateSampler.start, StateSampler.stop_if_still_running = track, lambda _: set_current_tracker(None)

    # Every method of every step is inspected eight times over.
    inspect, known = core.get_function_args_defaults, {}

    def remembered(function: Any) -> Any:
        if not isinstance(function, MethodType):
            return inspect(function)
        if function.__func__ not in known:
            known[function.__func__] = inspect(function)
        return tuple(map(list, known[function.__func__]))

    core.get_function_args_defaults = remembered
