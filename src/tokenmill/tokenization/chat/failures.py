"""Why a conversation is refused, and what a user may allow in place of that."""

import shlex
from collections.abc import Iterable
from typing import NamedTuple

OTHER_TEMPLATE = "Give a --chat-template that can write such rows, or change them with --apply."
TAGGED_TEMPLATE = "Give a --chat-template with {% generation %} tags."


class TemplateFailure(Exception):
    """The message says why a conversation has no text or no mask."""

    def __init__(self, cause: str, cure: str = OTHER_TEMPLATE) -> None:
        super().__init__(cause)
        self.cure = cure
        """A sentence that tells the user how to go on without losing the row."""


class UnknownRole(TemplateFailure):
    """A message has a role that the template cannot write. The row is dropped, and is no bad row."""


class UnreadKeys(Exception):
    """Messages have keys that nothing reads. That concerns all rows, so none is set aside for it."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(row, message)
        self.row = row
        self.message = message


class Allowance(NamedTuple):
    """What a source's `allow_unused` names."""

    names: tuple[str, ...]

    def covers(self, name: str) -> bool:
        """Whether the name is given, or `*` is."""
        return name in self.names or "*" in self.names

    def refused(self, names: Iterable[str]) -> list[str]:
        """Those of the names that it does not cover, each once."""
        return [name for name in dict.fromkeys(names) if not self.covers(name)]


def flags(flag: str, values: Iterable[str]) -> str:
    """A repeatable flag for each value, as a shell takes it."""
    return " ".join(f"{flag} {shlex.quote(value[:300])}" for value in values)
