"""Checking stored documents against the vocabulary table, with no tokenizer and no source at hand."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tokenmill.schemas import ragged
from tokenmill.schemas.keys import Array
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.tables import column
from tokenmill.storage.segments import Documents
from tokenmill.tokenization.kernel import kernel
from tokenmill.tokenization.spelling import ROW_BYTES, Spelling, Tables, words_of

_SLACK = 16


class Checker:
    def __init__(self, manifest: Manifest, vocabulary: pa.Table) -> None:
        self._entry, self._eos = manifest.tokenizer, manifest.has_eos
        self._spans = bool(manifest.recipe.get("unscored_span"))
        pieces = vocabulary["bytes"].to_pylist()
        special, unknown, gap = (column(vocabulary, name) for name in ("special", "unknown", "gap"))
        allowed = {token.encode() for token in manifest.recipe.get("allow_special", ())}
        textless = special & np.array([piece not in allowed for piece in pieces])
        self._forbidden = (textless & ~unknown) | gap
        self._spelling = Spelling(pieces, set(np.flatnonzero(textless).tolist()))

    def problems(self, documents: Documents) -> Iterator[tuple[int, str, str]]:
        """For each kind of fault, the first document that has it, the array at fault, and the fault in words."""
        table, tokens, lengths, mask = documents.table, documents.tokens, documents.byte_lengths, documents.text_mask
        assert mask is not None
        offsets = ragged.offsets_of(column(table, "tokens"))
        if tokens.max() >= len(self._forbidden):
            row = np.searchsorted(offsets, tokens.argmax(), "right") - 1
            yield int(row), "tokens", f"has id {tokens.max()}, outside the vocabulary of {len(self._forbidden):,}"
            return
        starts, stops = offsets[:-1] + 1, offsets[1:] - self._eos
        spelt = np.empty(int(lengths.sum(dtype=np.int64)) + len(table) + 2 * _SLACK, np.uint8)
        sums, ends = np.zeros((len(table), 5), np.int64), np.zeros(len(table) + 1, np.int64)
        exact = column(table, "exact") & self._entry.context_free
        pieces = self._spelling.tables, self._forbidden
        _scan(tokens, lengths, mask.view(np.uint8), starts, stops, exact, *pieces, spelt, words_of(spelt), ends, sums)
        text_bytes, scored_tokens, scored_bytes, forbidden, miscounted = sums.T

        prefixed = self._entry.dummy_prefix & self._spelling.starts_with_space(tokens.take(starts, mode="clip"))
        hashes = column(table, "hash").tobytes()
        misspelt = [
            is_exact and xxhash.xxh3_128_digest(spelt.data[start:stop]) != hashes[16 * row : 16 * row + 16]
            for row, (is_exact, start, stop) in enumerate(
                zip(exact.tolist(), (ends[:-1] + prefixed).tolist(), ends[1:].tolist(), strict=True)
            )
        ]
        edges = [offsets[:-1], stops] if self._eos else [offsets[:-1]]
        faults = {
            ("tokens", "has no text token"): stops <= starts,
            ("tokens", "does not start with the BOS"): tokens[offsets[:-1]] != self._entry.bos_id,
            ("tokens", "does not end with the EOS"): self._eos & (tokens[offsets[1:] - 1] != self._entry.eos_id),
            ("tokens", "has a special or unused id among its text"): forbidden > 0,
            ("tokens", "is marked exact, and its tokens do not spell the text with its hash"): np.array(misspelt),
            ("byte_lengths", "counts bytes for a boundary"): np.any([lengths[edge] for edge in edges], axis=0),
            ("byte_lengths", "has lengths that do not sum to its bytes"): text_bytes != column(table, "text_bytes"),
            ("byte_lengths", "has a length that is not its token's"): exact & (miscounted != prefixed),
            ("text_mask", "scores a boundary"): np.any([mask[edge] for edge in edges], axis=0),
            ("text_mask", "masks text, with no unscored span"): (not self._spans) & (scored_tokens != stops - starts),
            ("text_mask", "does not score what its row says"): (scored_tokens != column(table, "scored_tokens"))
            | (scored_bytes != column(table, "scored_bytes")),
        }
        for (array, fault), found in faults.items():
            if found.any():
                yield int(found.argmax()), array, fault


@kernel
def _scan(
    tokens: Array,
    lengths: Array,
    mask: Array,
    starts: Array,
    stops: Array,
    exact: Array,
    tables: Tables,
    forbidden: Array,
    spelt: Array,
    words: Array,
    ends: Array,
    sums: Array,
) -> None:
    """Sum up each document, and spell the exact ones into `spelt`."""
    for row in range(len(starts)):
        span, at = slice(starts[row], stops[row]), ends[row]
        ids, sizes, scored = tokens[span], lengths[span], mask[span]
        total = scored_tokens = scored_total = barred = miscounted = 0
        for index in range(len(ids)):
            total += sizes[index]
            scored_tokens += scored[index]
            scored_total += sizes[index] if scored[index] else 0
            barred += forbidden[ids[index]]
        if exact[row]:
            # A document may spell its dummy space and no more than its lengths say, so it cannot crowd out the next.
            at, miscounted = _spell(ids, sizes, tables, spelt, words, at, at + total + 1)
        ends[row + 1] = at
        sums[row, 0], sums[row, 1], sums[row, 2] = total, scored_tokens, scored_total
        sums[row, 3], sums[row, 4] = barred, miscounted


@kernel
def _spell(ids: Array, lengths: Array, tables: Tables, spelt: Array, words: Array, start: int, stop: int) -> Any:
    """Write 16 bytes at a stroke. Returns where they end, and how many lengths are not their token's."""
    u: Any = np.uint64
    rows, data, offsets, weights = tables
    at, miscounted = u(start), 0
    for index in range(len(ids)):
        token = u(ids[index])
        low, high = rows[token * u(2)], rows[token * u(2) + u(1)]
        size = high >> u(56)
        if size <= ROW_BYTES and at + size <= u(stop):
            words[at], words[at + u(8)] = low, high
            miscounted += high >> u(48) & u(0xFF) != lengths[index]
        else:
            size = u(offsets[token + u(1)] - offsets[token])
            if at + size > u(stop):
                return start, len(ids)
            for byte in range(size):
                spelt[at + u(byte)] = data[u(offsets[token]) + u(byte)]
            miscounted += weights[token] != lengths[index]
        at += size
    return np.int64(at), miscounted
