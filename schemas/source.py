"""The settings of a source: where its files are, and how their rows become texts."""

import codecs
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.markup import parse_template
from tokenmill.schemas.registry import INPUT_FORMATS
from tokenmill.schemas.settings import Amount, Count, Positive, Settings, Word, about
from tokenmill.schemas.splits import TRAIN, Quota

COLLECTION = "<PCollection>"
STREAM = "-"

if TYPE_CHECKING:
    Format = str
else:
    Format = Literal[*INPUT_FORMATS]


class Source(Settings, frozen=True, kw_only=True):
    """A named corpus, and how to get texts out of it."""

    name: Annotated[Word, about("The source's name in the manifest and the document tables.")]
    paths: Annotated[tuple[Word, ...], about("Files, folders or globs, as paths or fsspec URLs; - for stdin.")] = ()
    data: Annotated[
        Any,
        Meta(extra_json_schema={"not": {}}),
        about("In Python, in place of paths: an iterable of strings or dicts, a frame, a table or a `Dataset`."),
    ] = msgspec.UNSET
    dataset: Annotated[Word | None, about("A dataset on the Hugging Face Hub, in place of paths.", "NAME")] = None
    config: Annotated[Word | None, about("The Hub dataset's configuration.", "NAME")] = None
    revision: Annotated[Word | None, about("The Hub dataset's branch, tag or commit.", "REV")] = None
    data_dir: Annotated[Word | None, about("Read only this folder of the Hub dataset.", "DIR")] = None
    data_files: Annotated[
        tuple[Word, ...] | None, about("Read only these files or globs of the Hub dataset, as train.", "GLOB")
    ] = None
    split: Annotated[Word, about("The split to read of a Hub, save_to_disk or tokenmill dataset.", "NAME")] = TRAIN
    format: Annotated[Format | None, about("The files' format, where the extension does not tell.")] = None
    extensions: Annotated[
        tuple[Word, ...] | None, about("In a folder, read only the files with these extensions.", "EXT")
    ] = None
    records_field: Annotated[Word | None, about("The field of a JSON object that lists the records.", "F")] = None
    text_field: Annotated[Word, about("The field that holds the text; meta.body for a nested one.", "F")] = "text"
    template: Annotated[Word | None, about("Make the text from fields, as in {question}\\n{answer}.", "T")] = None
    markers_in_fields: Annotated[bool | None, about("Span markers in a template's fields count too.")] = None
    chat_field: Annotated[Word | None, about("The field that holds a conversation's messages.", "F")] = None
    prompt_field: Annotated[Word | None, about("The field that holds a prompt, which is not scored.", "F")] = None
    prompt_template: Annotated[
        Word | None, about("Make that prompt from fields, as in {instruction}\\n\\n{input}.", "T")
    ] = None
    completion_field: Annotated[Word | None, about("The field that holds the answer to that prompt.", "F")] = None
    allow_unused: Annotated[
        tuple[Word, ...] | None,
        about("Let this key, field or part of a conversation, such as reasoning, go unused. Repeatable.", "NAME"),
    ] = None
    id_field: Annotated[Word | None, about("A field that identifies a document across edits.", "F")] = None
    group_field: Annotated[Word | None, about("Hold out whole groups by this field, such as a site.", "F")] = None
    where: Annotated[Word | None, about("Keep the rows for which this SQL expression holds.", "EXPR")] = None
    apply: Annotated[
        Word | None,
        about(
            "Call this on each record. It returns the text, a changed conversation's record, or None.",
            "python:MODULE:FUNCTION",
        ),
    ] = None
    apply_files: Annotated[
        tuple[Word, ...] | None, about("A data file that the function reads. A change counts as new code.", "FILE")
    ] = None
    apply_digest: Annotated[Word | None, about("The digest of that code and those files. A run fills it in.")] = None
    keep_field: Annotated[tuple[Word, ...] | None, about("Store this field with each document. Repeatable.", "F")] = (
        None
    )
    encoding: Annotated[Word, about("The encoding of JSON, CSV and text files.", "E")] = "utf-8"
    delimiter: Annotated[Word | None, about("The character between CSV columns.", "C")] = None
    quoting: Annotated[
        Literal["double", "backslash", "none"] | None,
        about(
            "How a quote is written in a quoted CSV or TSV cell, or none if no cell is quoted. Unset, it is doubled."
        ),
    ] = None
    separator: Annotated[Word | None, about("The string between the documents of a text file.", "S")] = None
    source_tokenizer: Annotated[Word | None, about("Decode token ids in the source with this tokenizer.", "T")] = None
    as_is: Annotated[bool, about("Read every listed file, with no check for a likely misreading.")] = False
    limit_docs: Annotated[Positive | None, about("Stop reading a source after this many rows.")] = None
    token_budget: Annotated[Count | None, about("Sample at most this many train tokens from a source.")] = None
    weight: Annotated[Amount | None, about("This source's share of the tokens that are trained on.")] = None
    repeats: Annotated[Amount | None, about("In place of weights: how often an epoch has this source.")] = None
    validation: Annotated[Quota | None, about("This source's own share of the validation split.")] = None

    def __post_init__(self) -> None:
        if isinstance(self.paths, str):
            raise UsageError(f'source "{self.name}": paths takes a list, such as ["corpus/"].')
        if self.dataset and not re.fullmatch(rf"[\w.-]+/[\w.-]+|{COLLECTION}", self.dataset):
            raise UsageError("a Hub dataset is named as OWNER/NAME, without a URL or a revision.")
        if bool(self.paths) + bool(self.dataset) + (self.data is not msgspec.UNSET) != 1:
            raise UsageError(f'source "{self.name}" needs either paths or a dataset or, in Python, data.')
        if STREAM in self.paths and len(self.paths) > 1:
            raise UsageError(f'source "{self.name}": "{STREAM}" is standard input, which needs a source of its own.')
        if self.paths and (self.config or self.revision):
            raise UsageError(f'source "{self.name}": config and revision apply to a Hub dataset only.')
        self._check_choice_of_files()
        self._check_choice_of_text()
        self._check_apply_files()
        if isinstance(self.keep_field, str) or "*" in (self.keep_field or ()):
            raise UsageError(f'source "{self.name}": keep_field takes a list of names, such as ["url"].')
        msgspec.structs.force_setattr(self, "keep_field", tuple(sorted(set(self.keep_field or ()))) or None)
        if self.template:
            parse_template(self.template)
        if self.delimiter and (len(self.delimiter) != 1 or self.delimiter in '"\r\n\0'):
            raise UsageError(f'the delimiter must be one character, and no quote or line end, not "{self.delimiter}".')
        try:
            "".encode(self.encoding)
        except (LookupError, ValueError):
            raise UsageError(f'"{self.encoding}" is not an encoding. Try utf-8, utf-16 or cp1252.') from None

    def _check_choice_of_text(self) -> None:
        ways = {
            "a text field": self.text_field != "text",
            "a template": self.template,
            "a chat field": self.chat_field,
            "a prompt field": self.prompt_field,
            "a prompt template": self.prompt_template,
        }
        given = [name for name, value in ways.items() if value]
        if len(given) > 1:
            raise UsageError(f'source "{self.name}" takes {given[0]} or {given[1]}, not both.')
        if bool(self.prompt_field or self.prompt_template) != bool(self.completion_field):
            raise UsageError(f'source "{self.name}" needs both a prompt field and a completion field, or neither.')
        if self.conversation_fields and self.source_tokenizer:
            raise UsageError(
                f'--source-tokenizer cannot be used with conversations. Remove it from source "{self.name}".'
            )
        if isinstance(self.allow_unused, str):
            raise UsageError(f'source "{self.name}": allow_unused takes a list, such as ["reasoning"].')
        if self.allow_unused and not self.conversation_fields:
            raise UsageError(f'--allow-unused applies to conversations. Remove it from source "{self.name}".')
        msgspec.structs.force_setattr(self, "allow_unused", tuple(sorted(set(self.allow_unused or ()))) or None)
        msgspec.structs.force_setattr(self, "markers_in_fields", self.markers_in_fields or None)

    def _check_apply_files(self) -> None:
        if isinstance(self.apply_files, str):
            raise UsageError(f'source "{self.name}": apply_files takes a list, such as ["blocklist.txt"].')
        if self.apply_files and not self.apply:
            raise UsageError(f'source "{self.name}": --apply-files names what a function reads. Give --apply too.')
        # One stored form, so that recipes with the same meaning compare equal.
        msgspec.structs.force_setattr(self, "apply_files", tuple(sorted(set(self.apply_files or ()))) or None)

    def _check_choice_of_files(self) -> None:
        if isinstance(self.data_files, str) or isinstance(self.extensions, str):
            raise UsageError(f'source "{self.name}": data_files and extensions each take a list.')
        for path in filter(None, (self.data_dir, *(self.data_files or ()))):
            if self.paths:
                raise UsageError(f'source "{self.name}": data_dir and data_files apply to a Hub dataset only.')
            if re.search(r"^[/~\\]|://|::", path) or ".." in path.split("/"):
                raise UsageError("data_dir and data_files are paths inside the Hub dataset, such as data/en.")
        if self.extensions and self.dataset:
            raise UsageError(f'source "{self.name}": extensions apply to folders. For a Hub dataset, give data_files.')
        # One stored form, so that recipes with the same meaning compare equal.
        endings = {f".{each.lower().lstrip('*.')}" for each in self.extensions or ()}
        for ending in endings:
            if not re.fullmatch(r"\.[^./,\s]+", ending):
                raise UsageError(
                    f'"{ending}" is not one extension. Give each without its compression, as in .jsonl .csv.'
                )
        msgspec.structs.force_setattr(self, "extensions", tuple(sorted(endings)) or None)

    @property
    def conversation_fields(self) -> list[str]:
        """The fields that make up a conversation. Empty if the source holds plain texts."""
        in_template = [name for _, name in parse_template(self.prompt_template)] if self.prompt_template else []
        return list(filter(None, (self.chat_field, self.prompt_field, *in_template, self.completion_field)))

    @property
    def is_collection(self) -> bool:
        """Whether the texts came from a user's own pipeline."""
        return self.dataset == COLLECTION

    @property
    def is_spooled(self) -> bool:
        """Whether the texts come from standard input or from memory, and so cannot be read again."""
        return STREAM in self.paths

    def reading_only(self, **changes: Any) -> "Source":
        """Without what has no bearing on how a file is read. A long list of paths would also swell a job's graph."""
        places = ("dataset", "config", "revision", "data_dir", "data_files", "extensions")
        unset = dict.fromkeys((*places, "token_budget", "weight", "repeats", "validation"))
        return msgspec.structs.replace(self, paths=("-",), **unset, **changes)

    @property
    def is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")
