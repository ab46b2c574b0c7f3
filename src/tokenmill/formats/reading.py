"""The state of reading one piece, which every format's reader works on."""

import codecs
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.formats.compression import Decompressed
from tokenmill.formats.misreads.texts import check_not_utf16
from tokenmill.formats.records import DECODING_ERRORS, Selector, invalid_text
from tokenmill.formats.signatures import mark_size
from tokenmill.schemas.batch import BadRow
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.keys import Array
from tokenmill.schemas.layout import PartitionValue
from tokenmill.schemas.plan import BLOCK_BYTES, InputFile, Piece
from tokenmill.schemas.source import Source
from tokenmill.storage.input_stream import InputStream
from tokenmill.storage.outputs import is_report

if TYPE_CHECKING:
    from tokenmill.tokenization.codec import Codec
    from tokenmill.tokenization.pinning import PinnedTokenizer

# Room for a record's other fields, beside a text of the greatest size.
RECORD_SLACK = 1 << 20


@dataclass
class Reading:
    """One piece of a file, opened for its format's reader."""

    piece: Piece
    source: Source
    limit: int
    """The most bytes that one document may have."""
    tokenizer: "PinnedTokenizer | None"
    """Decodes the source's token ids."""
    end_marks: tuple[str, ...] = ()
    """The end-of-text strings that may be separating the documents of a text file."""
    columns: tuple[str, ...] = ()
    """The further fields that stages ask for."""
    optional: tuple[str, ...] = ()
    """Those of them that the file need not have."""
    peers: tuple[InputFile, ...] = ()
    """Some of the source's files, which tell what its records are like."""
    shared: Mapping[str, PartitionValue] = field(default_factory=dict)
    """The fields that all rows have from the file's partition, as from a folder `lang=en/`."""
    unwraps: bool = True
    """Whether to look for the records inside a JSON file that is one object."""

    def __post_init__(self) -> None:
        self.url = self.piece.file.url
        self.raw = InputStream(self.piece)
        decode_ids = self._decode_list if self.tokenizer else None
        self.selector = Selector(self.source, self.columns, decode_ids, self.optional, self.shared)
        self.lines = 0
        """How many lines of the piece the reader has passed."""
        self.position: Callable[[], int] = self.raw.tell
        """About how far into the file the rows so far reach."""

    def binary(self, *, decompress: bool = True) -> io.BufferedReader:
        """The file's bytes, decompressed."""
        compression = self.piece.file.compression
        raw = Decompressed(self.raw, compression, self.url) if compression and decompress else self.raw
        return _Borrowed(raw, 1 << 14)

    def unmarked(self) -> io.BufferedReader:
        """The bytes of a text file, after any byte-order mark that its decoder would keep."""
        stream = self.binary()
        head = stream.peek()
        stream.read(mark_size(head, self._encoding))
        check_not_utf16(head[:1024], self.source)
        return stream

    def is_report(self) -> bool:
        """Whether the file is a page of `tokenmill report`, which quotes held-out texts. Call this before reading."""
        head = b"" if self.piece.start else self.binary().peek()
        self.raw.seek(0)
        return is_report(head)

    def text(self, watch: Callable[[bytes], None] | None = None) -> io.TextIOWrapper:
        """The file's text, with line ends as they are. `watch` sees the bytes first, and may stop the reading."""
        stream: Any = _Watched(self.unmarked(), watch) if watch else self.unmarked()
        return io.TextIOWrapper(stream, self._encoding, DECODING_ERRORS, newline="")

    @cached_property
    def is_utf8(self) -> bool:
        return self.source.is_utf8

    @property
    def _encoding(self) -> str:
        return codecs.lookup(self.source.encoding).name.removesuffix("-sig")

    def place(self, line: int | None, row: int | None = None) -> str:
        """Where a line or row of this piece is in its file. It reads up to the piece, so it is for errors."""
        if line is None:
            within = f" of the row groups from byte {self.piece.start:,}" if self.piece.start else ""
            return self.url if row is None else f"{self.url}, row {row}{within}"
        if self.piece.start:
            line += self._lines_before()
        return f"{self.url}, line {line}"

    def _lines_before(self) -> int:
        """How many lines begin before a piece that is not its file's first."""
        stream = InputStream(self.piece)
        count = 1
        left = self.piece.start - 1
        while left and (data := stream.read(min(left, BLOCK_BYTES))):
            count += data.count(b"\n")
            left -= len(data)
        return count

    def too_large(self, line: int | None, row: int | None = None) -> InputError:
        """The error for a record over the size limit."""
        return InputError(
            f"{self.place(line, row)}: a record is larger than the limit of {self.limit:,} bytes for one document. "
            "Check the file's format, or raise --max-document-bytes."
        )

    def decode(self, ids: Array, *, bare: bool = False) -> str | BadRow:
        """The text of a document that the source holds as token ids. `bare` ones have no BOS or EOS to remove."""
        assert self.tokenizer
        entry = self.tokenizer.entry
        codec = self._codec
        if not bare and len(ids) and ids[0] == entry.bos_id:
            ids = ids[1:]
        if not bare and len(ids) and ids[-1] == entry.eos_id:
            ids = ids[:-1]
        if len(ids) and not 0 <= ids.min() <= ids.max() < len(codec.vocabulary.pieces):
            return BadRow(None, f"its ids run from {ids.min()} to {ids.max()}, outside the source tokenizer's")
        if codec.vocabulary.context_free:
            # Libraries decode half a character as U+FFFD, which would pass for text.
            spelt = codec.spelling.spell(ids.astype(codec.dtype))
            if invalid_text(spelt.decode(errors=DECODING_ERRORS), self.source, None):
                return BadRow(None, "its ids hold a special or unknown token, or half a character")
        text = codec.decode(ids).decode(errors=DECODING_ERRORS)
        return invalid_text(text, self.source, None) or text

    @cached_property
    def _codec(self) -> "Codec":
        assert self.tokenizer
        return self.tokenizer.load()

    def _decode_list(self, ids: list[int]) -> str | BadRow:
        array = np.array(ids) if set(map(type, ids)) <= {int} else None
        if array is None or (ids and array.dtype.kind != "i"):
            return BadRow(None, "its token ids are not all whole numbers")
        return self.decode(array)


class _Borrowed(io.BufferedReader):
    """Leaves the raw stream open, since its digest is taken after the parser is done."""

    def close(self) -> None:
        pass


class _Watched(io.BufferedIOBase):
    """Shows each block of bytes to a function as it is read."""

    def __init__(self, stream: io.BufferedReader, watch: Callable[[bytes], None]) -> None:
        self._stream = stream
        self._watch = watch

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1, /) -> bytes:
        data = self._stream.read1(size)
        self._watch(data)
        return data
