"""Limits libraries to one thread in tokenmill's own processes. Each core has a worker, so more would only compete."""

import os

ONE_THREAD = "TOKENMILL_ONE_THREAD"
"""Set only in tokenmill's own processes, for a library whose limit is a function call and not a variable."""
THREAD_LIMITS = {ONE_THREAD: "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def limit_threads() -> None:
    """Set the variables that are not set yet. Never call this in a process that belongs to a caller of the API."""
    os.environ.update(THREAD_LIMITS | dict(os.environ))
