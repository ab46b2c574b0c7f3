"""The lines that begin in a piece of a file, read some at a time and in bounded memory."""

import io
from collections.abc import Callable, Iterator
from functools import partial

from tokenmill.formats.reading import RECORD_SLACK, Reading
from tokenmill.schemas.errors import InputError

# A group of lines this large stays in the processor's cache until it is parsed.
_GROUP = 1 << 18
_CHUNK = 1 << 20


def line_groups(reading: Reading, least_size: Callable[[bytes], int] = len) -> Iterator[list[bytes]]:
    """Lines as UTF-8, with their ends. The caller adds each group's to `reading.lines`.

    `least_size` is the least text that some bytes of a line can stand for.
    """
    piece, position, stop = reading.piece, 0, reading.piece.stop
    read: Callable[[int], bytes]
    read_line: Callable[[], bytes]
    if reading.source.is_utf8:
        stream = reading.binary() if piece.start else reading.unmarked()
        read, read_line = stream.read, partial(stream.readline, _CHUNK)
        if piece.start:
            position = stream.seek(piece.start - 1)
            while position < piece.stop and (skipped := read_line()):
                position += len(skipped)
                if skipped.endswith(b"\n"):
                    break
        elif not piece.is_whole:
            position = stream.tell()
            stop = max(stop, position + 1)
    else:
        text = reading.text()

        def read(size: int) -> bytes:
            return text.read(size).encode(errors="surrogatepass")

        def read_line() -> bytes:
            return text.readline(_CHUNK).encode(errors="surrogatepass")

    while (left := _GROUP if piece.is_whole else stop - position) > 0 and (block := read(min(left, _GROUP))):
        position += len(block)
        lines = io.BytesIO(block).readlines()
        if not lines[-1].endswith(b"\n"):
            chunks, size = [lines.pop()], 0
            while not chunks[-1].endswith(b"\n") and (chunk := read_line()):
                chunks.append(chunk)
                position += len(chunk)
                size += 0 if chunk.endswith(b"\n") else least_size(chunk)
                if size > reading.limit + RECORD_SLACK:
                    raise reading.too_large(reading.lines + len(lines) + 1)
            lines.append(b"".join(chunks))
            del chunks
            if not (piece.start or reading.lines or lines[0].endswith(b"\n")):
                check_line_ends(lines[0], reading)
        yield lines


def check_line_ends(only_line: bytes, reading: Reading) -> None:
    """For a file that has no LF, and so would be one document."""
    if b"\r" in only_line.rstrip():
        raise InputError(f"{reading.url} ends its lines in CR alone, as old Macs did. Save it with LF or CRLF.")
