"""Waiting for as long as a server that limits requests asks, and saying so."""

import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import TypeVar

from tokenmill.storage.replies import reply_of

T = TypeVar("T")

# The Hub counts requests over five minutes, and many workers may have to take turns for several such windows.
MOST_SECONDS = 3600.0
UNTOLD_SECONDS = 30.0
# S3 limits requests with "503 Slow Down", and so does Common Crawl's web server.
_TOO_MANY_REQUESTS = 429
_SLOW_DOWN = 503


def say_waiting(seconds: float) -> None:
    print(f"note: a server is limiting requests, so the job waits {seconds:,.0f} s.", file=sys.stderr)


_reporter: ContextVar[Callable[[float], None]] = ContextVar("reporter", default=say_waiting)


@contextmanager
def reported_to(reporter: Callable[[float], None]) -> Iterator[None]:
    """Report this thread's waits in another way than on stderr, which nobody sees on a cluster's worker."""
    token = _reporter.set(reporter)
    try:
        yield
    finally:
        _reporter.reset(token)


def asked_seconds(error: BaseException, waited: float = 0) -> float | None:
    """How long to wait after an error, or None if the server was not limiting requests.

    `waited` is how long this request has been waiting so far.
    """
    reply = reply_of(error)
    if reply is None or reply.status not in (_TOO_MANY_REQUESTS, _SLOW_DOWN):
        return None
    if waits := _waits_in(reply.headers):
        return max(*waits, 1.0)
    if reply.status == _TOO_MANY_REQUESTS:
        return UNTOLD_SECONDS
    # The waits double from a second. Their random part keeps many workers from asking again at the same moment.
    return min(waited + 1, UNTOLD_SECONDS) * random.SystemRandom().uniform(1, 1.5)


def _waits_in(headers: dict[str, str]) -> list[float]:
    """The seconds that a reply's headers ask for."""
    waits = []
    after = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,9}", after):
        waits.append(float(after))
    else:
        with suppress(ValueError, OverflowError):
            waits.append(parsedate_to_datetime(after).timestamp() - time.time())
    # The Hub writes `"resolvers";r=0;t=120` for the requests that remain, and the seconds until there are more.
    waits += map(float, re.findall(r"\br=0\s*;\s*t=([0-9]{1,9})", headers.get("ratelimit", "")))
    return waits


def patiently(action: Callable[[], T]) -> T:
    """Run an action, and again whenever a server limits it, until the waits would add up to more than MOST_SECONDS."""
    waited = 0.0
    while True:
        try:
            return action()
        except Exception as error:
            seconds = asked_seconds(error, waited)
            if seconds is None or waited + seconds > MOST_SECONDS:
                raise
        _reporter.get()(seconds)
        time.sleep(seconds)
        waited += seconds
