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
from tokenmill.schemas.ragged import offsets_of
from tokenmill.schemas.tables import IDENTITY, VOCABULARY, WORD_COUNT, column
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


class Sizes(NamedTuple):
    """What a loader needs of a split's list of shards."""

    tokens: dict[str | None, Array]
    """Each source's tokens in each shard, and under None those of all sources."""
    has_wide_lengths: bool
    """Whether any token stands for more than 255 bytes."""


class ShardReader:
    """One shard: its three arrays, which are read only as they are sliced, and its table of documents.

    Get one from `SplitReader.shard`. Reading a missing or damaged file raises a DatasetError.
    """

    def __init__(self, root: str, entry: Shard, fields_schema: bytes | None = None) -> None:
        self._root, self.entry, self._fields_schema = root, entry, fields_schema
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
            table = read_documents_table(self._root, self.entry, columns=("source",))
            sources = pc.index_in(table["source"], pa.array(sorted(self.entry.sources), pa.string()))
            if sources.null_count:
                raise DatasetError(f"{self.entry.files.documents.path} names a source that the manifest does not.")
            words = column(table, WORD_COUNT.name) if self.entry.files.word_lengths else np.empty(0, int)
            self._outline = Outline(offsets_of(column(table, "tokens")), sources.to_numpy(), offsets_of(words))
        return self._outline

    def document(self, index: int) -> Document:
        """Return the shard's document at `index`, or raise an IndexError."""
        index = range(self.entry.documents)[index]
        (row,) = self.documents.slice(index, 1).to_pylist()
        words = slice(*self.outline.word_offsets[index : index + 2]) if self.entry.files.word_lengths else None
        span = slice(row["start"], row["start"] + row["tokens"])
        return Document(
            tokens=self.tokens[span],
            byte_lengths=self.byte_lengths[span],
            text_mask=self.text_mask[span],
            fields=row.get(FIELDS) or {},
            identity=row.get(IDENTITY.name),
            word_lengths=words and self.word_lengths[words],
            **{name: row[name] for name in ("text_bytes", "exact", "hash", "source", "file", "row", "id")},
        )


class SplitReader(Sequence[Document]):
    """A split's documents, as a sequence. Get one with `dataset[name]`. An index out of range raises an IndexError."""

    def __init__(self, root: str, name: str, entry: SplitEntry, fields_schema: bytes | None = None) -> None:
        self.root, self.name, self.entry, self._fields_schema = root, name, entry, fields_schema
        self._page = lru_cache(4)(lambda index: read_page(root, entry.shard_pages[index]))
        self._shard = lru_cache(OPEN_SHARDS)(lambda index: ShardReader(root, self.entry_of(index), fields_schema))
        self._sums = lru_cache(16)(self._prefix_sums)

    def __reduce__(self) -> tuple[Any, ...]:
        return SplitReader, (self.root, self.name, self.entry, self._fields_schema)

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
        tokens, wide = {name: np.zeros(self.entry.shard_count, np.int64) for name in names}, False
        for index, shard in enumerate(self.entries()):
            tokens[None][index] = shard.tokens
            for name, totals in shard.sources.items():
                tokens[name][index] = totals.tokens
            wide |= shard.files.byte_lengths.bytes != NPY_HEADER_BYTES + shard.tokens
        return Sizes(tokens, wide)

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
        if not self.entry.shard_pages:
            return self._sums(unit, None)[shard]
        firsts = self._sums("shards", -1)
        page = bisect_right(firsts, shard) - 1
        return self._sums(unit, -1)[page] + self._sums(unit, page)[shard - firsts[page]]

    def _shards_in(self, page: int | None) -> list[Shard]:
        return self.entry.shards if page is None else self._page(page)

    def _prefix_sums(self, unit: str, page: int | None) -> list[int]:
        """Running totals of `unit` over one page's shards, over all pages (-1), or over an unpaged list (None)."""
        items = self.entry.shard_pages if page == -1 else self._shards_in(page)
        return [0, *accumulate(getattr(item, unit, 1) for item in items)]

    def _find(self, unit: str, index: int) -> tuple[int, Shard, int]:
        def search(page: int | None, at: int) -> tuple[int, int]:
            sums = self._sums(unit, page)
            if not 0 <= at < sums[-1]:
                raise IndexError(f'split "{self.name}" has no index {index:,} among its {unit}')
            found = bisect_right(sums, at) - 1
            return found, at - sums[found]

        page, within = search(-1, index) if self.entry.shard_pages else (None, index)
        found, within = search(page, within)
        return found + (self._sums("shards", -1)[page] if page else 0), self._shards_in(page)[found], within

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
        self.root, self.manifest = root, manifest
        self.splits = {
            name: SplitReader(root, name, entry, manifest.fields_schema) for name, entry in manifest.splits.items()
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
