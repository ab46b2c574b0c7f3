"""Waiting for as long as a server that limits requests asks, and saying so."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import TypeVar

T = TypeVar("T")

# The Hub counts requests over five minutes, and many workers may have to take turns for several such windows.
MOST_SECONDS = 3600.0
UNTOLD_SECONDS = 30.0


def say_waiting(seconds: float) -> None:
    print(f"note: a server is limiting requests (429), so the job waits {seconds:,.0f} s as it asks.", file=sys.stderr)


_reporter: ContextVar[Callable[[float], None]] = ContextVar("reporter", default=say_waiting)


@contextmanager
def reported_to(reporter: Callable[[float], None]) -> Iterator[None]:
    """Report this thread's waits in another way than on stderr, which nobody sees on a cluster's worker."""
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)


def _headers_of_429(error: BaseException | None) -> Mapping[str, str] | None:
    """Clients wrap one error in another, so this also looks at what led to it."""
    while error is not None:
        response = getattr(error, "response", error)
        if 429 in (getattr(response, "status_code", None), getattr(response, "status", None)):
            return getattr(response, "headers", None) or {}
        error = error.__cause__ or error.__context__
    return None


def asked_seconds(error: BaseException) -> float | None:
    """How long to wait after an error, or None if it was not a 429."""
    if (headers := _headers_of_429(error)) is None:
        return None
    after, waits = headers.get("Retry-After", "").strip(), []
    if re.fullmatch(r"[0-9]{1,9}", after):
        waits.append(float(after))
    else:
        with suppress(ValueError, OverflowError):
            waits.append(parsedate_to_datetime(after).timestamp() - time.time())
    # The Hub's is as in `"resolvers";r=0;t=120`: the requests that remain, and the seconds until there are more.
    waits += map(float, re.findall(r"\br=0\s*;\s*t=([0-9]{1,9})", headers.get("RateLimit", "")))
    return max(*waits, 1.0) if waits else UNTOLD_SECONDS


def patiently(action: Callable[[], T]) -> T:
    """Run an action, and again after each 429, until the waits would add up to more than MOST_SECONDS."""
    waited = 0.0
    while True:
        try:
            return action()
        except Exception as error:
            if (seconds := asked_seconds(error)) is None or (waited := waited + seconds) > MOST_SECONDS:
                raise
        _reporter.get()(seconds)
        time.sleep(seconds)
