"""The stages as transforms for a user's own pipeline, from texts to batches and back to one element a document."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
import numpy as np

from tokenmill.schemas.batch import CountedBatch, RawBatch
from tokenmill.schemas.keys import Array
from tokenmill.schemas.markup import marker_pairs
from tokenmill.schemas.plan import Origin
from tokenmill.schemas.ragged import boundary_mask
from tokenmill.schemas.reasons import Status
from tokenmill.stages.boundaries import AddBoundaries
from tokenmill.stages.clean import Clean
from tokenmill.stages.count_bytes import CountBytes
from tokenmill.stages.registry import REASONS, STATUSES, status_of
from tokenmill.stages.stage import Stage
from tokenmill.stages.tokenize import Encode
from tokenmill.tokenization.pinning import PinnedTokenizer
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.documents.apply import ApplyStages, of_batches
from tokenmill.transforms.documents.texts import utf8_of

_BATCH_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenizedText:
    """A document with its cleaned `text`, and for each of its `tokens` a byte length and a mask value."""

    id: str | None
    text: str
    tokens: Array
    byte_lengths: Array
    text_mask: Array
    exact: bool
    """Whether the tokens spell the text."""


@transform
def BatchTexts(texts: PCollection[str | tuple[str, str]]) -> PCollection[RawBatch]:
    """Group texts, or (id, text) pairs, into batches. Nothing passes through the runner's shuffle.

    The job fails with an InputError on an element that is not a valid string.
    """
    gather = beam.BatchElements(_BATCH_BYTES, _BATCH_BYTES, element_size_fn=_size, record_metrics=False)
    return of_batches(texts | gather | beam.Map(_batch))


def _row(element: Any) -> Any:
    is_pair = isinstance(element, tuple) and len(element) == 2 and isinstance(element[0], str)
    return element if is_pair else (None, element)


def _size(element: Any) -> int:
    return len(utf8_of(_row(element)[1])) + 1


def _batch(elements: Any) -> RawBatch:
    ids, texts = map(list, zip(*map(_row, elements), strict=True))
    return RawBatch(origin=Origin(unit=0, name="", sequence=0, source=""), texts=texts, ids=ids)


def _alone(label: str, stage: Stage) -> Any:
    return label >> ApplyStages([stage])


def CleanText(nul: str = "strip") -> Any:
    """A transform that drops missing and empty texts.

    Args:
        nul: What to do with a text that holds NUL: "strip" the NUL, "drop" the text, or "keep" it.
            Any other value raises a UsageError.
    """
    return _alone("CleanText", Clean(nul=nul))


def Tokenize(tokenizer: PinnedTokenizer, max_document_bytes: int | None = None) -> Any:
    """A transform that tokenizes cleaned batches, each document whole.

    Args:
        tokenizer: From `tokenmill.pipelines.pin_tokenizer`.
        max_document_bytes: Fail with an InputError on a text that needs more memory to tokenize than an ordinary
            text of this size does.
    """
    return _alone("Tokenize", Encode(tokenizer=tokenizer, max_document_bytes=max_document_bytes))


def AttachByteLengths(tokenizer: PinnedTokenizer, unscored_span: Sequence[str | Sequence[str]] | None = None) -> Any:
    """A transform that gives each token of a tokenized batch its byte length and its mask value.

    Args:
        tokenizer: The one that made the tokens.
        unscored_span: A pair of markers between which text is masked, or a list of such pairs.
            Any other value raises a UsageError.
    """
    return _alone("AttachByteLengths", CountBytes(tokenizer=tokenizer, unscored_span=marker_pairs(unscored_span)))


def InsertBoundaries(tokenizer: PinnedTokenizer, *, eos: bool = False) -> Any:
    """A transform that puts a BOS before each document of a batch with byte lengths.

    Args:
        tokenizer: The one that made the tokens.
        eos: Also put an EOS after each document. It is a UsageError if the tokenizer has none.
    """
    return _alone("InsertBoundaries", AddBoundaries(tokenizer=tokenizer, eos=eos))


@transform
def Unbatch(batches: PCollection[CountedBatch]) -> PCollection[TokenizedText]:
    """Turn batches with byte lengths into one element for each document.

    Dropped documents are left out, and counted in Beam's counters `tokenmill:dropped_REASON`.
    """
    return batches | beam.FlatMap(_documents)


def _documents(batch: Any) -> Iterator[TokenizedText]:
    offsets = batch.offsets
    mask = batch.text_mask
    status = status_of(batch)
    if mask is None:
        mask = boundary_mask(offsets, batch.boundaries == 2) if batch.boundaries else np.ones(offsets[-1], bool)
    status[(status == Status.TRAIN) & (np.diff(offsets) == batch.boundaries)] = STATUSES["no_tokens"]
    for row, code in enumerate(status.tolist()):
        if code != Status.TRAIN:
            beam.metrics.Metrics.counter("tokenmill", f"dropped_{REASONS[code].name}").inc()
            continue
        span = slice(offsets[row], offsets[row + 1])
        yield TokenizedText(
            id=batch.ids[row],
            text=batch.texts[row],
            tokens=batch.tokens[span],
            byte_lengths=batch.byte_lengths[span],
            text_mask=mask[span],
            exact=bool(batch.exact[row]),
        )
