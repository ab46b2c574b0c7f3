"""One version of a dataset: its splits, their shards, and the documents in those."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, chain
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.reader.arrays import TokenArray, open_array
from tokenmill.schemas.errors import DatasetError, listed
from tokenmill.schemas.fields import FIELDS
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Manifest, Shard, SplitEntry
from tokenmill.schemas.packed_rows import PackedRows
from tokenmill.schemas.ragged import offsets_of
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import IDENTITY, VOCABULARY, WORD_COUNT, column, conversation_rows
from tokenmill.storage import urls
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.dataset.shard_reader import NPY_HEADER_BYTES, read_documents_table
from tokenmill.storage.dataset.versions import read_manifest, read_page

# Each open shard takes three memory maps, and a process may have only so many.
OPEN_SHARDS = 128


@dataclass(frozen=True, kw_only=True)
class Document:
    """One document, with its origin."""

    tokens: Array
    """With the BOS, and the EOS if the dataset has them."""
    byte_lengths: Array
    """How many bytes of the text each token stands for."""
    text_mask: Array
    """Whether each token is scored text, and not a BOS, an EOS or part of an unscored span."""
    text_bytes: int
    """The size of the text in UTF-8."""
    exact: bool
    """Whether the tokens decode to the text, byte for byte."""
    hash: bytes
    """The text's 128-bit XXH3."""
    identity: bytes | None = None
    """In a dataset with conversations: the hash that decides its split. A conversation's is of its messages."""
    source: str
    file: str | None
    row: int | None
    """Its position in that file, from 0."""
    id: str | None
    """Its id in the source, if it has one."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Each of the dataset's kept fields, with None where the document has no value."""
    word_lengths: Array | None = None
    """In a word stream: how many tokens each word has. The BOS is the first word."""


class Outline(NamedTuple):
    """What a loader needs of a shard's table."""

    offsets: Array
    """Where each document starts among the tokens, and lastly where the last one ends."""
    sources: Array
    """Each document's source, as an index into the shard's sorted sources."""
    word_offsets: Array
    """In a word stream: the same as `offsets`, among the words."""
    conversations: Array
    """Whether each document is a conversation."""
    conversation_count: int


class Sizes(NamedTuple):
    """What a loader needs of a split's list of shards."""

    tokens: dict[str | None, Array]
    """Each source's tokens in each shard, and under None those of all sources."""
    numbers: Array
    """Each shard's number."""
    packed_rows: list[list[PackedRows]]
    has_wide_lengths: bool
    """Whether any token stands for more than 255 bytes."""


class ShardReader:
    """One shard: its three arrays, which are read only as they are sliced, and its table of documents.

    Get one from `SplitReader.shard`. Reading a missing or damaged file raises a DatasetError.
    """

    def __init__(self, root: str, entry: Shard, fields_schema: bytes | None = None, has_chat: bool = False) -> None:
        self._root = root
        self.entry = entry
        self._fields_schema = fields_schema
        self._has_chat = has_chat
        self._outline: Outline | None = None

    @cached_property
    def tokens(self) -> TokenArray:
        """The documents' ids, end to end."""
        return open_array(self._root, self.entry, "tokens")

    @cached_property
    def byte_lengths(self) -> TokenArray:
        """How many bytes of text each token stands for."""
        return open_array(self._root, self.entry, "byte_lengths")

    @cached_property
    def text_mask(self) -> TokenArray:
        """Whether each token is scored text."""
        return open_array(self._root, self.entry, "text_mask")

    @cached_property
    def word_lengths(self) -> TokenArray:
        """In a word stream: how many tokens each word has."""
        return open_array(self._root, self.entry, "word_lengths")

    @cached_property
    def documents(self) -> pa.Table:
        """A row for each document."""
        return read_documents_table(self._root, self.entry, self._fields_schema)

    @property
    def outline(self) -> Outline:
        """Where its documents are, and whose. Unlike the whole table, that is small enough to keep for many shards."""
        # Python 3.11's cached_property would let only one thread at a time read any shard's table.
        if self._outline is None:
            self._outline = self._read_outline()
        return self._outline

    def _read_outline(self) -> Outline:
        columns = ("source", "hash") if self._has_chat else ("source",)
        table = read_documents_table(self._root, self.entry, columns=columns)
        sources = pc.index_in(table["source"], pa.array(sorted(self.entry.sources), pa.string()))
        if sources.null_count:
            raise DatasetError(f"{self.entry.files.documents.path} names a source that the manifest does not.")
        words = column(table, WORD_COUNT.name) if self.entry.files.word_lengths else np.empty(0, int)
        conversations = conversation_rows(table) if self._has_chat else np.zeros(len(table), bool)
        return Outline(
            offsets=offsets_of(column(table, "tokens")),
            sources=sources.to_numpy(),
            word_offsets=offsets_of(words),
            conversations=conversations,
            conversation_count=int(conversations.sum()),
        )

    def document(self, index: int) -> Document:
        """Return the shard's document at `index`, or raise an IndexError."""
        index = range(self.entry.documents)[index]
        (row,) = self.documents.slice(index, 1).to_pylist()
        word_lengths = None
        if self.entry.files.word_lengths:
            first_word, stop_word = self.outline.word_offsets[index : index + 2]
            word_lengths = self.word_lengths[first_word:stop_word]
        span = slice(row["start"], row["start"] + row["tokens"])
        return Document(
            tokens=self.tokens[span],
            byte_lengths=self.byte_lengths[span],
            text_mask=self.text_mask[span],
            fields=row.get(FIELDS) or {},
            identity=row.get(IDENTITY.name),
            word_lengths=word_lengths,
            **{name: row[name] for name in ("text_bytes", "exact", "hash", "source", "file", "row", "id")},
        )


def _running_totals(shards: Sequence[Shard], unit: str) -> list[int]:
    return [0, *accumulate(1 if unit == "shards" else getattr(shard, unit) for shard in shards)]


def _holder(running_totals: Sequence[int], index: int) -> tuple[int, int]:
    """Return the part that holds an index, and the index within that part. The last part also holds the end."""
    part = min(bisect_right(running_totals, index), len(running_totals) - 1) - 1
    return part, index - running_totals[part]


class SplitReader(Sequence[Document]):
    """A split's documents, as a sequence. Get one with `dataset[name]`. An index out of range raises an IndexError."""

    def __init__(
        self, root: str, name: str, entry: SplitEntry, fields_schema: bytes | None = None, has_chat: bool = False
    ) -> None:
        self.root = root
        self.name = name
        self.entry = entry
        self._fields_schema = fields_schema
        self._has_chat = has_chat
        self._page = lru_cache(4)(lambda index: read_page(root, entry.shard_pages[index]))
        self._shard = lru_cache(OPEN_SHARDS)(self._open_shard)
        self._sums_in_page = lru_cache(16)(lambda unit, page: _running_totals(self._shards_in(page), unit))
        self._sums_of_pages = lru_cache(4)(self._sum_pages)

    def __reduce__(self) -> tuple[Any, ...]:
        return SplitReader, (self.root, self.name, self.entry, self._fields_schema, self._has_chat)

    def _open_shard(self, index: int) -> ShardReader:
        return ShardReader(self.root, self.entry_of(index), self._fields_schema, self._has_chat)

    def shard(self, index: int) -> ShardReader:
        """Return the shard at `index`, counting from 0."""
        return self._shard(index)

    def shards(self) -> Iterator[ShardReader]:
        """Return all shards, in order."""
        return map(self.shard, range(self.entry.shard_count))

    def entry_of(self, shard: int) -> Shard:
        """What the manifest says of the shard at this index."""
        return self._find("shards", shard)[1]

    def entries(self) -> Iterator[Shard]:
        """What the manifest says of each shard."""
        pages = map(self._page, range(len(self.entry.shard_pages)))
        return chain(self.entry.shards, chain.from_iterable(pages))

    @cached_property
    def sizes(self) -> Sizes:
        """The shards' sizes, which the manifest has. No shard is read."""
        names: list[str | None] = [None, *self.entry.sources]
        tokens = {name: np.zeros(self.entry.shard_count, np.int64) for name in names}
        numbers = np.zeros(self.entry.shard_count, np.int64)
        packed_rows = []
        has_wide_lengths = False
        for index, shard in enumerate(self.entries()):
            tokens[None][index] = shard.tokens
            for name, totals in shard.sources.items():
                tokens[name][index] = totals.tokens
            numbers[index] = shard.number
            packed_rows.append(shard.packed_rows)
            has_wide_lengths |= shard.files.byte_lengths.bytes != NPY_HEADER_BYTES + shard.tokens
        return Sizes(tokens, numbers, packed_rows, has_wide_lengths)

    def locate_document(self, index: int) -> tuple[int, int]:
        """The shard that holds the split's document of this index, and its index there."""
        shard, _, within = self._find("documents", index)
        return shard, within

    def locate_token(self, position: int) -> tuple[int, int]:
        """The shard that holds this position in the split's tokens, and the position there."""
        shard, _, within = self._find("tokens", position)
        return shard, within

    def before(self, shard: int, unit: Literal["documents", "tokens"]) -> int:
        """How many documents or tokens the shards before this one hold."""
        page, index_in_page = _holder(self._sums_of_pages("shards"), shard)
        return self._sums_of_pages(unit)[page] + self._sums_in_page(unit, page)[index_in_page]

    def _shards_in(self, page: int) -> list[Shard]:
        """A list of shards that has no pages counts as one page."""
        return self._page(page) if self.entry.shard_pages else self.entry.shards

    def _sum_pages(self, unit: str) -> list[int]:
        if not self.entry.shard_pages:
            return [0, self._sums_in_page(unit, 0)[-1]]
        return [0, *accumulate(getattr(page, unit) for page in self.entry.shard_pages)]

    def _find(self, unit: str, index: int) -> tuple[int, Shard, int]:
        """Return the index and the entry of the shard that holds a shard, document or token, and its index there."""
        if not 0 <= index < self._sums_of_pages(unit)[-1]:
            raise IndexError(f'split "{self.name}" has no index {index:,} among its {unit}')
        page, index_in_page = _holder(self._sums_of_pages(unit), index)
        sums = self._sums_in_page(unit, page)
        if index_in_page >= sums[-1]:
            raise IndexError(f'split "{self.name}" lists fewer {unit} than it counts')
        shard, index_in_shard = _holder(sums, index_in_page)
        return self._sums_of_pages("shards")[page] + shard, self._shards_in(page)[shard], index_in_shard

    def __len__(self) -> int:
        return self.entry.documents

    @overload
    def __getitem__(self, index: int) -> Document: ...
    @overload
    def __getitem__(self, index: slice) -> list[Document]: ...
    def __getitem__(self, index: int | slice) -> Document | list[Document]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        shard, within = self.locate_document(index + len(self) if index < 0 else index)
        return self.shard(shard).document(within)


class Dataset:
    """One version of a dataset. Get one from `Dataset.open`, and a split with `dataset["train"]`.

    Attributes:
        root: The dataset's folder.
        manifest: The version's settings, counts and files.
        splits: Each split, by name.
    """

    def __init__(self, root: str, manifest: Manifest) -> None:
        self.root = root
        self.manifest = manifest
        has_chat = manifest.tokenizer.chat is not None
        self.splits = {
            name: SplitReader(root, name, entry, manifest.fields_schema, has_chat)
            for name, entry in manifest.splits.items()
        }

    @classmethod
    def open(cls, url: object, version: int | None = None) -> "Dataset":
        """Open a dataset.

        Args:
            url: Its folder, as a path or an fsspec URL.
            version: By default the current one.

        Returns:
            That version. Later refreshes do not change what it reads.

        Raises:
            DatasetError: There is no such dataset or version, or its manifest is damaged or too new.
            StorageError: The storage cannot be read.
        """
        root = urls.absolute(str(url))
        return cls(root, read_manifest(root, version))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self.root, self.manifest)

    def __getitem__(self, split: str) -> SplitReader:
        """Return a split, or raise a DatasetError that lists the splits there are."""
        if split not in self.splits:
            raise DatasetError(f'{self.root} has no split "{split}" (found: {listed(self.splits)}).')
        return self.splits[split]

    def conversation_sources(self, split: str) -> set[str]:
        """Return the sources that have conversations in a split."""
        reader = self[split]
        if self.manifest.tokenizer.chat is None:
            return set()
        if split == TRAIN:
            sources = self.manifest.settings.sources
            in_recipe = {each.name for each in sources if each.chat_field or each.completion_field}
            return in_recipe.intersection(reader.entry.sources)
        # A held-out split keeps the documents of a source that has left the recipe, so only its tables can tell.
        found = set()
        for shard in reader.shards():
            names = sorted(shard.entry.sources)
            found |= {names[index] for index in np.unique(shard.outline.sources[shard.outline.conversations])}
        return found

    @cached_property
    def vocabulary(self) -> pa.Table:
        """One row for each id: `id`, `bytes`, `special`, `unknown` and `gap`."""
        return read_listed_table(self.root, self.manifest.tokenizer.vocabulary, VOCABULARY)

    @cached_property
    def _pieces(self) -> list[bytes | None]:
        pieces: list[bytes | None] = self.vocabulary["bytes"].to_pylist()
        return pieces

    def spell(self, document: Document) -> bytes:
        """Decode a document with the vocabulary table, and so without a tokenizer library.

        Args:
            document: One of this dataset's documents.

        Returns:
            Its tokens' bytes. They are its text if it is exact and the tokenizer is context-free.
        """
        ids = document.tokens[1 : len(document.tokens) - self.manifest.has_eos]
        spelt = b"".join(self._pieces[token] or b"" for token in ids.tolist())
        return spelt.removeprefix(b" ") if self.manifest.tokenizer.dummy_prefix else spelt
