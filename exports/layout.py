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
from tokenmill.schemas.recipe import TRAIN, VALIDATION, Export
from tokenmill.schemas.tables import VOCABULARY, column
from tokenmill.schemas.verdict import Audit
from tokenmill.storage import files, urls
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.dataset.shard_reader import read_documents_table, stream_shard
from tokenmill.storage.work.segments import Documents

Splits = dict[str, list[Shard]]


class Task(msgspec.Struct, frozen=True):
    split: str
    shard: Shard
    write: bool
    audit: bool


class Review(NamedTuple):
    """What a format makes of its audit."""

    reports: dict[str, bytes] = {}  # noqa: RUF012
    warnings: tuple[str, ...] = ()
    error: DatasetError | None = None


def check_options(settings: Export, accepted: tuple[str, ...]) -> None:
    for option in ("name", "eos_token", "sequence_length"):
        if getattr(settings, option) is not None and option not in accepted:
            raise UsageError(f"the {settings.format} format has no use for --{option.replace('_', '-')}. Leave it out.")
    if settings.name and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", settings.name):
        raise UsageError(f'"{settings.name}" cannot be part of a file name. Use letters, digits, ".", "-" and "_".')
    if settings.sequence_length == 1:
        raise UsageError("--sequence-length must be at least 2: each row starts with a BOS.")


class Layout(ABC):
    """One version of a dataset in one format. It is small enough to travel in a job's graph."""

    options: ClassVar[tuple[str, ...]] = ()
    """The optional settings that the format takes. One that takes `eos_token` ends each document with an EOS."""
    reads_in_order: ClassVar[bool] = False
    validation_tokens: ClassVar[int] = 0
    """How many its usual loader scores."""
    audited_split: ClassVar[str | None] = None
    """The split whose exported files are read back by `audit`."""

    def __init__(self, root: str, manifest: Manifest, settings: Export) -> None:
        check_options(settings, self.options)
        self.root, self.settings, self.out = root, settings, urls.absolute(settings.out)
        self.version, self.recipe, self.tokenizer = manifest.version, manifest.settings, manifest.tokenizer
        self.stored_eos, self.masked = manifest.has_eos, manifest.has_mask
        self.eos_id = self._find_eos() if "eos_token" in self.options else None

    @abstractmethod
    def paths(self, split: str, shard: Shard) -> list[str]:
        """A shard's immutable files, relative to the export. The first holds the tokens."""

    @abstractmethod
    def fill(self, drafts: list[files.Draft], shard: Shard, table: pa.Table) -> None:
        """Write the content of those files."""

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
        return urls.join(self.out, self.paths(split, shard)[0])

    @property
    def version_folder(self) -> str:
        return f"versions/{self.version:06d}"

    def version_url(self, name: str) -> str:
        return urls.join(self.out, f"{self.version_folder}/{name}")

    def list_path(self, split: str) -> str:
        return self.version_url(f"{split}.txt")

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype(self.tokenizer.dtype).newbyteorder("<")

    @property
    def keeps_mask(self) -> bool:
        return False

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
            self.fill(drafts, shard, read_documents_table(self.root, shard))
            for draft, path in zip(drafts, paths, strict=True):
                draft.publish(urls.join(self.out, path))

    def vocabulary(self) -> pa.Table:
        return read_listed_table(self.root, self.tokenizer.vocabulary, VOCABULARY)

    def special_ids(self) -> dict[str, int]:
        vocabulary = self.vocabulary()
        rows = vocabulary.filter(pc.field("special")).to_pylist()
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

    @property
    def keeps_bos(self) -> bool:
        return self.eos_id != self.tokenizer.bos_id

    @property
    def _growth(self) -> int:
        """How many more tokens a document has in the export than in the dataset."""
        return 0 if self.eos_id is None else self.keeps_bos - self.stored_eos

    def offsets(self, table: pa.Table) -> Array:
        """Where each document starts in the export, and lastly where the last one ends."""
        return ragged.offsets_of(column(table, "tokens") + self._growth)

    def chunks(self, shard: Shard, table: pa.Table) -> Iterator[Documents]:
        return stream_shard(self.root, shard, table)

    def tokens_of(self, chunk: Documents) -> Array:
        tokens = chunk.tokens
        if self.eos_id is not None:
            tokens = self._reframe(chunk, tokens, self.tokenizer.bos_id, self.eos_id)
        return tokens.astype(self.dtype, copy=False)

    def loss_mask_of(self, chunk: Documents) -> Array:
        """False in unscored spans only, since a model has to learn where documents end."""
        assert chunk.text_mask is not None
        return self._reframe(chunk, chunk.text_mask, 1, 1)

    def _reframe(self, chunk: Documents, values: Array, head: int, tail: int) -> Array:
        sizes = column(chunk.table, "tokens")
        inner = sizes - 1 - self.stored_eos
        text = ragged.take(values, ragged.offsets_of(sizes)[:-1] + 1, inner)
        return ragged.enclose(text, ragged.offsets_of(inner), [head] * self.keeps_bos, [tail])

    def warnings(self, splits: Splits) -> Iterator[str]:
        name = self.settings.format
        if self.masked and not self.keeps_mask:
            yield f"this {name} export discards the mask, so a trainer will score the unscored spans too."
        if self.reads_in_order and TRAIN in splits:
            if self.recipe.shuffle_seed is None:
                yield f"train is not shuffled, and {name} loaders read in order. Build with --shuffle-seed."
            elif self.version > 1:
                yield f"what a refresh adds comes last, and {name} loaders read in order. Only a new build mixes it in."
        tokens = sum(shard.tokens for shard in splits.get(VALIDATION, ()))
        if tokens < self.validation_tokens:
            yield (
                f"validation has {tokens:,} tokens, and modded-nanogpt and its kin read a fixed "
                f"{self.validation_tokens:,}. Lower that number, or build with more --validation-bytes."
            )
        if allowed := self.recipe.allow_special:
            boundary = self.tokenizer.bos_id if self.eos_id is None else self.eos_id
            if name != "hf" and boundary in map(self.special_ids().get, allowed):
                yield f"--allow-special lets id {boundary} stand inside a text, where {name} loaders see a boundary."
