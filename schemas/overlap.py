"""The figures that say how much of some texts is in train."""

import msgspec

from tokenmill.schemas.listed_file import Hex
from tokenmill.schemas.settings import Count


class Place(msgspec.Struct, frozen=True, order=True):
    """A text, and where it was read."""

    hash: Hex
    source: str
    file: str
    row: Count


class Pair(msgspec.Struct, frozen=True):
    share: float
    """Of the text's distinct shingles, those that the train document has."""
    text: Place
    train: Place


class SplitOverlap(msgspec.Struct, frozen=True, kw_only=True):
    """How much of a held-out split, or of some other texts, is in train."""

    texts: Count
    texts_with_near_copy: Count
    near_copies: Count
    """Train documents that are a near copy of any of the texts."""
    shingle_share: float
    """Of each text's distinct shingles, those that occur anywhere in train, over all the texts together."""
    pairs: list[Pair]
    """The closest, in order."""
