"""What all settings share. Flags, help, the JSON Schema and the reference page follow from their annotations."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Word = Annotated[str, Meta(min_length=1)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]


def about(description: str, metavar: str | tuple[str, str] = "N") -> Meta:
    """Annotates a setting with its help text, and with the name of its value on the command line."""
    return Meta(description=description, extra={"metavar": metavar})


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


def plain(value: object) -> Any:
    """The value as JSON would give it back: dicts, lists and scalars."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=str))
