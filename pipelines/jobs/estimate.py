"""A build's dry run: what would be read, and the tokens and disk that a sample of it suggests."""

import math
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from itertools import groupby

import msgspec

from tokenmill.formats import planning
from tokenmill.formats.input_format import FORMATS
from tokenmill.pipelines.inputs.reading import copy_tokenizer, unit_readers
from tokenmill.pipelines.inputs.spooling import spooled_for_now
from tokenmill.pipelines.jobs.build import list_sources
from tokenmill.pipelines.planning import permissions
from tokenmill.pipelines.planning.first_version import checked_for_first_version
from tokenmill.schemas.batch import WHOLE_RECORD, TextBatch
from tokenmill.schemas.plan import InputFile, Unit
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.settings import plain
from tokenmill.schemas.tokenizer_entry import TokenizerEntry
from tokenmill.stages.registry import DELIBERATE, STATUSES, apply_all, render_stage, text_stages
from tokenmill.storage.work.workspace import new_workspace
from tokenmill.tokenization.codec import Codec
from tokenmill.tokenization.finding import tokenizer_of
from tokenmill.tokenization.pinning import open_codec, pin

_SAMPLED_UNITS = 12
_SAMPLED_CHARACTERS = 500_000
_TABLE_ROW_BYTES = 30
_PART_ROW_BYTES = 150
# A part holds 4 bytes for each word, and a word takes about 7 characters with what follows it.
_WORD_BYTES_PER_CHARACTER = 0.6


@dataclass(frozen=True)
class ListedFile:
    url: str
    format: str
    compression: str | None
    size: int
    split: str | None


@dataclass(frozen=True)
class SourceEstimate:
    name: str
    files: list[ListedFile]
    documents: int
    tokens: int
    kept_share: float | None = None
    """Of the sampled rows with a text, those that the filters keep. None if the source has no filter."""


@dataclass(frozen=True)
class Estimate:
    """A build's size, estimated from a sample. It includes the duplicates and held-out copies that a build drops."""

    sources: list[SourceEstimate]
    dataset_bytes: int
    peak_bytes: int
    notes: list[str]


def sample(recipe: Recipe, files: list[InputFile]) -> dict[str, list[TextBatch]]:
    """For each source, read the first batch of a few units that are spread evenly over the source."""
    permissions.check_allowed(permissions.reading_code(recipe.sources), permissions.allowed_modules((), plain(recipe)))
    return _sample(recipe, _units(recipe, files))


def _units(recipe: Recipe, files: list[InputFile]) -> list[Unit]:
    return planning.plan_units(list(enumerate(files)), recipe.sources, {source.name: "" for source in recipe.sources})


def _sample(
    recipe: Recipe,
    units: list[Unit],
    eos: bytes | None = None,
    pinned: tuple[TokenizerEntry, dict[str, bytes]] | None = None,
) -> dict[str, list[TextBatch]]:
    with tempfile.TemporaryDirectory() as folder:
        stages = text_stages(recipe)
        workspace = new_workspace(folder, 0)
        if pinned and pinned[0].chat:
            tokenizer = copy_tokenizer(workspace, *pinned, recipe.allow_special, "pinned")
            stages.append(render_stage(recipe, tokenizer, recipe.max_bad_rows))
        inputs = dict.fromkeys(piece.file for unit in units for piece in unit.pieces)
        readers = unit_readers(recipe, stages, workspace, inputs, recipe.max_bad_rows, eos)
        samples: dict[str, list[TextBatch]] = {}
        for (name, _), grouped in groupby(units, lambda unit: (unit.pieces[0].file.source, unit.pieces[0].file.split)):
            own = [_from_the_start(unit) for unit in grouped if not _is_inside_blocks(unit)]
            chosen = own[:: math.ceil(len(own) / _SAMPLED_UNITS)]
            batches = (next(readers[name].batches(unit)) for unit in chosen)
            samples.setdefault(name, []).extend(apply_all(stages, batch) for batch in batches)
        return samples


def _is_inside_blocks(unit: Unit) -> bool:
    return bool(FORMATS[unit.pieces[0].file.format].block_size) and unit.pieces[0].start > 0


def _from_the_start(unit: Unit) -> Unit:
    """Extend the first piece of a Parquet file to the whole file.

    A piece is read in whole row groups, so only the whole file's size is in proportion to its number of rows.
    """
    first = unit.pieces[0]
    if not FORMATS[first.file.format].block_size or first.is_whole:
        return unit
    return msgspec.structs.replace(unit, pieces=[msgspec.structs.replace(first, stop=first.file.size)])


def thinned(batch: TextBatch, characters: int) -> list[str]:
    """Return evenly spaced texts of a batch, with about this many characters in all."""
    texts = list(filter(None, batch.texts))
    return texts[:: max(1, sum(map(len, texts)) // characters)]


def estimate(recipe: Recipe, allow_code: Collection[str] = ()) -> Estimate:
    with spooled_for_now(recipe) as readable:
        allowed = permissions.allowed_modules(allow_code, plain(readable))
        permissions.check_allowed(permissions.reading_code(readable.sources), allowed)
        checked_for_first_version(readable, allowed)
        return _estimate(readable)


def _estimate(recipe: Recipe) -> Estimate:
    listing = list_sources(recipe)
    found = tokenizer_of(recipe)
    pinned = pin(found, recipe)
    entry, _ = pinned
    units = _units(recipe, listing.files)
    codec = open_codec(found, recipe.allow_special)
    eos = None if entry.eos_id is None else codec.vocabulary.pieces[entry.eos_id]
    samples = _sample(recipe, units, eos, pinned)
    sources = []
    # The bytes of texts and of word hashes that the build writes to its workspace.
    put_down = 0.0
    unbudgeted: list[tuple[float, float]] = []
    for source in recipe.sources:
        own = [unit for unit in units if unit.pieces[0].file.source == source.name]
        documents = tokens = 0.0
        # Train files and held-out files are extrapolated separately, since limits and budgets apply only to train.
        for is_train in (True, False):
            size = sum(unit.size for unit in own if is_train != bool(unit.pieces[0].file.split))
            batches = [batch for batch in samples.get(source.name, []) if is_train != bool(batch.origin.split)]
            scale = size / max(sum(batch.origin.input_bytes for batch in batches), 1)
            if is_train and source.limit_docs and batches:
                scale = min(scale, source.limit_docs / max(len(batches[0].texts), 1))
            kept = scale * sum(sum(map(bool, batch.texts)) for batch in batches)
            count = scale * sum(_tokens(batch, codec) for batch in batches) + kept * (1 + recipe.eos)
            share = min(1, source.token_budget / max(count, 1)) if is_train and source.token_budget is not None else 1
            documents += kept * share
            tokens += count * share
            characters = scale * sum(len(text or "") for batch in batches for text in batch.texts)
            put_down += characters * sum(unit.size for unit in own if unit.spread) / max(sum(u.size for u in own), 1)
            if recipe.compares_words:
                put_down += characters * _WORD_BYTES_PER_CHARACTER
            unbudgeted.append((kept, count))
        files = [
            ListedFile(file.url, file.format, file.compression, file.size, file.split)
            for file in listing.files
            if file.source == source.name
        ]
        sources.append(
            SourceEstimate(
                source.name, files, round(documents), round(tokens), _kept_share(samples.get(source.name, []))
            )
        )
    notes = [
        f'no sampled row of source "{name}" has a value in the field "{field}". Check its name.'
        for name, batches in samples.items()
        for field in _empty_fields(batches)
        if field != WHOLE_RECORD
    ]
    width = 2 if entry.dtype == "uint16" else 4
    size = sum(source.tokens * (width + 2) + source.documents * _TABLE_ROW_BYTES for source in sources)
    parts = sum(count * (width + 1) + kept * _PART_ROW_BYTES for kept, count in unbudgeted)
    copies = 1 if recipe.shuffle_seed is None else 2
    return Estimate(sources, size, round(size + copies * parts + put_down), [*found.notes, *listing.notes(), *notes])


def _kept_share(batches: list[TextBatch]) -> float | None:
    chosen = [rows for batch in batches for name, rows in batch.dropped.items() if STATUSES[name] in DELIBERATE]
    kept = sum(sum(map(bool, batch.texts)) for batch in batches)
    return kept / max(kept + sum(map(len, chosen)), 1) if chosen else None


def _empty_fields(batches: list[TextBatch]) -> list[str]:
    names = batches[0].columns if batches else ()
    return [name for name in names if all(value is None for batch in batches for value in batch.columns[name])]


def _tokens(batch: TextBatch, codec: Codec) -> float:
    texts = thinned(batch, _SAMPLED_CHARACTERS)
    if batch.rendered:
        codec = codec.with_controls
    return len(codec.encode(texts)[0]) * sum(map(len, filter(None, batch.texts))) / max(sum(map(len, texts)), 1)
