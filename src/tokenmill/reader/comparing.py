"""diff: how two versions, or two datasets, differ, from their manifests and ledgers."""

from dataclasses import dataclass

from tokenmill.reader.dataset import Dataset
from tokenmill.reader.lost_bytes import MAX_LOST_SHARE, lost_bytes
from tokenmill.schemas.manifest import SplitEntry
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.stored_recipe import differences, upgraded
from tokenmill.schemas.tables import FILES
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.dataset.versions import shards_of


@dataclass(frozen=True)
class SplitDifference:
    """How one split differs. Each pair is (old, new)."""

    documents: tuple[int, int]
    tokens: tuple[int, int]
    scored_bytes: tuple[int, int]
    lossy: tuple[int, int]
    lost_share: tuple[float, float] | None
    """The share of the scored bytes that the tokens do not spell. None for train."""
    shared_shards: int
    same_texts: bool
    same_scored_bytes: bool
    """Whether bits per byte on this split count the same bytes."""
    comparable: bool
    """Whether they also charge a model for the same text: the tokenizer is the same, or neither lost over 0.1%."""


@dataclass(frozen=True)
class Difference:
    """How two datasets differ."""

    identical: bool
    """Whether their fingerprints are equal."""
    same_tokenizer: bool
    settings: list[str]
    """A line for each setting that differs."""
    files: dict[str, list[str]]
    """The source files that were "added", "changed" and "removed"."""
    splits: dict[str, SplitDifference]
    """Each split that either has."""


def diff(old: Dataset, new: Dataset) -> Difference:
    """Compare two datasets, or two versions of one.

    Args:
        old: The dataset to compare with.
        new: The dataset whose changes are described.

    Returns:
        The differences in settings, source files and splits.

    Raises:
        DatasetError: A file of either dataset is missing or damaged.
    """
    before = _digests(old)
    after = _digests(new)
    first = old.manifest
    second = new.manifest
    return Difference(
        identical=first.fingerprint == second.fingerprint,
        same_tokenizer=first.tokenizer.sha256 == second.tokenizer.sha256,
        settings=list(differences(upgraded(first.recipe), upgraded(second.recipe))),
        files={
            "added": [name for name in after if name not in before],
            "changed": [name for name in after if name in before and before[name] != after[name]],
            "removed": [name for name in before if name not in after],
        },
        splits={name: _split(old, new, name) for name in first.splits | second.splits},
    )


def _digests(dataset: Dataset) -> dict[str, str | None]:
    table = read_listed_table(dataset.root, dataset.manifest.ledger.files, FILES, "source", "file", "digest")
    return {f"{row['source']}/{row['file']}": row["digest"] for row in table.to_pylist()}


def _entry(dataset: Dataset, split: str) -> SplitEntry:
    """A split that a dataset lacks counts as empty."""
    return dataset.manifest.splits.get(split) or SplitEntry.of([])


def _stems(dataset: Dataset, split: str) -> set[str]:
    return {shard.stem for shard in shards_of(dataset.root, _entry(dataset, split))}


def _has_same_scored_bytes(old: Dataset, new: Dataset, split: str) -> bool:
    first = _entry(old, split)
    second = _entry(new, split)
    if first.text_fingerprint != second.text_fingerprint or first.scored_bytes != second.scored_bytes:
        return False
    if first.scored_bytes == first.text_bytes and second.scored_bytes == second.text_bytes:
        return True
    # Equal totals could still be different bytes, if the spans differ or tokens straddle their edges.
    same_spans = old.manifest.settings.unscored_span == new.manifest.settings.unscored_span
    same_turns = old.manifest.recipe.get("score") == new.manifest.recipe.get("score")
    same_tokenizer = old.manifest.tokenizer.sha256 == new.manifest.tokenizer.sha256
    has_straddling_tokens = bool(first.straddling_tokens or second.straddling_tokens)
    return same_spans and same_turns and (same_tokenizer or not has_straddling_tokens)


def _split(old: Dataset, new: Dataset, name: str) -> SplitDifference:
    first = _entry(old, name)
    second = _entry(new, name)
    same_bytes = _has_same_scored_bytes(old, new, name)
    same_tokenizer = old.manifest.tokenizer.sha256 == new.manifest.tokenizer.sha256
    if name == TRAIN:
        # An estimate of the lost bytes could take reading all of train's tokens.
        lost = None
        little_lost = not (first.lossy or second.lossy)
    else:
        lost = (_lost_share(old, name), _lost_share(new, name))
        little_lost = max(lost) <= MAX_LOST_SHARE
    return SplitDifference(
        documents=(first.documents, second.documents),
        tokens=(first.tokens, second.tokens),
        scored_bytes=(first.scored_bytes, second.scored_bytes),
        lossy=(first.lossy, second.lossy),
        lost_share=lost,
        shared_shards=len(_stems(old, name) & _stems(new, name)),
        same_texts=first.text_fingerprint == second.text_fingerprint,
        same_scored_bytes=same_bytes,
        comparable=same_bytes and (same_tokenizer or little_lost),
    )


def _lost_share(dataset: Dataset, split: str) -> float:
    if split not in dataset.splits:
        return 0.0
    return sum(lost_bytes(dataset, split).values()) / (dataset[split].entry.scored_bytes or 1)
