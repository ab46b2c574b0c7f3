"""The words of stored documents, from their tokens. They are the text's own words wherever the document is exact."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenmill.overlap.shingles import describe_texts
from tokenmill.overlap.words import Words, words_of
from tokenmill.schemas import ragged
from tokenmill.schemas.manifest import Manifest, Shard
from tokenmill.schemas.markup import parse_template
from tokenmill.schemas.protected import SHINGLES, TEXTS, as_texts, with_words
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.splits import TRAIN
from tokenmill.schemas.tables import column, with_identity
from tokenmill.storage.dataset.listed_tables import read_listed_table
from tokenmill.storage.dataset.shard_reader import stream_shard
from tokenmill.storage.dataset.versions import shards_of
from tokenmill.tokenization.codec import Codec


def shard_words(root: str, shard: Shard, recipe: Recipe, codec: Codec) -> Iterator[tuple[pa.Table, Words]]:
    """A shard's documents, some at a time: their table and their words."""
    literals = {
        source.name: [literal.encode() for literal, _ in parse_template(source.template)]
        for source in recipe.sources
        if source.template
    }
    for documents in stream_shard(root, shard):
        offsets = ragged.offsets_of(column(documents.table, "tokens"))
        ids = documents.tokens.clip(max=len(codec.vocabulary.pieces) - 1)
        places = zip(offsets[:-1] + 1, offsets[1:] - recipe.eos, documents.table["source"].to_pylist(), strict=True)
        texts = [_without(literals.get(source, []), codec.text_of(ids[start:stop])) for start, stop, source in places]
        table = with_identity(documents.table).drop_columns("hash").rename_columns({"identity": "hash"})
        yield table, words_of(texts)


def _without(literals: list[bytes], text: bytes) -> bytes:
    """A text without its template's own stretches, each of which is taken where it first follows the one before."""
    fields = []
    for literal in filter(None, literals):
        field, found, rest = text.partition(literal)
        if found:
            fields.append(field)
            text = rest
    return b" ".join([*fields, text])


def held_out_texts(root: str, manifest: Manifest, recipe: Recipe, codec: Codec) -> pa.Table:
    """A version's held-out documents, as a table of TEXTS."""
    tables = [TEXTS.empty_table()]
    for name, split in manifest.splits.items():
        quotas = [quota for quota in recipe.held_out() if quota.name == name and quota.is_named]
        named = [source.name for quota in quotas for source in recipe.sources_of(quota)]
        for shard in shards_of(root, split) if name != TRAIN else ():
            for table, words in shard_words(root, shard, recipe, codec):
                columns = {"split": pa.repeat(name, len(table)), "named": np.isin(column(table, "source"), named)}
                tables.append(describe_texts(words, np.arange(len(table)), columns, table))
    if manifest.tokenizer.chat and manifest.ledger.shingles:
        # A conversation's tokens also spell its template and its system prompt, which say nothing about it.
        better = as_texts(read_listed_table(root, manifest.ledger.shingles, SHINGLES))
        return with_words(pa.concat_tables(tables), better)
    return pa.concat_tables(tables)
