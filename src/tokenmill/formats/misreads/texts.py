"""Refusing text that is in another encoding than it seems, and a text file that holds many documents."""

import re
import shlex
from collections.abc import Iterable

from tokenmill.formats.signatures import NotText
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.source import Source

# A text about language models may show an end-of-text string on a line of its own, but not this often.
_MANY_END_MARKS = 100


def check_not_utf16(head: bytes, source: Source) -> None:
    """Raise NotText for UTF-16 or UTF-32 without a byte-order mark, which is often valid UTF-8 too."""
    if source.as_is or not source.is_utf8:
        return
    zeros = head.count(0)
    # A file that is almost all zeros has been padded.
    if not zeros or zeros > 0.8 * len(head):
        return
    for order, high_bytes in (("le", head[1::2]), ("be", head[::2])):
        # In most alphabets a character's high byte is small, and that of a space or a digit is zero.
        has_zeros = high_bytes.count(0) >= max(4, len(high_bytes) // 20)
        are_small = sum(byte <= 0x20 for byte in high_bytes) >= 0.8 * len(high_bytes)
        if not (has_zeros and are_small):
            continue
        if 2 * zeros <= len(head) + len(head) // 8:
            raise _looks_like(16, order)
        # Every byte but one of a character in UTF-32 is small, so there the first byte tells the order.
        raise _looks_like(32, "le" if head[0] else "be")


def _looks_like(width: int, order: str) -> NotText:
    return NotText(f"it looks like UTF-{width}. To read it, give --encoding utf-{width}-{order}, or --as-is for UTF-8")


def check_one_document(text: str, url: str, source: Source, end_marks: Iterable[str]) -> None:
    """Refuse a file that end-of-text strings divide into many documents, unless a setting says how to read it."""
    if source.separator or source.format or source.as_is:
        return
    for mark in end_marks:
        if text.count(mark) < _MANY_END_MARKS:
            continue
        lines = re.findall(rf"^[ \t]*{re.escape(mark)}[ \t\r]*$", text, re.MULTILINE)
        if len(lines) >= _MANY_END_MARKS:
            bare_lines = re.findall(rf"\n{re.escape(mark)}\r?\n", text)
            separator = shlex.quote(f"\\n{mark}\\n" if len(bare_lines) == len(lines) else mark)
            raise InputError(
                f"{url} has many lines that hold just {mark}, so it seems to be many documents. "
                f"Give --separator {separator} to cut it there, or --format text to read it as one."
            )
