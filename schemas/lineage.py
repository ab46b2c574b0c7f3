"""What a version records about the versions before it, so that a loader's state outlives them.

A refresh only removes documents from train's shards, and adds shards with higher numbers. So the size and the position
of each removed document are enough to work out where every other document lay in an earlier version.
"""

import msgspec

from tokenmill.schemas.listed_file import File, Hex
from tokenmill.schemas.settings import Count, Positive


class Ancestor(msgspec.Struct, frozen=True, kw_only=True):
    """An earlier version whose train split can be worked out from this version's."""

    version: Positive
    fingerprint: Hex
    shards: Count
    """How many shards its train split had."""
    removed: list[File] = []
    """Tables of the train documents that the next version removed."""
