"""Measures for the stored documents of a dataset that lacks them. A subset needs these, since it reads no sources."""

import pyarrow as pa

from tokenmill.schemas.errors import InputError
from tokenmill.schemas.manifest import Shard
from tokenmill.schemas.step_columns import StepColumn
from tokenmill.selection.conditions import field_values
from tokenmill.stages.word_measures import WORD_MEASURES
from tokenmill.storage.work import plans
from tokenmill.storage.work.workspace import Workspace
from tokenmill.tokenization.pinning import PinnedTokenizer


def measure_stored(column: StepColumn, shard: Shard, workspace: Workspace) -> pa.ChunkedArray:
    """Work out a measure of a shard's documents, from their kept fields or from the words that their tokens spell."""
    root, parent = plans.read_holder(workspace)
    recipe = plans.read_plan(workspace).recipe
    if column.convert:
        field = getattr(recipe, column.setting)
        try:
            measures = list(map(column.convert, field_values(root, parent, shard, field).to_pylist()))
        except ValueError as error:
            raise InputError(f"{root}: {column.refusal(field, error)}") from None
        return pa.chunked_array([measures], column.field.type)

    # Numba takes a while to import, and most runs do without these words.
    from tokenmill.overlap.stored import shard_words

    measure = WORD_MEASURES[column.name]
    pieces = shard_words(root, shard, recipe, PinnedTokenizer.of(root, parent).load())
    return pa.chunked_array([measure(*words) for _, words in pieces], column.field.type)
