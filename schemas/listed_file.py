"""A file that a manifest lists, with its size and checksum."""

from typing import Annotated

import msgspec
from msgspec import Meta

from tokenmill.schemas.settings import Count

# No segment starts with a dot or holds a colon or a backslash, so no path can leave the dataset's folder.
_SEGMENT = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_END = r"(?![\s\S])"
RelativePath = Annotated[str, Meta(pattern=rf"^{_SEGMENT}(/{_SEGMENT})*{_END}", max_length=255)]
SplitName = Annotated[str, Meta(pattern=rf"^{_SEGMENT}{_END}", max_length=255)]
Hex = Annotated[str, Meta(pattern=rf"^[0-9a-f]+{_END}", max_length=64)]


class File(msgspec.Struct, frozen=True):
    path: RelativePath
    bytes: Count
    sha256: Hex
