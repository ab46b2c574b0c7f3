"""The words of stored documents, from their tokens. They are the text's own words wherever the document is exact."""

import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from tokenmill.overlap.texts import describe_texts
from tokenmill.overlap.words import Words, words_of
from tokenmill.schemas import ragged
from tokenmill.schemas.conversation import INSTRUCTING_ROLES, ROLES
from tokenmill.schemas.manifest import Manifest, Shard
from tokenmill.schemas.markup import parse_template
from tokenmill.schemas.protected import TEXTS
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import column, with_identity
from tokenmill.storage.dataset.shard_reader import stream_shard
from tokenmill.storage.dataset.versions import shards_of
from tokenmill.tokenization.codec import Codec

Separator = Callable[[bytes], tuple[bytes, bytes]]
"""Gives a stored text's own part and its context, as `words_of` takes them."""


def shard_words(root: str, shard: Shard, recipe: Recipe, codec: Codec) -> Iterator[tuple[pa.Table, Words]]:
    """A shard's documents, some at a time: their table, whose `hash` is the identity, and their words."""
    separators = _separators(recipe, codec)
    for documents in stream_shard(root, shard):
        offsets = ragged.offsets_of(column(documents.table, "tokens"))
        ids = documents.tokens.clip(max=len(codec.vocabulary.pieces) - 1)
        texts, contexts = [], []
        for row, source in enumerate(documents.table["source"].to_pylist()):
            text = codec.text_of(ids[offsets[row] + 1 : offsets[row + 1] - recipe.eos])
            own, context = separators[source](text) if source in separators else (text, b"")
            texts.append(own)
            contexts.append(context)
        table = with_identity(documents.table).drop_columns("hash").rename_columns({"identity": "hash"})
        yield table, words_of(texts, contexts)


def held_out_texts(root: str, manifest: Manifest, recipe: Recipe, codec: Codec) -> pa.Table:
    """A version's held-out documents as a table of TEXTS, with the words that their tokens spell."""
    tables = [TEXTS.empty_table()]
    for name, split in manifest.splits.items():
        if name == TRAIN:
            continue
        quotas = [quota for quota in recipe.held_out() if quota.name == name and quota.is_named]
        named = [source.name for quota in quotas for source in recipe.sources_of(quota)]
        for shard in shards_of(root, split):
            for table, words in shard_words(root, shard, recipe, codec):
                columns = {"split": pa.repeat(name, len(table)), "named": np.isin(column(table, "source"), named)}
                tables.append(describe_texts(words, np.arange(len(table)), columns, table))
    return pa.concat_tables(tables)


def _separators(recipe: Recipe, codec: Codec) -> dict[str, Separator]:
    separators: dict[str, Separator] = {}
    for source in recipe.sources:
        if source.conversation_fields:
            separators[source.name] = partial(_separate_turns, _turn_marks(codec))
        elif source.template and not (source.source_tokenizer or source.apply):
            literals = [literal.encode() for literal, _ in parse_template(source.template) if literal]
            separators[source.name] = partial(_separate_fields, literals)
    return separators


def _separate_fields(literals: list[bytes], text: bytes) -> tuple[bytes, bytes]:
    """Each of a template's own stretches is taken to be where it first follows the one before."""
    fields, rest = [], text
    for literal in literals:
        field, found, after = rest.partition(literal)
        if found:
            fields.append(field)
            rest = after
    return b"\n".join([*fields, rest]), text


def _turn_marks(codec: Codec) -> re.Pattern[bytes]:
    """What chat templates write between turns: a role's name in some frame, which is the group, or a control token."""
    roles = "|".join(sorted({*ROLES, "human", "model"}))
    controls = "|".join(map(re.escape, sorted(codec.control_tokens, key=len, reverse=True))) or "(?!)"
    framed_role = rf"(?:<\|?|\[|#+ |{controls}|(?m:^))(?i:({roles}))(?:\|?>|\]|:|\n|{controls})"
    return re.compile(f"{framed_role}|{controls}".encode())


def _separate_turns(marks: re.Pattern[bytes], text: bytes) -> tuple[bytes, bytes]:
    start, *rest = marks.split(text)
    own, context = [start], []
    is_instruction = False
    for role, said in zip(rest[::2], rest[1::2], strict=True):
        if role:
            is_instruction = role.decode().lower() in INSTRUCTING_ROLES
        if is_instruction:
            context.append(said)
        else:
            own.append(said)
    return b"\n".join(own), b"\n".join(context)
