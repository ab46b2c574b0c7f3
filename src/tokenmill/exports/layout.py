"""What all export formats share: their settings, the pass over the shards, the place of the EOS, and the warnings."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.exports.file_sets import FileSet, Splits, Task, file_set, renamed
from tokenmill.schemas import ragged
from tokenmill.schemas.errors import DatasetError, UsageError, listed, suggestion
from tokenmill.schemas.export import Export
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Manifest, Shard
from tokenmill.schemas.mixture import mixture_of
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import VOCABULARY, column
from tokenmill.schemas.verdict import Audit
from tokenmill.storage import urls
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.dataset.shard_reader import read_documents_table, stream_shard
from tokenmill.storage.files import Draft
from tokenmill.storage.work.segments import Documents

Append = Callable[[Documents], object]
"""Writes the next documents of a set."""
LOST_TEXT = "lost_text"
"""For a format that `needs_texts`: the column with the text of each lossy document, where the sources have it."""


class Review(NamedTuple):
    """A format's verdict on its audit: files to add to the export, warnings, and the error if it failed."""

    reports: dict[str, bytes] = {}  # noqa: RUF012
    warnings: tuple[str, ...] = ()
    error: DatasetError | None = None


def check_options(settings: Export, accepted: tuple[str, ...]) -> None:
    """Raise a UsageError for a setting that has a wrong value, or that is not among the format's `accepted` ones."""
    for option, value in msgspec.structs.asdict(settings).items():
        if value is not None and option not in ("format", "out", "discard_mask", *accepted):
            raise UsageError(f"the {settings.format} format has no use for --{option.replace('_', '-')}. Leave it out.")
    if settings.name and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", settings.name):
        raise UsageError(f'"{settings.name}" cannot be part of a file name. Use letters, digits, ".", "-" and "_".')
    if settings.sequence_length == 1:
        raise UsageError("--sequence-length must be at least 2: each row starts with a BOS.")


def check_mask(settings: Export, layout: "type[Layout]", *, masked: bool, conversations: bool) -> None:
    """Raise a UsageError if a new export would lose the mask without being asked to, or cut conversations."""
    name = f"the {settings.format} format"
    name += " with --sequence-length" * bool(settings.sequence_length)
    if conversations and (settings.sequence_length or not layout.takes_conversations):
        raise UsageError(f"{name} cannot keep conversations whole. Export to hf, with a row for each.")
    if masked and not layout.holds_mask(settings) and not settings.discard_mask:
        raise UsageError(
            f"{name} cannot hold this dataset's mask, so a trainer would score the unscored text too. Export to hf, "
            "mds, olmo or datatrove, or give --discard-mask (discard_mask = true in a recipe's export)."
        )


def as_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _sources(shard: Shard, by_source: bool) -> list[str | None]:
    return [*shard.sources] if by_source else [None]


def _chosen(chunk: Documents, rows: Array) -> Documents:
    if len(rows) == len(chunk.table):
        return chunk
    assert chunk.text_mask is not None
    sizes = column(chunk.table, "tokens")
    starts, arrays = ragged.offsets_of(sizes)[rows], (chunk.tokens, chunk.byte_lengths, chunk.text_mask)
    tokens, lengths, mask = (ragged.take(values.view(f"u{values.itemsize}"), starts, sizes[rows]) for values in arrays)
    return Documents(chunk.table.take(rows), tokens, lengths, mask.view(bool))


def _no_texts(shard: Shard) -> dict[bytes, bytes]:
    return {}


class Layout(ABC):
    """The base class of export formats. An instance writes one version of a dataset, and is pickled for workers.

    A format implements `paths`, `writer` and `usage`. It overrides `token_file_bytes` unless its first file holds
    nothing but the tokens, and `divide` unless it has a set of files for each shard.

    Args:
        root: The dataset's folder.
        manifest: The version to export.
        settings: The export's folder and options.

    Raises:
        UsageError: The format does not take one of the options, or needs an EOS that the tokenizer lacks.
    """

    options: ClassVar[tuple[str, ...]] = ()
    """The optional settings that the format takes. One that takes `eos_token` ends each document with an EOS."""
    reads_in_order: ClassVar[bool] = False
    """Whether its loaders do not shuffle."""
    splits_at_boundary_id: ClassVar[bool] = True
    """Whether its loaders find documents by searching the tokens for the BOS or EOS."""
    keeps_mask: ClassVar[bool] = False
    """Whether it stores which tokens are scored."""
    takes_conversations: ClassVar[bool] = True
    keeps_fields: ClassVar[bool] = False
    """Whether it stores the documents' kept fields."""
    mixes: ClassVar[bool] = False
    """Whether its loaders can follow a recipe's mixture. Each source then gets files of its own."""
    has_top_level: ClassVar[bool] = True
    """Whether `tokenmill export` also puts a version's names at the top of the export."""
    needs_texts: ClassVar[bool] = False
    """Whether it needs the texts that lossy documents were made from. The job then fills in `lost_texts`."""
    audited_split: ClassVar[str | None] = None
    """The split whose exported files are read back by `audit`."""

    def __init__(self, root: str, manifest: Manifest, settings: Export) -> None:
        check_options(settings, self.options)
        self.root, self.settings, self.out = root, settings, urls.absolute(settings.out)
        self.version, self.recipe, self.tokenizer = manifest.version, manifest.settings, manifest.tokenizer
        self.split_names, self.fingerprint = list(manifest.splits), manifest.fingerprint
        self.stored_eos, self.masked = manifest.has_eos, manifest.has_mask
        self.conversation_sources = manifest.conversation_sources
        self.fields_schema = manifest.fields_schema if self.keeps_fields and not settings.sequence_length else None
        self.mixture = mixture_of(manifest)
        self.lost_texts: Callable[[Shard], dict[bytes, bytes]] = _no_texts
        """For a shard, the texts of its lossy documents by their hashes."""
        self.eos_id = self._find_eos() if "eos_token" in self.options else None
        self.keeps_bos = self.eos_id != self.tokenizer.bos_id
        """False if the BOS and the EOS are one id, which would then stand twice between documents."""
        self._growth = 0 if self.eos_id is None else self.keeps_bos - self.stored_eos
        """How many more tokens a document has in the export than in the dataset."""
        self.version_folder = f"versions/{self.version:06d}"

    @classmethod
    def holds_mask(cls, settings: Export) -> bool:
        return cls.keeps_mask and not settings.sequence_length

    @property
    def follows_mixture(self) -> bool:
        return self.mixes and bool(self.mixture)

    @abstractmethod
    def paths(self, files: FileSet) -> list[str]:
        """A set's immutable files, relative to the export. The first holds the tokens."""

    @abstractmethod
    def writer(self, files: FileSet, drafts: list[Draft]) -> AbstractContextManager[Append]:
        """Write a set's files, whose documents come in order while it is open. `drafts` has one for each of `paths`."""

    @abstractmethod
    def usage(self, splits: Splits) -> list[str]:
        """How to point the trainer at this version's folder. Lines of code are indented, below one that says whose."""

    def divide(self, split: str, shards: list[Shard]) -> list[FileSet]:
        """Divide a split into sets of files, in order. Raises a UsageError if the format cannot hold it."""
        by_source = self.follows_mixture and split == TRAIN
        return [file_set(split, [shard], source) for shard in shards for source in _sources(shard, by_source)]

    @property
    def variant(self) -> object:
        """What else decides the files' content and may differ between versions. If there is any, it names them too."""
        return self.fields_schema

    def file_sets(self, split: str, shards: list[Shard]) -> list[FileSet]:
        return [renamed(files, self.variant) if self.variant else files for files in self.divide(split, shards)]

    def links(self, sets: list[FileSet]) -> dict[str, str]:
        """For loaders that take a glob or a folder: the names under which they expect a split's files."""
        return {}

    def constants(self) -> dict[str, bytes]:
        """Immutable files that all versions share."""
        return {}

    def descriptions(self, splits: Splits, up: str) -> dict[str, bytes]:
        """Files that describe this version, once its sets are written. `up` leads from their folder to the export's."""
        return {}

    def lists(self, splits: Splits) -> dict[str, bytes]:
        """Files of the version's folder that say where the sets are. They change if the export moves."""
        lists = {
            f"{split}.txt": "".join(f"{self.listed_path(each)}\n" for each in sets) for split, sets in splits.items()
        }
        found = {name: text.encode() for name, text in lists.items()}
        return found | ({"mixture.json": as_json(self._mixture(splits[TRAIN]))} if self.follows_mixture else {})

    def _mixture(self, sets: list[FileSet]) -> list[dict[str, Any]]:
        paths = {name: [self.listed_path(each) for each in sets if each.source == name] for name in self.mixture}
        return [{"source": name, **share._asdict(), "paths": paths[name]} for name, share in self.mixture.items()]

    def audit(self, files: FileSet, shard: Shard) -> Audit:
        """Read back the files that hold one shard, and count their bytes."""
        return Audit()

    def review(self, audit: Audit, *, allow_lossy: bool) -> Review:
        """Judge the sum of the shards' audits."""
        return Review()

    def listed_path(self, files: FileSet) -> str:
        """The set's line in its split's list of files."""
        return urls.join(self.out, self.paths(files)[0])

    def version_url(self, name: str) -> str:
        return urls.join(self.out, f"{self.version_folder}/{name}")

    def list_path(self, split: str) -> str:
        return self.version_url(f"{split}.txt")

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(self.tokenizer.dtype).newbyteorder("<")

    def exported_tokens(self, files: FileSet) -> int:
        return files.tokens + self._growth * files.documents

    def token_file_bytes(self, files: FileSet) -> int | None:
        """The size of a set's first file, where that is known beforehand."""
        return self.exported_tokens(files) * self.dtype.itemsize

    def write(self, task: Task, scratch: str) -> None:
        """Publish a task's files, once all that was read for them has matched its checksums."""
        with ExitStack() as open_drafts:
            drafts = {
                each: [open_drafts.enter_context(Draft(scratch)) for _ in self.paths(each)] for each in task.write
            }
            with ExitStack() as writers:
                appends = {each: writers.enter_context(self.writer(each, drafts[each])) for each in task.write}
                for each, documents in self._documents(task):
                    appends[each](documents)
            for each in task.write:
                for draft, path in zip(drafts[each], self.paths(each), strict=True):
                    draft.publish(urls.join(self.out, path))

    def _documents(self, task: Task) -> Iterator[tuple[FileSet, Documents]]:
        """Read each shard once, in groups of whole documents, and give each set its own."""
        passed = dict.fromkeys(task.write, 0)
        for shard in task.shards:
            sets = [each for each in task.write if shard.number in each.shards]
            table = read_documents_table(self.root, shard, self.fields_schema)
            if self.needs_texts:
                texts = map(self.lost_texts(shard).get, table["hash"].to_pylist())
                table = table.append_column(LOST_TEXT, pa.array(texts, pa.large_binary()))
            for chunk in stream_shard(self.root, shard, table) if sets else ():
                for each in sets:
                    rows = np.arange(len(chunk.table))
                    if each.source is not None:
                        rows = rows[pc.equal(chunk.table["source"], each.source).to_numpy()]
                    first, passed[each] = each.first - passed[each], passed[each] + len(rows)
                    if len(rows := rows[max(first, 0) : max(first + each.documents, 0)]):
                        yield each, _chosen(chunk, rows)

    def vocabulary(self) -> pa.Table:
        return read_listed_table(self.root, self.tokenizer.vocabulary, VOCABULARY)

    def special_ids(self) -> dict[str, int]:
        rows = self.vocabulary().filter(pc.field("special")).to_pylist()
        return {(row["bytes"] or b"").decode(errors="replace"): row["id"] for row in rows}

    def _find_eos(self) -> int:
        token = self.settings.eos_token
        if token is None and self.tokenizer.eos_id is not None:
            return self.tokenizer.eos_id
        special = self.special_ids()
        if token is None:
            raise UsageError(
                f"the {self.settings.format} format ends each document with an EOS, and this tokenizer declares none. "
                f"Name one with --eos-token (eos_token in a recipe's export): {listed(special)}."
            )
        if token not in special:
            raise UsageError(
                f'--eos-token "{token}" is not a special token of this tokenizer.{suggestion(token, special)} '
                f"Its special tokens are {listed(special)}."
            )
        return special[token]

    def offsets(self, table: pa.Table) -> Array:
        """Where each document starts in the export, and lastly where the last one ends."""
        return ragged.offsets_of(column(table, "tokens") + self._growth)

    def mask_of(self, chunk: Documents) -> Array:
        """Return a flag for each of `tokens_of` the documents, for a format that ends each with an EOS.

        It is false only in unscored spans. It is true for a BOS or EOS, since a model has to learn where documents end.
        A conversation has its own token for that.
        """
        assert chunk.text_mask is not None
        flags, offsets = self._reframe(chunk, chunk.text_mask, 1, 1), self.offsets(chunk.table)
        if (rows := np.flatnonzero(self.are_conversations(chunk))).size:
            flags = flags.copy()
            flags[offsets[rows + 1] - 1] = 0
            flags[offsets[rows] if self.keeps_bos else []] = 0
        return flags

    def are_conversations(self, chunk: Documents) -> Array:
        found: Array = pc.is_in(chunk.table["source"], pa.array(self.conversation_sources, pa.string())).to_numpy()
        return found

    def tokens_of(self, chunk: Documents) -> Array:
        """Return the documents' tokens in the format's type, with an EOS after each if the format needs one."""
        tokens = chunk.tokens
        if self.eos_id is not None:
            tokens = self._reframe(chunk, tokens, self.tokenizer.bos_id, self.eos_id)
        return tokens.astype(self.dtype, copy=False)

    def _reframe(self, chunk: Documents, values: Array, head: int, tail: int) -> Array:
        """Replace the values at each document's stored BOS and EOS with `head`, if the BOS is kept, and `tail`."""
        sizes = column(chunk.table, "tokens")
        inner = sizes - 1 - self.stored_eos
        text = ragged.take(values, ragged.offsets_of(sizes)[:-1] + 1, inner)
        return ragged.enclose(text, ragged.offsets_of(inner), [head] * self.keeps_bos, [tail])

    def loader_warnings(self, splits: Splits) -> Iterator[str]:
        """Yield the warnings that are particular to this format."""
        yield from ()

    def warnings(self, splits: Splits) -> Iterator[str]:
        """Yield what the user should know before training on this export."""
        name = self.settings.format
        if self.masked and not self.holds_mask(self.settings):
            yield f"this {name} export discards the mask, so a trainer will score the unscored spans too."
        if TRAIN not in splits:
            yield "the dataset has no train split, so this export serves only to evaluate."
        if urls.is_glob(self.out):
            yield "its folder's name has a *, ? or [, which several trainers take for a glob. Rename it if one fails."
        if self.mixture and not self.follows_mixture:
            yield f"this {name} export cannot follow the recipe's mixture: it has each source once. Set token budgets."
        if self.reads_in_order and TRAIN in splits:
            if self.recipe.shuffle_seed is None:
                yield f"train is not shuffled, and {name} loaders read in order. Build with --shuffle-seed."
            elif self.version > 1:
                yield f"what a refresh adds comes last, and {name} loaders read in order. Only a new build mixes it in."
        yield from self.loader_warnings(splits)
        if self.splits_at_boundary_id and self.conversation_sources:
            yield f"a chat template may write the BOS or EOS inside a document, where {name} loaders see a boundary."
        if self.splits_at_boundary_id and (allowed := self.recipe.allow_special):
            boundary = self.tokenizer.bos_id if self.eos_id is None else self.eos_id
            if boundary in map(self.special_ids().get, allowed):
                yield f"--allow-special lets id {boundary} stand inside a text, where {name} loaders see a boundary."
