"""The settings that mark a text up: a source's template, and the markers of unscored spans."""

import string
from collections.abc import Sequence
from typing import Any

from tokenmill.schemas.errors import UsageError


def parse_template(template: str) -> list[tuple[str, str | None]]:
    """Each stretch of plain text, with the field that follows it."""
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError as error:
        raise UsageError(f"the template is not valid: {error}. Write {{{{ and }}}} for plain braces.") from None
    if not any(name for _, name, _, _ in parsed) or any(name == "" or spec or how for _, name, spec, how in parsed):
        raise UsageError("a template names fields in braces and nothing else, as in {question}\\n{answer}.")
    return [(literal, name) for literal, name, _, _ in parsed]


def marker_pairs(spans: Sequence[str | Sequence[str]] | None) -> tuple[tuple[str, str], ...]:
    """The distinct (OPEN, CLOSE) pairs of an `unscored_span`, which is one pair or a list of pairs, sorted."""
    pairs: Any = [spans] if spans and all(isinstance(marker, str) for marker in spans) else spans or ()
    if any(isinstance(pair, str) or len(pair) != 2 or not all(pair) for pair in pairs):
        raise UsageError(f"unscored_span takes two markers, neither empty, or a list of such pairs, not {spans!r}.")
    return tuple(sorted({(opening, closing) for opening, closing in pairs}))
