"""Every setting, defined once. Flags, help, the JSON Schema and the reference page follow from these classes."""

import codecs
import re
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tokenmill.schemas.errors import UsageError, listed, suggestion
from tokenmill.schemas.markup import marker_pairs, parse_template
from tokenmill.schemas.registry import EXPORT_FORMATS, INPUT_FORMATS

TRAIN = "train"
VALIDATION = "validation"
COLLECTION = "<PCollection>"
STREAM = "-"
PLAIN = "plain"
_RESERVED_FOLDERS = (TRAIN, "versions", "tokenizer", "ledger", "runs", "work")

if TYPE_CHECKING:
    Format = str
    ExportFormat = str
else:
    Format = Literal[*INPUT_FORMATS]
    ExportFormat = Literal[*EXPORT_FORMATS]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Positive = Annotated[int, Meta(ge=1, le=2**63 - 1)]
Word = Annotated[str, Meta(min_length=1)]
Amount = Annotated[float, Meta(ge=0, le=1e15)]


def about(description: str, metavar: str | tuple[str, str] = "N") -> Meta:
    """Annotates a setting with its help text, and with the name of its value on the command line."""
    return Meta(description=description, extra={"metavar": metavar})


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Quota(Settings, frozen=True, kw_only=True):
    """Which documents to hold out. Give at most one setting; with none, 1% of the documents, at most 50,000."""

    docs: Annotated[Count | None, about("Hold out this many distinct texts, chosen by hash; 0 for none.")] = None
    bytes: Annotated[Positive | None, about("Hold out texts, chosen by hash, until they fill this many bytes.")] = None
    first: Annotated[Positive | None, about("Hold out the first N documents, in order.")] = None
    files: Annotated[tuple[Word, ...], about("Hold out these files, in order.", "GLOB")] = ()
    split: Annotated[Word | None, about("Hold out this split of the source dataset, in order.", "NAME")] = None

    def __post_init__(self) -> None:
        if len(self.given) > 1:
            raise UsageError(f"a held-out split takes one of {listed(self.given)}, not several.")

    @property
    def given(self) -> list[str]:
        return [name for name in Quota.__struct_fields__ if getattr(self, name) not in (None, (), [])]

    @property
    def is_named(self) -> bool:
        """Whether the user says which documents to hold out, and not only how many."""
        return bool(self.names_files or self.first)

    @property
    def names_files(self) -> bool:
        return bool(self.files or self.split)


class Split(Quota, frozen=True, kw_only=True):
    """A named held-out split, or one source's share of it."""

    name: Annotated[Word, about("The split's name, which is also its folder.")]
    source: Annotated[Word | None, about("Take documents from this source only.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", self.name) or self.name in _RESERVED_FOLDERS:
            raise UsageError(
                f'"{self.name}" cannot name a held-out split. Use lower-case letters, digits, "-" and "_", '
                f"and none of {listed(_RESERVED_FOLDERS)}."
            )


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
    completion_field: Annotated[Word | None, about("The field that holds the answer to that prompt.", "F")] = None
    id_field: Annotated[Word | None, about("A field that identifies a document across edits.", "F")] = None
    group_field: Annotated[Word | None, about("Hold out whole groups by this field, such as a site.", "F")] = None
    where: Annotated[Word | None, about("Keep the rows for which this SQL expression holds.", "EXPR")] = None
    apply: Annotated[
        Word | None, about("Call this on each record. It returns the text, or None.", "python:MODULE:FUNCTION")
    ] = None
    apply_digest: Annotated[Word | None, about("The digest of that function's code. A run fills it in.")] = None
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
        }
        if len(given := [name for name, value in ways.items() if value]) > 1:
            raise UsageError(f'source "{self.name}" takes {given[0]} or {given[1]}, not both.')
        if bool(self.prompt_field) != bool(self.completion_field):
            raise UsageError(f'source "{self.name}" needs both a prompt field and a completion field, or neither.')
        if self.conversation_fields and (self.apply or self.source_tokenizer):
            raise UsageError(f'source "{self.name}" holds conversations, and apply and source_tokenizer give texts.')
        msgspec.structs.force_setattr(self, "markers_in_fields", self.markers_in_fields or None)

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
        for ending in (ending for ending in endings if not re.fullmatch(r"\.[^./,\s]+", ending)):
            raise UsageError(f'"{ending}" is not one extension. Give each without its compression, as in .jsonl .csv.')
        msgspec.structs.force_setattr(self, "extensions", tuple(sorted(endings)) or None)

    @property
    def conversation_fields(self) -> list[str]:
        """The fields that make up a conversation. Empty if the source holds plain texts."""
        return list(filter(None, (self.chat_field, self.prompt_field, self.completion_field)))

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


class Export(Settings, frozen=True, kw_only=True):
    """A copy of the dataset in another tool's format."""

    format: Annotated[ExportFormat, about("The format to write.")]
    out: Annotated[Word, about("The folder to write to.", "DIR")]
    name: Annotated[Word | None, about("The dataset's name, in formats whose file names hold one.", "NAME")] = None
    eos_token: Annotated[Word | None, about("The EOS, where one is needed and none is declared.", "S")] = None
    sequence_length: Annotated[Positive | None, about("For hf and mds: rows of this many tokens.")] = None
    tokenizer_name: Annotated[Word | None, about("For datatrove: what nanotron calls the tokenizer.", "NAME")] = None
    discard_mask: Annotated[bool | None, about("Export to a format that cannot hold the dataset's mask.")] = None


class Recipe(Settings, frozen=True, kw_only=True):
    """All that a build needs to know."""

    sources: Annotated[tuple[Source, ...], about("The corpora, in the order in which train holds them.")] = ()
    tokenizer: Annotated[Word, about('A Hub name, a file or folder, or "bytes".', "NAME|PATH")]
    out: Annotated[Word, about("The dataset's folder, as a path or an fsspec URL.", "DIR")]
    nul: Annotated[Literal["strip", "drop", "keep"], about("What to do with a text that holds NUL.")] = "strip"
    filters: Annotated[dict[str, Any], about("The settings of the filters that choose among the rows.")] = {}
    bos_token: Annotated[Word | None, about("The special token that goes before each document.", "S")] = None
    synthetic_bos: Annotated[bool, about("Add a BOS to the vocabulary, at the highest id + 1.")] = False
    eos: Annotated[bool, about("Also put an EOS after each document.")] = False
    eos_token: Annotated[Word | None, about("The EOS, in place of the one that the tokenizer declares.", "S")] = None
    allow_special: Annotated[tuple[Word, ...], about("Encode this special token's spelling as its id.", "S")] = ()
    lossy: Annotated[
        Literal["keep", "drop", "fail"], about("What to do with a document whose tokens do not spell its text.")
    ] = "keep"
    unscored_span: Annotated[
        tuple[str | tuple[str, ...], ...] | None,
        about("Mask the text after OPEN, through the next CLOSE. There may be several pairs.", ("OPEN", "CLOSE")),
    ] = None
    chat_template: Annotated[
        Word | None, about('A chat template in place of the tokenizer\'s own; "plain" for none.', "FILE")
    ] = None
    score: Annotated[
        Literal["all", "last"] | None, about("Which of the assistant's turns to score. Unset, all are.")
    ] = None
    words: Annotated[
        Annotated[int, Meta(ge=1, le=255)] | None, about("With the tokenizer bytes, also store words of up to N bytes.")
    ] = None
    word_rule: Annotated[Word | None, about("How to find them: welt, spaces or python:MODULE:CLASS.", "RULE")] = None
    validation: Annotated[Quota, about("The validation split, for sources that have no quota of their own.")] = Quota()
    validation_from: Annotated[
        Word | None,
        about("Hold out the same texts as this dataset, in all its splits, whatever the quotas.", "DIR[@N]"),
    ] = None
    splits: Annotated[tuple[Split, ...], about("More held-out splits, chosen after validation, in order.")] = ()
    near_copies: Annotated[
        Literal["drop", "keep"], about("What to do with a train document that holds most of a held-out text.")
    ] = "drop"
    decontaminate: Annotated[tuple[Source, ...], about("Texts to keep out of train, such as benchmarks.")] = ()
    split_seed: Annotated[Count, about("Seeds the choice of held-out texts.")] = 0
    sample_seed: Annotated[Count, about("Seeds the sampling that fills a token budget.")] = 0
    shuffle_seed: Annotated[Count | None, about("Shuffle train across all sources and shards.")] = None
    dedup: Annotated[bool, about("Drop exact duplicates from train.")] = False
    shard_tokens: Annotated[Positive, about("Start a new shard after about this many tokens.")] = 100_000_000
    max_bad_rows: Annotated[Count, about("Set up to N bad rows aside in a rejects file.")] = 0
    max_document_bytes: Annotated[
        Annotated[int, Meta(ge=1, le=2_000_000_000)], about("Refuse a document larger than this.")
    ] = 28_000_000
    engine: Annotated[
        Literal["auto", "reference"], about("With reference, only the tokenizer's own library runs. The ids are equal.")
    ] = "auto"
    exports: Annotated[tuple[Export, ...], about("Exports that every build and refresh keeps up to date.")] = ()
    literal_paths: Annotated[
        tuple[Word, ...], about("Paths with *, ? or [ in them that are never globs. A run adds those that exist.")
    ] = ()

    def __post_init__(self) -> None:
        # A single pair has one stored form, so that recipes with the same meaning compare equal.
        pairs = marker_pairs(self.unscored_span)
        msgspec.structs.force_setattr(self, "unscored_span", pairs[0] if len(pairs) == 1 else pairs or None)
        names = [source.name for source in self.sources]
        for listed_names in (names, [source.name for source in self.decontaminate]):
            for name in (name for name, count in Counter(listed_names).items() if count > 1):
                raise UsageError(f'two sources are named "{name}". Give each its own name.')
        for source in self.decontaminate:
            if source.validation or source.token_budget is not None or source.group_field:
                raise UsageError(
                    f'"{source.name}" is only kept out of train, so it takes no validation, budget or groups.'
                )
        for split in self.splits:
            if split.source and split.source not in names:
                raise UsageError(
                    f'split "{split.name}" names the unknown source "{split.source}".{suggestion(split.source, names)}'
                )
        if self.bos_token and self.synthetic_bos:
            raise UsageError("give --bos-token or --synthetic-bos, not both.")
        self._check_kinds_of_data()
        self._check_mixture()
        quotas = Counter((split.name, source.name) for split in self.held_out() for source in self.sources_of(split))
        for (name, source_name), count in quotas.items():
            if count > 1:
                raise UsageError(f'split "{name}" has two quotas for source "{source_name}". Keep one.')

    def _check_kinds_of_data(self) -> None:
        msgspec.structs.force_setattr(self, "score", None if self.score == "all" else self.score)
        if (self.chat_template or self.score) and self.sources and not self.conversation_sources:
            raise UsageError("--chat-template and --score apply to conversations. Give --chat-field or --prompt-field.")
        if self.word_rule and not self.words:
            raise UsageError("--word-rule needs --words, the most bytes that a word may have.")
        if self.words and self.tokenizer not in ("bytes", "-"):
            raise UsageError("a word stream is made of bytes, so --words needs --tokenizer bytes.")

    def _check_mixture(self) -> None:
        for source in (each for each in self.decontaminate if (each.weight, each.repeats) != (None, None)):
            raise UsageError(f'"{source.name}" is only kept out of train, so it takes no weight or repeats.')
        unweighted = [source.name for source in self.sources if source.weight is None]
        if len(unweighted) < len(self.sources):
            if any(source.repeats is not None for source in self.sources):
                raise UsageError("give the sources weights or repeats, not both.")
            if unweighted:
                raise UsageError(f"give {listed(unweighted)} a weight too. With 0, a source is not trained on.")
        if self.sources and all(0 in (source.weight, source.repeats) for source in self.sources):
            raise UsageError("every source has a weight or repeats of 0, so there would be nothing to train on.")

    @property
    def conversation_sources(self) -> list[str]:
        return [source.name for source in self.sources if source.conversation_fields]

    @property
    def has_mask(self) -> bool:
        return bool(self.unscored_span or self.conversation_sources)

    @property
    def marking_templates(self) -> dict[str, str]:
        """For each source in which only its template's span markers count, that template."""
        marking = (source for source in self.sources if self.unscored_span and not source.markers_in_fields)
        return {source.name: source.template for source in marking if source.template}

    @property
    def compares_words(self) -> bool:
        """Whether any text's near copies are kept out of train."""
        return bool(self.decontaminate or (self.near_copies == "drop" and (self.held_out() or self.validation_from)))

    def held_out(self) -> list[Split]:
        """The quotas to fill, in the order in which they choose."""
        own = [
            Split(name=VALIDATION, source=source.name, **msgspec.structs.asdict(source.validation))
            for source in self.sources
            if source.validation
        ]
        if self.validation.given or not (own or any(split.name == VALIDATION for split in self.splits)):
            own.append(Split(name=VALIDATION, **msgspec.structs.asdict(self.validation)))
        return [split for split in (*own, *self.splits) if split.docs != 0]

    @property
    def sources_with_ids(self) -> list[str]:
        return [source.name for source in self.sources if source.id_field]

    @property
    def kept_fields(self) -> list[str]:
        return sorted({name for source in self.sources for name in source.keep_field or ()})

    def sources_of(self, split: Split) -> list[Source]:
        """The sources that a quota draws from."""
        if split.source:
            return [source for source in self.sources if source.name == split.source]
        return [source for source in self.sources if not (split.name == VALIDATION and source.validation)]

    def deciding(self) -> dict[str, Any]:
        """The settings that decide the output, as the manifest stores them."""
        left_out = ("out", *OPERATING, *["filters"] * (not self.filters))
        return {name: value for name, value in plain(self).items() if name not in left_out}


# These decide whether a run succeeds and what else it writes, never what the dataset holds.
OPERATING = ("max_bad_rows", "max_document_bytes", "engine", "exports", "literal_paths")
SOURCE_TABLES = ("sources", "decontaminate")


def plain(value: object) -> Any:
    """The value as JSON would give it back: dicts, lists and scalars."""
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=str))
