"""The lines that begin in a piece of a file, read some at a time and in bounded memory."""

import io
from collections.abc import Callable, Iterator

from tokenmill.formats.reading import RECORD_SLACK, Reading
from tokenmill.schemas.errors import InputError

# A group of lines this large stays in the processor's cache until it is parsed.
_GROUP = 1 << 18
_CHUNK = 1 << 20


def line_groups(reading: Reading, least_size: Callable[[bytes], int] = len) -> Iterator[list[bytes]]:
    """Lines as UTF-8, with their ends. The caller adds each group's to `reading.lines`.

    `least_size` is the least text that some bytes of a line can stand for.
    """
    text = _Utf8Piece(reading) if reading.source.is_utf8 else _Recoded(reading)
    while block := text.read_group():
        lines = io.BytesIO(block).readlines()
        if not lines[-1].endswith(b"\n"):
            lines[-1] = _whole_line(lines[-1], text, least_size, reading, reading.lines + len(lines))
            is_only_line = not (reading.piece.start or reading.lines or lines[0].endswith(b"\n"))
            if is_only_line:
                check_line_ends(lines[0], reading)
        yield lines


class _Utf8Piece:
    """The bytes of the lines that begin in a piece of a UTF-8 file."""

    def __init__(self, reading: Reading) -> None:
        self._piece = reading.piece
        self._stream = reading.binary() if self._piece.start else reading.unmarked()
        self._position = 0
        self._stop = self._piece.stop
        if self._piece.start:
            # The line that reaches into the piece belongs to the piece before.
            self._position = self._stream.seek(self._piece.start - 1)
            while self._position < self._stop and (skipped := self.read_line()):
                if skipped.endswith(b"\n"):
                    break
        elif not self._piece.is_whole:
            # The first line belongs to the first piece, even if a byte-order mark fills that.
            self._position = self._stream.tell()
            self._stop = max(self._stop, self._position + 1)

    def read_group(self) -> bytes:
        """The next bytes, which may end inside a line. Empty at the end of the piece."""
        # A whole file may be compressed, so its size does not tell where its text ends.
        size = _GROUP if self._piece.is_whole else min(self._stop - self._position, _GROUP)
        data = self._stream.read(max(size, 0))
        self._position += len(data)
        return data

    def read_line(self) -> bytes:
        """The rest of the line, or the next chunk of a long one."""
        data = self._stream.readline(_CHUNK)
        self._position += len(data)
        return data


class _Recoded:
    """The same for a whole file in another encoding, as UTF-8."""

    def __init__(self, reading: Reading) -> None:
        self._text = reading.text()

    def read_group(self) -> bytes:
        return self._text.read(_GROUP).encode(errors="surrogatepass")

    def read_line(self) -> bytes:
        return self._text.readline(_CHUNK).encode(errors="surrogatepass")


def _whole_line(
    start: bytes, text: _Utf8Piece | _Recoded, least_size: Callable[[bytes], int], reading: Reading, number: int
) -> bytes:
    """Read on to the end of the line that has this start and this number. Raises InputError if it is too long."""
    chunks = [start]
    size = 0
    while chunk := text.read_line():
        chunks.append(chunk)
        if chunk.endswith(b"\n"):
            break
        size += least_size(chunk)
        if size > reading.limit + RECORD_SLACK:
            raise reading.too_large(number)
    return b"".join(chunks)


def check_line_ends(only_line: bytes, reading: Reading) -> None:
    """Refuse a file that has no LF, and so would be one document, if it has CRs that may be its line ends."""
    if b"\r" in only_line.rstrip():
        raise InputError(f"{reading.url} ends its lines in CR alone, as old Macs did. Save it with LF or CRLF.")
