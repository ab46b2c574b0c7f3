"""Checks of a loader's arguments, with errors that name them."""

import os
import re
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from tokenmill.reader.batches import Batch
from tokenmill.reader.shard_arrays import CacheOptions
from tokenmill.schemas.errors import UsageError, listed, suggestion

_NO_LIMIT = 2**63
_WHOLE = int | np.integer


def whole_number(name: str, value: Any, least: int, below: int = _NO_LIMIT) -> int:
    """Return an argument as an int, or raise a UsageError that names it."""
    if not isinstance(value, _WHOLE) or not least <= int(value) < below:
        limit = f"of at least {least}" if below == _NO_LIMIT else f"from {least} to {below - 1}"
        raise UsageError(f"{name} must be a whole number {limit}, not {value!r}.")
    return int(value)


def field_names(fields: Collection[str] | None) -> set[str] | None:
    if fields is None:
        return None
    names = [fields] if isinstance(fields, str) else list(fields)
    for name in names:
        if name not in Batch._fields:
            hint = suggestion(str(name), Batch._fields) or f" It has {listed(Batch._fields)}."
            raise UsageError(f'a batch has no field "{name}".{hint}')
    return set(names)


def cache_options(cache_dir: str | os.PathLike[str] | None, cache_bytes: int | None) -> CacheOptions:
    return CacheOptions(
        folder=None if cache_dir is None else os.path.abspath(os.path.expanduser(cache_dir)),
        most_bytes=None if cache_bytes is None else whole_number("cache_bytes", cache_bytes, 0),
    )


def step_numbers(steps: Iterable[int]) -> list[int]:
    """Return `skip_steps` in ascending order."""
    if not isinstance(steps, Iterable):
        raise UsageError(f"skip_steps takes a list or a range of steps, such as range(100, 120), not {steps!r}.")
    return sorted({whole_number("each of skip_steps", step, 0) for step in steps})


def document_hashes(documents: Iterable[object]) -> set[str]:
    """Return the hashes of `skip_documents` in hex."""
    if isinstance(documents, str | bytes) or not isinstance(documents, Iterable):
        raise UsageError("skip_documents takes a list of documents or hashes, not a single one.")
    hashes = set()
    for document in documents:
        value = getattr(document, "hash", document)
        if value is None and document is not None:  # The document has been removed, and so never comes anyway.
            continue
        text = value.hex() if isinstance(value, bytes) else str(value).lower()
        if not re.fullmatch(r"[0-9a-f]{32}", text):
            raise UsageError(
                f"skip_documents takes documents, or hashes of 32 hex digits, not {document!r}. For a document's id, "
                "`tokenmill show --id` prints the hash."
            )
        hashes.add(text)
    return hashes
