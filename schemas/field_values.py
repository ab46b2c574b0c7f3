"""Turning the value of a record's field into a number by which the selection can order or group rows."""

import math
from contextlib import suppress
from datetime import UTC, datetime

import xxhash

from tokenmill.schemas.ids import id_text


def ordinal_of(value: object) -> float | None:
    """Return a number as itself and a date as its seconds since 1970, also where they are written as text.

    A blank or a NaN gives None. Any other value raises ValueError.
    """
    text = id_text(int(value) if isinstance(value, bool) else value)
    if text is None:
        return None
    with suppress(ValueError):
        number = float(text)
        return None if math.isnan(number) else number
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError(f"{text[:60]!r} is neither a number nor a date such as 2024-05-31") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def label_of(value: object) -> int:
    """Return a hash that is equal for equal values, or 0 for a blank."""
    text = id_text(value)
    return xxhash.xxh3_64_intdigest(text.encode()) | 1 if text else 0
