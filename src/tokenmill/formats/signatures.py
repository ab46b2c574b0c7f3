"""Refuses a file whose first bytes show that it is binary, or text in another encoding."""

import codecs
import re

FENCE_CAUSE = "it is a Markdown code fence. Delete the lines of ``` around the data"
LFS_POINTER = re.compile(rb"version https://git-lfs\S+\s+oid ")
_BINARY = {
    rb"\x1f\x8b\x08": "gzip data. End its name in .gz",
    rb"\x28\xb5\x2f\xfd": "zstd data. End its name in .zst",
    rb"BZh[1-9]1AY&SY": "bzip2 data. End its name in .bz2",
    rb"\xfd7zXZ\x00": "xz data. End its name in .xz",
    rb"\x04\x22\x4d\x18": "lz4 data. Decompress it first",
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV or text",
    rb".{257}ustar(?:\x0000|  \x00)": "a tar archive. Unpack it first",
    rb"PAR1\x15": "Parquet. Give --format parquet",
    rb"ARROW1\x00\x00": "Arrow. Give --format arrow",
    LFS_POINTER.pattern: "a Git LFS pointer. Run `git lfs pull`",
}
_SIGNATURE = re.compile(b"|".join(b"(%s)" % pattern for pattern in _BINARY), re.DOTALL)
# Each byte-order mark maps to its family of encodings, and to the encoding with that byte order. UTF-32 comes first,
# since its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF8: ("utf-8", "utf-8"),
    codecs.BOM_UTF32_LE: ("utf-32", "utf-32-le"),
    codecs.BOM_UTF32_BE: ("utf-32", "utf-32-be"),
    codecs.BOM_UTF16_LE: ("utf-16", "utf-16-le"),
    codecs.BOM_UTF16_BE: ("utf-16", "utf-16-be"),
}
_ANY_MARK = re.compile(b"|".join(_MARKS))


class NotText(Exception):
    """The file is not text in its source's encoding. The message gives the cause and the cure."""


def mark_size(head: bytes, encoding: str) -> int:
    """How many bytes to skip before decoding. `encoding` is a codec's own name."""
    if signature := _SIGNATURE.match(head):
        assert signature.lastindex
        kind = list(_BINARY.values())[signature.lastindex - 1]
        raise NotText(f"it is not text but {kind}")
    if not (mark := _ANY_MARK.match(head)):
        return 0
    family, ordered = _MARKS[mark[0]]
    if encoding not in (family, ordered):
        raise NotText(f"it begins with the byte-order mark of {family}. Give --encoding {family}")
    return mark.end() if encoding == ordered else 0
