"""Faults and stalls on the real disk. Python reports each system call on a file to an audit hook before making it."""

import os
import sys
from contextlib import contextmanager

_watchers = []


def _hook(event, arguments):
    if not _watchers:
        return
    if event == "open":
        verb, path = "write" if arguments[2] & (os.O_WRONLY | os.O_RDWR) else "read", arguments[0]
    elif event in ("os.link", "os.rename"):
        verb, path = "name", arguments[1]
    elif event in ("os.scandir", "os.remove", "shutil.rmtree"):
        verb, path = "list" if event == "os.scandir" else "delete", arguments[0]
    else:
        return
    if isinstance(path, str | os.PathLike):
        for watcher in list(_watchers):
            watcher(verb, os.fspath(path))


sys.addaudithook(_hook)


@contextmanager
def watching(before):
    """Call `before(verb, path)` ahead of each read, write, name, list or delete. If it raises, the call fails."""
    _watchers.append(before)
    try:
        yield
    finally:
        _watchers.remove(before)


def once(verb, ending, action):
    """Like `watching`, to run `action` ahead of the first such call on a path with this ending."""
    waiting = [action]
    return watching(lambda done, path: waiting and done == verb and path.endswith(ending) and waiting.pop()())
