"""The stages in their order, and what follows from their declarations."""

import hashlib
import inspect
from collections.abc import Iterable, Mapping

import msgspec
import numpy as np

from tokenmill.schemas.batch import RawBatch, TextBatch
from tokenmill.schemas.keys import Array
from tokenmill.schemas.reasons import BAD_ROW, Status
from tokenmill.schemas.recipe import OPERATING, Recipe
from tokenmill.schemas.step_columns import Role
from tokenmill.schemas.steps import STEPS, columns_of
from tokenmill.stages.apply import Apply
from tokenmill.stages.boundaries import AddBoundaries
from tokenmill.stages.clean import Clean
from tokenmill.stages.conversations import OpenConversations
from tokenmill.stages.count_bytes import CountBytes
from tokenmill.stages.field_measures import ReadMeasures
from tokenmill.stages.groups import FindGroups
from tokenmill.stages.keep_fields import KeepFields
from tokenmill.stages.render import Render
from tokenmill.stages.stage import Stage
from tokenmill.stages.tokenize import Encode
from tokenmill.stages.where import Where
from tokenmill.stages.word_measures import WORD_MEASURES, MeasureWords
from tokenmill.stages.word_streams import SplitWords
from tokenmill.stages.words import FindWords
from tokenmill.tokenization.pinning import PinnedTokenizer

_STAGES: tuple[type[Stage], ...] = (
    Clean,
    OpenConversations,
    Where,
    Apply,
    Render,
    Encode,
    CountBytes,
    SplitWords,
    AddBoundaries,
)
_DECLARED = [reason for stage in _STAGES for reason in stage.reasons]

_SELECTING = [reason for reasons in STEPS.values() for reason in reasons]

REASONS = dict(enumerate([BAD_ROW, *_DECLARED], Status.BAD_ROW)) | dict(
    enumerate(_SELECTING, Status.FIRST_OF_SELECTION)
)
"""Every reason for a drop, by its status, in the order in which they apply."""
STATUSES = {reason.name: status for status, reason in REASONS.items()}
DELIBERATE = [status for status, reason in REASONS.items() if reason.deliberate]
RECONSIDERED = [status for status, reason in REASONS.items() if reason.reconsidered]
assert len(STATUSES) == len(REASONS), "two stages declare a reason of one name"


def text_stages(recipe: Recipe, *, words: bool = False, to_train: bool = True) -> list[Stage]:
    """Return the stages that need no tokenizer, which `verify --sources` runs again. `words` finds near copies."""
    sources, clean = recipe.sources, Clean.of(msgspec.structs.asdict(recipe))
    opening = OpenConversations(
        sources=tuple(recipe.conversation_sources), nul=recipe.nul, score=recipe.score, to_train=to_train
    )
    optional = (
        opening,
        Where.for_sources(sources),
        Apply.for_sources(sources, clean, opening),
        KeepFields.for_sources(sources),
    )
    stages: list[Stage] = [clean, *(stage for stage in optional if stage.sources)]
    if group_fields := {source.name: source.group_field for source in sources if source.group_field}:
        stages.append(FindGroups(group_fields=group_fields))
    if words:
        stages.append(FindWords.for_sources(sources))
    return stages


def render_stage(recipe: Recipe, tokenizer: PinnedTokenizer, max_bad_rows: int) -> Render:
    sources = {source.name: source.reading_only() for source in recipe.sources if source.conversation_fields}
    own = {"tokenizer": tokenizer, "sources": sources, "max_bad_rows": max_bad_rows}
    return Render.of(msgspec.structs.asdict(recipe) | own)


def all_stages(recipe: Recipe, tokenizer: PinnedTokenizer, *, words: bool) -> tuple[list[Stage], list[Stage]]:
    """Return the stages that give each row its final text, and those that turn that into tokens."""
    settings = msgspec.structs.asdict(recipe) | {
        "tokenizer": tokenizer,
        "fast": recipe.engine == "auto",
        "marking_templates": recipe.marking_templates,
    }
    of_words = tuple(column.name for column in columns_of(recipe, Role.MEASURE) if column.name in WORD_MEASURES)
    texts = text_stages(recipe, words=words or bool(of_words))
    if of_words:
        texts.append(MeasureWords(names=of_words, keeps_words=words))
    if (of_fields := ReadMeasures.for_recipe(recipe)).fields:
        texts.append(of_fields)
    if tokenizer.entry.chat:
        texts.append(render_stage(recipe, tokenizer, recipe.max_bad_rows))
    tokens: list[Stage] = [Encode.of(settings), CountBytes.of(settings)]
    if tokenizer.entry.words:
        tokens.append(SplitWords.of(settings))
    return texts, [*tokens, AddBoundaries.of(settings)]


def apply_all(stages: Iterable[Stage], batch: RawBatch) -> TextBatch:
    for stage in stages:
        batch = stage.apply(batch)
    assert isinstance(batch, TextBatch)
    return batch


def digest(stages: Iterable[Stage]) -> str:
    """A digest of the stages' code and settings, without those that only decide whether a run succeeds."""
    described: list[object] = [list(STATUSES)]
    for stage in stages:
        settings = {name: value for name, value in msgspec.structs.asdict(stage).items() if name not in OPERATING}
        if tokenizer := settings.get("tokenizer"):  # Each run keeps its copy of the tokenizer in another folder.
            settings["tokenizer"] = msgspec.structs.replace(tokenizer, root="")
        described += inspect.getsource(inspect.getmodule(stage) or type(stage)), settings
    return hashlib.sha256(msgspec.json.encode(described)).hexdigest()


def status_of(batch: TextBatch) -> Array:
    """Each row's status: TRAIN, or that of the reason for which a stage dropped it."""
    status = np.full(len(batch.texts), Status.TRAIN, np.uint8)
    for name, rows in batch.dropped.items():
        status[rows] = STATUSES[name]
    status[list(batch.bad)] = Status.BAD_ROW
    return status


def in_order(counts: Mapping[str, int]) -> dict[str, int]:
    """Counts of dropped rows, in the order of their reasons."""
    return {name: counts[name] for name in STATUSES if counts.get(name)}
