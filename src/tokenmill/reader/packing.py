"""What each `packing` stands for: how a split is cut into rows, and which fields a batch has by default."""

from collections.abc import Collection, Iterable
from typing import Literal, get_args

from tokenmill.reader.batches import Batch
from tokenmill.reader.dataset import Dataset, SplitReader
from tokenmill.reader.rows import Packs, Rows, WholePacks, Windows, WordPacks
from tokenmill.schemas.errors import UsageError, counted, listed, suggestion

Packing = Literal["concatenate", "documents", "whole", "words"]


def _conversations(dataset: Dataset, split: SplitReader) -> set[str]:
    return split.entry.sources.keys() & dataset.manifest.conversation_sources


def default_packing(dataset: Dataset, split: SplitReader) -> Packing:
    return "whole" if _conversations(dataset, split) else "concatenate"


def wanted_fields(
    fields: Collection[str] | None, dataset: Dataset, split: SplitReader, *, has_sources: bool
) -> set[str]:
    """The caller's fields, or by default all. Of those, `source_ids` comes only where it costs nothing more."""
    if fields is None:
        return set(Batch._fields) - (set() if has_sources or _conversations(dataset, split) else {"source_ids"})
    names = [fields] if isinstance(fields, str) else list(fields)
    for name in (name for name in names if name not in Batch._fields):
        hint = suggestion(str(name), Batch._fields) or f" It has {listed(Batch._fields)}."
        raise UsageError(f'a batch has no field "{name}".{hint}')
    return set(names)


class RowCutter:
    """Gives the rows of a source, or with None of all sources, in some shards. Each is made once."""

    def __init__(self, dataset: Dataset, split: str, length: int, packing: Packing) -> None:
        if packing not in get_args(Packing):
            raise UsageError(f'packing must be "concatenate", "documents", "whole" or "words", not {packing!r}.')
        self._split, self.length, self._packing = dataset[split], length, packing
        self._uncut = _conversations(dataset, self._split) or set(self._split.entry.sources)
        self._made: dict[tuple[str | None, range], Rows] = {}

    def __call__(self, source: str | None, shards: range) -> Rows:
        if (source, shards) not in self._made:
            arguments = (self._split, self.length, source, shards)
            if self._packing == "whole":
                self._made[source, shards] = WholePacks(*arguments, self._uncut)
            else:
                kinds: dict[str, type[Rows]] = {"concatenate": Windows, "documents": Packs, "words": WordPacks}
                self._made[source, shards] = kinds[self._packing](*arguments)
        return self._made[source, shards]

    def check_left_out(self, sources: Iterable[str | None], skip_long: bool, can_skip: bool) -> int:
        """Return how many of these sources' documents are in no row. Raises a UsageError unless that was asked for."""
        parts = [self(source, range(self._split.entry.shard_count)) for source in sources]
        sizes = [size for rows in parts for size in rows.left_out]
        if sizes and not (skip_long and all(rows.least.any() for rows in parts)):
            skipping = " leave them out with skip_long=True," * (can_skip and not skip_long)
            raise UsageError(
                f'split "{self._split.name}" has {counted(len(sizes), "document")} of more than {self.length:,} tokens,'
                f' and packing="whole" cuts none. Raise sequence_length to {max(sizes):,},{skipping} or cut them with '
                'packing="documents".'
            )
        return len(sizes)
