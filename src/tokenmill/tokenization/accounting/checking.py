"""Checks stored documents against the vocabulary table. It needs neither the tokenizer nor the sources."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenmill.reader.lost_bytes import LossEstimator, textless_ids
from tokenmill.schemas import ragged
from tokenmill.schemas.keys import Array, hash_texts
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.tables import column
from tokenmill.storage.work.segments import Documents
from tokenmill.tokenization.accounting.kernel import kernel
from tokenmill.tokenization.accounting.spelling import Spelling


class Checker:
    """Finds where a shard's arrays contradict each other, its table, or the dataset's `vocabulary`."""

    def __init__(self, manifest: Manifest, vocabulary: pa.Table) -> None:
        self._entry = manifest.tokenizer
        self._eos = manifest.has_eos
        self._masked = manifest.has_mask
        pieces = vocabulary["bytes"].to_pylist()
        unknown = column(vocabulary, "unknown")
        gap = column(vocabulary, "gap")
        textless = textless_ids(manifest, vocabulary)
        self._forbidden = (textless & ~unknown) | gap
        self._spelling = Spelling(pieces, set(np.flatnonzero(textless).tolist()))
        self._estimator = LossEstimator(manifest, vocabulary)
        self._longest = max(map(len, filter(None, pieces)), default=0)

    def problems(self, documents: Documents) -> Iterator[tuple[int, str, str]]:
        """Yield, for each kind of fault, the first document that has it, the array's name, and a description."""
        table = documents.table
        tokens = documents.tokens
        lengths = documents.byte_lengths
        mask = documents.text_mask
        assert mask is not None
        offsets = ragged.offsets_of(column(table, "tokens"))
        if tokens.max() >= len(self._forbidden):
            row = np.searchsorted(offsets, tokens.argmax(), "right") - 1
            yield int(row), "tokens", f"has id {tokens.max()}, outside the vocabulary of {len(self._forbidden):,}"
            return
        starts = offsets[:-1] + 1
        stops = offsets[1:] - self._eos
        sums = _sums(tokens, lengths, mask.view(np.uint8), starts, stops, self._forbidden)
        text_bytes, scored_tokens, scored_bytes, forbidden = sums.T

        exact = column(table, "exact") & self._entry.context_free
        # Use a type that holds the longest token, so that a stored length which overflowed shows as different.
        by_table = lengths.astype(np.promote_types(lengths.dtype, self._spelling.lengths_type))
        sizes = column(table, "text_bytes")[exact]
        hashes = column(table, "hash")[exact]
        # Cap the sizes, or a damaged table could make this allocate any amount of memory.
        sizes = sizes.clip(0, (stops - starts)[exact].clip(0) * self._longest)
        spelt = self._spelling.documents(tokens, starts[exact], stops[exact], sizes, self._entry.dummy_prefix, by_table)
        misspelt, miscounted = np.zeros((2, len(table)), bool)
        misspelt[exact] = hash_texts(spelt) != hashes
        miscounted[np.searchsorted(offsets, np.flatnonzero(by_table != lengths), "right") - 1] = True
        edges = [offsets[:-1], stops] if self._eos else [offsets[:-1]]
        faults = {
            ("tokens", "has no text token"): stops <= starts,
            ("tokens", "does not start with the BOS"): tokens[offsets[:-1]] != self._entry.bos_id,
            ("tokens", "does not end with the EOS"): self._eos & (tokens[offsets[1:] - 1] != self._entry.eos_id),
            ("tokens", "has a special or unused id among its text"): forbidden > 0,
            ("tokens", "is marked exact, and its tokens do not spell the text with its hash"): misspelt,
            ("byte_lengths", "counts bytes for a boundary"): np.any([lengths[edge] for edge in edges], axis=0),
            ("byte_lengths", "has lengths that do not sum to its bytes"): text_bytes != column(table, "text_bytes"),
            ("byte_lengths", "has a length that is not its token's"): miscounted & ~misspelt,
            ("text_mask", "scores a boundary"): np.any([mask[edge] for edge in edges], axis=0),
            ("text_mask", "masks text, with no unscored span"): (not self._masked) & (scored_tokens != stops - starts),
            ("text_mask", "does not score what its row says"): (scored_tokens != column(table, "scored_tokens"))
            | (scored_bytes != column(table, "scored_bytes")),
        }
        if not any(found.any() for found in faults.values()):
            faults["documents", "has lost_bytes that its tokens and lengths rule out"] = self._wrong_losses(documents)
        for (array, fault), found in faults.items():
            if found.any():
                yield int(found.argmax()), array, fault

    def _wrong_losses(self, documents: Documents) -> Array:
        """Find each `lost_bytes` that is below the estimate from the lengths, or above the scored bytes."""
        table = documents.table
        lost = table["lost_bytes"].fill_null(0).to_numpy()
        least = self._estimator.estimate(documents) if self._entry.context_free else 0
        most = np.where(column(table, "exact"), 0, column(table, "scored_bytes"))
        wrong: Array = table["lost_bytes"].is_valid().to_numpy() & ((lost < least) | (lost > most))
        return wrong


@kernel
def _sums(tokens: Array, lengths: Array, mask: Array, starts: Array, stops: Array, forbidden: Array) -> Array:
    """Return each document's count of bytes, scored tokens, scored bytes and forbidden ids."""
    sums = np.zeros((len(starts), 4), np.int64)
    for row in range(len(starts)):
        span = slice(starts[row], stops[row])
        ids = tokens[span]
        sizes = lengths[span]
        scored = mask[span]
        total = scored_tokens = scored_total = barred = 0
        for index in range(len(ids)):
            total += sizes[index]
            scored_tokens += scored[index]
            scored_total += sizes[index] if scored[index] else 0
            barred += forbidden[ids[index]]
        sums[row, 0] = total
        sums[row, 1] = scored_tokens
        sums[row, 2] = scored_total
        sums[row, 3] = barred
    return sums
