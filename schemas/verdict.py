"""What `verify` found, and what `export` did."""

from dataclasses import dataclass, field

import msgspec


class Audit(msgspec.Struct, kw_only=True):
    """One split's bytes by three independent routes: the sources, the stored lengths, and the tokenizer's decoder."""

    source_docs: int = 0
    stored_docs: int = 0
    carried_docs: int = 0
    """Held-out documents whose source is gone. They are in none of the byte totals."""
    source_bytes: int = 0
    meta_bytes: int = 0
    decoded_bytes: int = 0
    bad_docs: int = 0
    """Documents on which the three routes disagree in any way."""
    lossy_docs: int = 0
    """Those of `bad_docs` that only decode differently, as the dataset recorded."""
    meta_overcount_frac: float = 0.0
    decoded_drift_frac: float = 0.0

    def add(self, other: "Audit") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.meta_overcount_frac = self.meta_bytes / self.source_bytes - 1 if self.source_bytes else 0.0
        self.decoded_drift_frac = self.decoded_bytes / self.source_bytes - 1 if self.source_bytes else 0.0


class Verdict(msgspec.Struct, kw_only=True):
    ok: bool = True
    version: int = 0
    shards: int = 0
    """How many shards were checked, and the documents and tokens in them."""
    documents: int = 0
    tokens: int = 0
    problems: list[str] = []
    audit: dict[str, Audit] = {}

    def __bool__(self) -> bool:
        return self.ok

    def add(self, other: "Verdict") -> "Verdict":
        self.shards += other.shards
        self.documents += other.documents
        self.tokens += other.tokens
        self.problems = sorted({*self.problems, *other.problems})[:100]
        for split, audit in other.audit.items():
            self.audit.setdefault(split, Audit()).add(audit)
        self.ok = not self.problems
        return self


@dataclass(frozen=True, kw_only=True)
class Exported:
    """The result of an export."""

    out: str
    folder: str
    """This version's own folder, which never changes."""
    version: int
    vocab_size: int
    written_shards: int
    skipped_shards: int
    lists: dict[str, str]
    """For each split, the file that lists its paths in this version."""
    usage: list[str]
    """How to point the trainer at the export."""
    warnings: list[str] = field(default_factory=list)
    pruned_files: int = 0
    audit: Audit | None = None
    """The result of reading the exported files back, for a format that has an audit."""
