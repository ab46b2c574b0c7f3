"""Shards: a document's shard is the number of tokens before it, divided by the shard size."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from tokenmill.schemas import ragged
from tokenmill.schemas.fields import FIELDS, decode_type
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.part import DocumentRefs
from tokenmill.schemas.plan import Plan
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.step_columns import Role
from tokenmill.schemas.steps import fields_of
from tokenmill.schemas.tables import DOCUMENTS, GROUP, IDENTITY, SOURCE_HASH, VARIANT, WORD_COUNT
from tokenmill.storage.dataset.shard_writer import write_shard
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.grouping import GroupAll, PrefixSums, prefix_sums

# The most tokens that a shard's writer loads at once.
_LOADED_TOKENS = 1 << 26

Assigned = tuple[tuple[str, int], DocumentRefs]
"""A split and a shard number, with some of that shard's documents."""


@transform
def AssignShards(
    documents: tuple[PCollection[Any], ...],
    shard_tokens: int,
    first_number: int,
) -> tuple[PCollection[Assigned], PCollection[Assigned]]:
    """Takes the train documents, and the held-out ones by split, whose keys are their ranks in it."""
    train, held_out = documents[0], documents[1:]
    before = prefix_sums(train, "tokens", attrgetter("size"))
    return (
        train | beam.FlatMap(_assign_train, before, shard_tokens, first_number),
        held_out | GroupAll() | beam.FlatMap(_assign_held_out, shard_tokens),
    )


def assign(refs: DocumentRefs, split: str, before: int, shard_tokens: int, first_number: int = 0) -> Iterator[Assigned]:
    starts = before + ragged.offsets_of(refs.tokens)[:-1]
    for number, piece in replace(refs, key=None).cut(starts // shard_tokens):
        yield (split, first_number + number), piece


def _assign_train(refs: DocumentRefs, before: PrefixSums, shard_tokens: int, first_number: int) -> Iterator[Assigned]:
    return assign(refs, TRAIN, before.before(refs.position), shard_tokens, first_number)


def _assign_held_out(group: tuple[str, Iterable[DocumentRefs]], shard_tokens: int) -> Iterator[Assigned]:
    refs = DocumentRefs.joined(0, list(group[1]))
    assert refs.key is not None
    return assign(refs[np.argsort(refs.key)], group[0], 0, shard_tokens)


@transform
def WriteShards(
    assigned: tuple[PCollection[Assigned], ...], workspace: Workspace, fields: Any
) -> PCollection[tuple[str, Shard]]:
    """One worker writes each shard, and gives its entry for the manifest with its split.

    `fields` is a side input with the type of the kept fields, or None if there are none.
    """
    return assigned | GroupAll() | beam.Map(_write, workspace, fields)


def documents_schema(plan: Plan, fields: bytes | None) -> pa.Schema:
    """Return the schema of the tables that a run writes for its shards."""
    sources = plan.recipe.sources
    is_needed = {
        IDENTITY: plan.tokenizer.chat,
        WORD_COUNT: plan.tokenizer.words,
        VARIANT: plan.tokenizer.chat,
        GROUP: any(source.group_field for source in sources),
        SOURCE_HASH: any(source.apply for source in sources),
    }
    optional = [field for field, needed in is_needed.items() if needed]
    optional += fields_of(plan.recipe, Role.MEASURE, Role.RESULT)
    if fields:
        optional.append(pa.field(FIELDS, decode_type(fields)))
    return pa.schema([*DOCUMENTS, *optional])


def _write(
    group: tuple[tuple[str, int], Iterable[DocumentRefs]], workspace: Workspace, fields: bytes | None
) -> tuple[str, Shard]:
    (split, number), chunks = group[0], sorted(group[1], key=attrgetter("position"))
    bounded = [piece for refs in chunks for _, piece in refs.cut(ragged.offsets_of(refs.tokens)[:-1] // _LOADED_TOKENS)]
    plan = plans.read_plan(workspace)
    return split, write_shard(workspace, split, number, bounded, plan.recipe.eos, documents_schema(plan, fields))
