"""What the report learns from a split's tables. It reads a bounded number of them, however large the split."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tokenmill.cli.excerpts import Excerpt, of_document
from tokenmill.reader import Dataset, SplitReader
from tokenmill.reader.lost_bytes import LossEstimator
from tokenmill.schemas.keys import Array, among
from tokenmill.schemas.overlap import Pair, Place
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import column, with_identity
from tokenmill.storage.dataset.shard_reader import read_documents_table

SURVEYED_SHARDS = 64
# Three bins for each doubling of a length, with whole numbers as edges.
LENGTH_EDGES = np.unique(np.ceil(2 ** (np.arange(3 * 32 + 1) / 3)))
RATIO_EDGES = np.arange(81) / 4
# How many examples of each kind the report shows for a split.
_SAMPLES = 3
_LOSSY_EXAMPLES = 3
_PAIRS = 3
# The length of an excerpt, and how far into a document its place is looked for.
_SAMPLE_TOKENS = 120
_SEARCHED_TOKENS = 100_000
# Two documents start to agree where they have this many tokens in a row in common.
_SHARED_TOKENS = 24


@dataclass
class Survey:
    shards: int = 0
    lengths: Array = field(default_factory=lambda: np.zeros(len(LENGTH_EDGES) - 1, np.int64))
    ratios: Array = field(default_factory=lambda: np.zeros(len(RATIO_EDGES) - 1, np.int64))
    """Documents by their bytes for each text token. The last bin holds all that are higher, too."""


def _spread(total: int, most: int) -> list[int]:
    """At most `most` indices below `total`, evenly spaced."""
    return sorted({index * total // most for index in range(most)}) if total else []


def survey(dataset: Dataset, split: SplitReader) -> Survey:
    found, boundaries = Survey(), 1 + dataset.manifest.has_eos
    for index in _spread(split.entry.shard_count, SURVEYED_SHARDS):
        documents = read_documents_table(dataset.root, split.shard(index).entry)
        tokens = column(documents, "tokens")
        ratios = column(documents, "text_bytes") / np.maximum(tokens - boundaries, 1)
        found.shards += 1
        found.lengths += np.histogram(tokens, LENGTH_EDGES)[0]
        found.ratios += np.histogram(ratios.clip(max=RATIO_EDGES[-1]), RATIO_EDGES)[0]
    return found


def samples(dataset: Dataset, split: SplitReader) -> list[Excerpt]:
    """Excerpts from all through a split. One that would end before its first scored token starts just before that."""
    found = []
    for index in _spread(len(split), _SAMPLES):
        first = int(split[index].text_mask.argmax()) if dataset.manifest.has_mask else 0
        found.append(of_document(dataset, split, index, _SAMPLE_TOKENS, max(first - _SAMPLE_TOKENS // 2, 0)))
    return found


def pair_examples(dataset: Dataset, name: str, pairs: list[Pair]) -> Iterator[tuple[Pair, list[tuple[str, Excerpt]]]]:
    """The closest pairs, with each side's split and an excerpt from where the two start to agree.

    A side is left out if it is not stored, or not in a surveyed shard.
    """
    pairs = pairs[:_PAIRS]
    trains = _documents_at(dataset, TRAIN, [pair.train for pair in pairs])
    texts = _documents_at(dataset, name, [pair.text for pair in pairs])
    for pair in pairs:
        places = ((name, texts.get(pair.text.hash)), (TRAIN, trains.get(pair.train.hash)))
        sides = [(split, index) for split, index in places if index is not None]
        skips = _first_shared(*(dataset[split][index].tokens[:_SEARCHED_TOKENS] for split, index in sides))
        starts = zip(sides, skips, strict=True)
        yield pair, [(split, of_document(dataset, dataset[split], at, _SAMPLE_TOKENS, n)) for (split, at), n in starts]


def _documents_at(dataset: Dataset, name: str, places: list[Place]) -> dict[str, int]:
    """For the hash of each of these texts, its document's index in a split."""
    found: dict[str, int] = {}
    if name not in dataset.splits:
        return found
    wanted = np.array(sorted(bytes.fromhex(place.hash) for place in places), "S16")
    for number in _spread(dataset[name].entry.shard_count, SURVEYED_SHARDS):
        table = with_identity(read_documents_table(dataset.root, dataset[name].shard(number).entry))
        for row in np.flatnonzero(among(column(table, "identity"), wanted)).tolist():
            found.setdefault(table["identity"][row].as_py().hex(), dataset[name].before(number, "documents") + row)
    return found


def _first_shared(*documents: Array) -> list[int]:
    """In each of two documents, where the first run of tokens that both have starts."""
    if len(documents) == 2:
        ours, theirs = ([run.tobytes() for run in _runs(tokens)] for tokens in documents)
        places = {run: at for at, run in reversed(list(enumerate(theirs)))}
        for at, run in enumerate(ours):
            if run in places:
                return [at, places[run]]
    return [0] * len(documents)


def _runs(tokens: Array) -> Array:
    return np.lib.stride_tricks.sliding_window_view(tokens, min(_SHARED_TOKENS, len(tokens)))


def lossy_examples(dataset: Dataset, split: SplitReader) -> list[tuple[Excerpt, int | None]]:
    """The first lossy documents, each around the position of the first token that shows a loss, if one does."""
    found: list[tuple[Excerpt, int | None]] = []
    if not split.entry.lossy:
        return found
    for number, entry in enumerate(split.entries()):
        if not entry.lossy:
            continue
        for row in np.flatnonzero(~column(split.shard(number).documents, "exact")).tolist():
            index = split.before(number, "documents") + row
            at = _first_loss(dataset, split, index)
            excerpt = of_document(dataset, split, index, _SAMPLE_TOKENS // 2, max((at or 0) - 20, 0))
            found.append((excerpt, None if at is None else excerpt.start + at))
            if len(found) == _LOSSY_EXAMPLES:
                return found
    return found


def _first_loss(dataset: Dataset, split: SplitReader, index: int) -> int | None:
    """The text is not stored, so a loss shows only as a token that stands for more or fewer bytes than it spells."""
    document = split[index]
    span = slice(1, min(len(document.tokens) - dataset.manifest.has_eos, _SEARCHED_TOKENS))
    spelt = LossEstimator(dataset.manifest, dataset.vocabulary).spelt(document.tokens[span], np.array([0]))
    differing = np.flatnonzero(spelt != document.byte_lengths[span])
    return 1 + int(differing[0]) if len(differing) else None
