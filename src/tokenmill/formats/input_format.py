"""The declaration of an input format. Listing, planning and reading all follow from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal

from tokenmill.formats.compression import SUFFIXES
from tokenmill.formats.reading import Reading
from tokenmill.formats.records import Rows
from tokenmill.schemas.plan import InputFile
from tokenmill.schemas.registry import INPUT_FORMATS, Registry


@dataclass(frozen=True, kw_only=True)
class InputFormat:
    """All that tokenmill knows of a format. Declare one in formats/readers/, and register it in schemas/registry.py."""

    read: Callable[[Reading], Rows]
    """Yields the rows of one piece of a file. It raises InputError for a file that it cannot read."""
    extensions: tuple[str, ...] = ()
    """In lower case, with the dot. With none, the format is used only where --format names it."""
    has_fields: bool = True
    """Whether its records have named fields, from which `Reading.selector` picks the text, the id and the columns."""
    has_types: bool = True
    """Whether it tells numbers from text. In CSV every value is a string."""
    has_lines: bool = False
    """Whether each line is a row, and `read` takes them from `line_groups`. A large file is then cut at any line."""
    is_free_text: bool = False
    """Whether a whole file is one document, unless --separator cuts it."""
    is_delimited: bool = False
    """Whether --delimiter and --quoting apply to it."""
    encodes: Literal["all", "binary columns", "nothing"] = "all"
    """What in a file --encoding applies to."""
    omits_nulls: bool = False
    """Whether writers leave out a field that is null, so that one part of a corpus may lack it altogether."""
    token_ids: Literal["never", "optional", "always"] = "never"
    """Whether its documents are token ids, which --source-tokenizer decodes."""
    compression_ratio: int = 1
    """About how many bytes of text one byte of a file holds. It only balances the work."""
    whole_text: Callable[[bytes, Reading], str | None] | None = None
    """A short cut for many small files: the one text that `read` would give for these bytes, or None if in doubt.

    The Reading gives the settings only, and may be that of another file.
    """
    block_size: Callable[[InputFile, bool], int] | None = None
    """For a format that can be cut between blocks, such as row groups: a file's average bytes for each block.

    The second argument says whether the file is so large a share of the input that one worker would hold up the job.
    """
    link_files: Callable[[list[InputFile]], list[InputFile]] | None = None
    """For a format whose documents run on from file to file: gives back a split's files, with their `followers` set."""


FORMATS: Registry[InputFormat] = INPUT_FORMATS


@cache
def formats_by_extension() -> dict[str, str]:
    """The name of the format that each extension stands for."""
    return {extension: name for name, declared in FORMATS.items() for extension in declared.extensions}


def extension_and_compression(url: str) -> tuple[str, str | None]:
    """A file's extension in lower case, or "", and the compression that a further one names: (".jsonl", "gzip")."""
    _, dot, endings = url.rpartition("/")[2].partition(".")
    return _parse_endings(dot + endings)


@lru_cache(1024)
def _parse_endings(endings: str) -> tuple[str, str | None]:
    stem, dot, suffix = endings.lower().rpartition(".")
    if compression := SUFFIXES.get(dot + suffix):
        stem, dot, suffix = stem.rpartition(".")
    return (dot + suffix if dot else ""), compression


def format_and_compression(url: str) -> tuple[str | None, str | None]:
    """What a file's extensions tell, such as ("jsonl", "gzip"). Each is None where they do not."""
    extension, compression = extension_and_compression(url)
    return formats_by_extension().get(extension), compression
