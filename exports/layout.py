"""What all export formats share: their settings, the place of the EOS, and the warnings."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from typing import ClassVar, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.schemas import ragged
from tokenmill.schemas.errors import DatasetError, UsageError, listed, suggestion
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Manifest, Shard
from tokenmill.schemas.recipe import TRAIN, Export
from tokenmill.schemas.tables import VOCABULARY, column
from tokenmill.schemas.verdict import Audit
from tokenmill.storage import files, urls
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.dataset.shard_reader import read_documents_table, stream_shard
from tokenmill.storage.work.segments import Documents

Splits = dict[str, list[Shard]]


class Task(msgspec.Struct, frozen=True):
    """What a job does for one shard."""

    split: str
    shard: Shard
    write: bool
    audit: bool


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
    if masked and (settings.sequence_length or not layout.keeps_mask) and not settings.discard_mask:
        raise UsageError(
            f"{name} cannot hold this dataset's mask, so a trainer would score the unscored text too. Export to hf, "
            "olmo or datatrove, or give --discard-mask (discard_mask = true in a recipe's export)."
        )


class Layout(ABC):
    """The base class of export formats. An instance writes one version of a dataset, and is pickled for workers.

    A format implements `paths`, `fill` and `usage`. It overrides `token_file_bytes` unless its first file holds
    nothing but the tokens.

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
    keeps_fields: bool = False
    """Whether the tables that `fill` gets have the dataset's `fields` column."""
    audited_split: ClassVar[str | None] = None
    """The split whose exported files are read back by `audit`."""

    def __init__(self, root: str, manifest: Manifest, settings: Export) -> None:
        check_options(settings, self.options)
        self.root, self.settings, self.out = root, settings, urls.absolute(settings.out)
        self.version, self.recipe, self.tokenizer = manifest.version, manifest.settings, manifest.tokenizer
        self.stored_eos, self.masked = manifest.has_eos, manifest.has_mask
        self.conversation_sources = manifest.conversation_sources
        self.fields_schema = manifest.fields_schema if self.keeps_fields else None
        self.eos_id = self._find_eos() if "eos_token" in self.options else None
        self.keeps_bos = self.eos_id != self.tokenizer.bos_id
        """False if the BOS and the EOS are one id, which would then stand twice between documents."""
        self._growth = 0 if self.eos_id is None else self.keeps_bos - self.stored_eos
        """How many more tokens a document has in the export than in the dataset."""
        self.version_folder = f"versions/{self.version:06d}"

    @abstractmethod
    def paths(self, split: str, shard: Shard) -> list[str]:
        """A shard's immutable files, relative to the export. The first holds the tokens."""

    @abstractmethod
    def fill(self, drafts: list[files.Draft], shard: Shard, table: pa.Table) -> None:
        """Write a shard's files: `drafts` has one for each of `paths`, and `table` a row for each document."""

    @abstractmethod
    def usage(self, splits: Splits) -> list[str]:
        """How to point the trainer at this version's folder."""

    def links(self, split: str, index: int) -> list[str]:
        """For loaders that take a glob or a folder: the names under which they expect a split's nth files."""
        return []

    def constants(self) -> dict[str, bytes]:
        """Immutable files that all versions share."""
        return {}

    def descriptions(self, splits: Splits, up: str) -> dict[str, bytes]:
        """Files that describe this version. `up` leads from their folder to the export's."""
        return {}

    def audit(self, shard: Shard) -> Audit:
        """Read a shard's exported files back, and count their bytes."""
        return Audit()

    def review(self, audit: Audit, *, allow_lossy: bool) -> Review:
        """Judge the sum of the shards' audits."""
        return Review()

    def listed_path(self, split: str, shard: Shard) -> str:
        """The shard's line in its split's list of files."""
        return urls.join(self.out, self.paths(split, shard)[0])

    def version_url(self, name: str) -> str:
        return urls.join(self.out, f"{self.version_folder}/{name}")

    def list_path(self, split: str) -> str:
        return self.version_url(f"{split}.txt")

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(self.tokenizer.dtype).newbyteorder("<")

    def token_file_bytes(self, shard: Shard) -> int | None:
        """The size of a shard's first file, where that is known beforehand."""
        return (shard.tokens + self._growth * shard.documents) * self.dtype.itemsize

    def check(self, shard: Shard) -> None:  # noqa: B027
        """Refuse a shard that the format cannot hold."""

    def write(self, split: str, shard: Shard, scratch: str) -> None:
        """Publish a shard's files, once all that was read of it has matched its checksums."""
        paths = self.paths(split, shard)
        with ExitStack() as stack:
            drafts = [stack.enter_context(files.Draft(scratch)) for _ in paths]
            self.fill(drafts, shard, read_documents_table(self.root, shard, self.fields_schema))
            for draft, path in zip(drafts, paths, strict=True):
                draft.publish(urls.join(self.out, path))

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

    def chunks(self, shard: Shard, table: pa.Table) -> Iterator[Documents]:
        """Read a shard in groups of whole documents."""
        return stream_shard(self.root, shard, table)

    def write_tokens(self, shard: Shard, table: pa.Table, tokens: files.Draft, mask: files.Draft | None = None) -> None:
        """Append a shard's tokens to one file and, if another is given, a byte for each token to that.

        The byte is 0 only in unscored spans. It is 1 for a BOS or EOS, since a model has to learn where documents end.
        A conversation has its own token for that.
        """
        for chunk in self.chunks(shard, table):
            tokens.write(self.tokens_of(chunk))
            if mask:
                assert chunk.text_mask is not None
                flags, offsets = self._reframe(chunk, chunk.text_mask, 1, 1), self.offsets(chunk.table)
                if (rows := np.flatnonzero(self.are_conversations(chunk))).size:
                    flags = flags.copy()
                    flags[offsets[rows + 1] - 1] = 0
                    flags[offsets[rows] if self.keeps_bos else []] = 0
                mask.write(flags)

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

    def warnings(self, splits: Splits) -> Iterator[str]:
        """Yield what the user should know before training on this export."""
        name = self.settings.format
        if self.masked and (self.settings.sequence_length or not self.keeps_mask):
            yield f"this {name} export discards the mask, so a trainer will score the unscored spans too."
        if self.reads_in_order and TRAIN in splits:
            if self.recipe.shuffle_seed is None:
                yield f"train is not shuffled, and {name} loaders read in order. Build with --shuffle-seed."
            elif self.version > 1:
                yield f"what a refresh adds comes last, and {name} loaders read in order. Only a new build mixes it in."
        if self.splits_at_boundary_id and self.conversation_sources:
            yield f"a chat template may write the BOS or EOS inside a document, where {name} loaders see a boundary."
        if self.splits_at_boundary_id and (allowed := self.recipe.allow_special):
            boundary = self.tokenizer.bos_id if self.eos_id is None else self.eos_id
            if boundary in map(self.special_ids().get, allowed):
                yield f"--allow-special lets id {boundary} stand inside a text, where {name} loaders see a boundary."
