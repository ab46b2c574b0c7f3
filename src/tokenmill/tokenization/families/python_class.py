"""A user's own tokenizer class, named as python:MODULE:CLASS."""

import pkgutil

from tokenmill.schemas.errors import InputError
from tokenmill.tokenization.family import REFERENCE, Family, Files
from tokenmill.tokenization.interface import Tokenizer


def _load(files: Files, allowed: frozenset[str]) -> Tokenizer:
    reference = files[REFERENCE].decode()
    try:
        found = pkgutil.resolve_name(reference.removeprefix("python:"))
    except ModuleNotFoundError as error:
        raise InputError(f"{reference} does not load: {error}. Install it, or put its folder on PYTHONPATH.") from None
    # The name may come from a dataset that someone else made, so nothing but a tokenizer is ever called.
    if not (isinstance(found, type) and hasattr(found, "encode") and hasattr(found, "decode")):
        raise InputError(f"{reference} is not a class with encode and decode methods. Give python:MODULE:CLASS.")
    tokenizer: Tokenizer = found(allowed)
    return tokenizer


FAMILY = Family(
    load=_load,
    from_name=lambda name: {REFERENCE: name.encode()} if name.startswith("python:") else None,
    survives_fork=False,
    users_code=True,
)
