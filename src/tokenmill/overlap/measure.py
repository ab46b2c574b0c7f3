"""Measuring how much of some texts is in train: their shingles that occur anywhere, and the closest pairs."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.overlap.index import Index, look_up, make_index, worth_looking_up
from tokenmill.overlap.matcher import Matcher
from tokenmill.overlap.shingles import describe_texts, flat_shingles, prefix_hashes, shingles_of
from tokenmill.overlap.words import Words, words_of
from tokenmill.schemas.keys import Array
from tokenmill.schemas.overlap import Pair, Place, SplitOverlap
from tokenmill.schemas.tables import column
from tokenmill.tokenization.accounting.kernel import kernel, read_only

# With more shingles than either of these gives, the share is taken from a sample: those with the lowest hashes.
_SAMPLE, _SAMPLE_PER_TEXT = 1 << 16, 64
_PAIRS = 5
# A shingle that more texts share is boilerplate, and says nothing about which of them a document is closest to.
_MOST_TEXTS = 16


@dataclass
class Findings:
    """What some train documents hold. Those of all documents are merged."""

    found: Array
    """A bit for each sampled shingle."""
    copied: Array
    """The texts that have a near copy."""
    copies: Array
    """For each split, how many documents are a near copy of one of its texts."""
    pairs: list[tuple[float, int, int, Pair]]
    """Closest first: minus the share by the sample, the split, the text, and the pair."""

    @classmethod
    def merged(cls, many: list["Findings"]) -> "Findings":
        pairs: dict[int, dict[int, Any]] = {}
        for pair in sorted((pair for each in many for pair in each.pairs), key=lambda pair: (*pair[:3], pair[3].train)):
            if len(pairs.setdefault(pair[1], {})) < _PAIRS:
                pairs[pair[1]].setdefault(pair[2], pair)
        return cls(
            reduce(np.bitwise_or, (each.found for each in many)),
            np.unique(np.concatenate([each.copied for each in many])),
            sum(each.copies for each in many),  # type: ignore[arg-type]
            [pair for own in pairs.values() for pair in own.values()],
        )


class Meter:
    """An index of a table of TEXTS. Texts that belong to no split count under their source's name."""

    def __init__(self, texts: pa.Table) -> None:
        self._texts, (self._shingles, self._offsets) = texts, flat_shingles(texts)
        names = [
            split or source
            for split, source in zip(*texts.select(["split", "source"]).to_pydict().values(), strict=True)
        ]
        self._names = list(dict.fromkeys(names))
        self._splits = np.array(list(map({name: at for at, name in enumerate(self._names)}.get, names)), np.int64)
        share = max(_SAMPLE, _SAMPLE_PER_TEXT * len(texts)) / max(len(self._shingles), 1)
        self._limit = np.uint64(min(int(share * 2**64), 2**64 - 1))
        sampled = np.flatnonzero(self._shingles <= self._limit)
        owners = np.searchsorted(self._offsets, sampled, "right") - 1
        self._index, self._sizes = (
            make_index(self._shingles[sampled], owners),
            np.bincount(owners, minlength=len(texts)),
        )

    def measure(self, words: Words, rows: Array, documents: pa.Table, matches: Array) -> Findings:
        """The findings in these rows of a table of train documents. `matches` are a Matcher's pairs for them."""
        found = np.zeros(len(self._index.keys), np.int32)
        hashes, offsets = map(read_only, words)
        rows = worth_looking_up(self._index.bloom, hashes, offsets, read_only(rows.astype(np.int64)))
        closest, shares = _measure(self._index, self._limit, self._sizes, hashes, offsets, rows, found)
        rows, closest, shares = (each[shares > 0] for each in (rows, closest, shares))
        pairs = []
        order = np.lexsort((column(documents, "hash")[rows], closest, -shares))
        order = order[np.sort(np.unique(closest[order], return_index=True)[1])]
        for split in range(len(self._names)):
            for at in order[self._splits[closest[order]] == split][:_PAIRS]:
                pair = self._pair(int(closest[at]), words, int(rows[at]), documents)
                pairs.append((-float(shares[at]), split, int(closest[at]), pair))
        in_splits = np.unique(np.column_stack([matches[:, 0], self._splits[matches[:, 1]]]), axis=0)[:, 1]
        copies = np.bincount(in_splits, minlength=len(self._names))
        return Findings(np.packbits(found > 0), np.unique(matches[:, 1]), copies, pairs)

    def _pair(self, text: int, words: Words, row: int, documents: pa.Table) -> Pair:
        own = self._shingles[self._offsets[text] : self._offsets[text + 1]]
        theirs = np.sort(
            shingles_of(prefix_hashes(read_only(words.hashes)[words.offsets[row] : words.offsets[row + 1]]))
        )
        shared = theirs.take(np.searchsorted(theirs, own), mode="clip") == own
        return Pair(round(float(shared.mean()), 4), place_of(self._texts, text), place_of(documents, row))

    def figures(self, findings: Findings) -> dict[str, SplitOverlap]:
        found = np.repeat(np.unpackbits(findings.found, count=len(self._index.keys)), np.diff(self._index.starts))
        splits = self._splits[self._index.texts]
        return {
            name: SplitOverlap(
                texts=int((self._splits == split).sum()),
                texts_with_near_copy=int((self._splits[findings.copied] == split).sum()),
                near_copies=int(findings.copies[split]),
                shingle_share=round(float(found[splits == split].sum() / max((splits == split).sum(), 1)), 6),
                pairs=sorted((pair[3] for pair in findings.pairs if pair[1] == split), key=lambda pair: -pair.share),
            )
            for split, name in enumerate(self._names)
        }


def warm_up() -> None:
    """Load or compile every loop of this package, so that processes forked afterwards need not each do so."""
    words, rows = words_of([b"one two three four five"]), np.arange(1)
    texts = describe_texts(words, rows, {"named": [False], "hash": [bytes(16)], "source": [""]})
    Meter(texts).measure(words, rows, texts, Matcher(texts).find(words, rows))


def place_of(table: pa.Table, row: int) -> Place:
    (record,) = table.select(["hash", "source", "file", "row"]).slice(row, 1).to_pylist()
    return Place(record["hash"].hex(), record["source"], record["file"] or "", record["row"] or 0)


@kernel
def _measure(
    index: Index, limit: Any, sizes: Array, words: Array, offsets: Array, rows: Array, found: Array
) -> tuple[Array, Array]:
    """For each document, the text of whose sampled shingles it has the largest share, and that share."""
    closest, shares = np.zeros(len(rows), np.int64), np.zeros(len(rows))
    last_row, hits = np.zeros(len(sizes), np.int64), np.zeros(len(sizes), np.int64)
    for at, row in enumerate(rows):
        shingles, count = shingles_of(prefix_hashes(words[offsets[row] : offsets[row + 1]])), np.uint64(0)
        for shingle in shingles[:-1]:
            shingles[count] = shingle
            count += np.uint64(shingle <= limit)
        for key in look_up(index, shingles[:count], found, at + 1):
            if index.starts[key + 1] - index.starts[key] <= _MOST_TEXTS:
                for place in range(index.starts[key], index.starts[key + 1]):
                    text = index.texts[place]
                    hits[text], last_row[text] = hits[text] + 1 if last_row[text] == at + 1 else 1, at + 1
                    # The 4 keeps a text of a few shingles from outranking a long one that is nearly all there.
                    if hits[text] / (sizes[text] + 4) > shares[at]:
                        closest[at], shares[at] = text, hits[text] / (sizes[text] + 4)
    return closest, shares
