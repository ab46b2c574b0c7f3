"""Select train: drop duplicates and unusable documents, and fill the budgets."""

from collections.abc import Sequence
from dataclasses import replace

import apache_beam as beam
import numpy as np
import pyarrow as pa

from tokenmill.schemas.errors import InputError
from tokenmill.schemas.part import Part
from tokenmill.schemas.reasons import Status
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.source import Source
from tokenmill.schemas.tables import column
from tokenmill.storage.work.parts import rows_of
from tokenmill.transforms.composite import PCollection, transform
from tokenmill.transforms.select.budgets import FillBudgets
from tokenmill.transforms.select.deduplicate import Bucket, Deduplicate, kept_copies


@transform
def SelectTrain(
    parts: PCollection[Part],
    recipe: Recipe,
    buckets: int,
    existing: Sequence[PCollection[Bucket]] = (),
    spent: PCollection[tuple[str, int]] | None = None,
) -> PCollection[Part]:
    """Mark what does not train. `existing` and `spent` hold the texts and the tokens that a parent version keeps.

    A text is a duplicate only of a copy that fits its source's budget. So with `dedup`, the sources after one with a
    budget wait for a later round.
    """
    done: list[PCollection[Part]] = []
    for number, sources in enumerate(_rounds(recipe), 1):
        own = parts
        if len(sources) < len(recipe.sources):
            own = parts | f"Round {number}" >> beam.Filter(_is_from, [source.name for source in sources])
        if done:
            existing = (*existing, done[-1] | f"Kept before {number}" >> beam.FlatMap(kept_copies, buckets))
        if recipe.dedup:
            own = own | f"Deduplicate {number}" >> Deduplicate(buckets, existing)
        own = own | f"Drop unusable {number}" >> beam.Map(drop_unusable, recipe.lossy, recipe.eos)
        if budgets := {source.name: source.token_budget for source in sources if source.token_budget is not None}:
            own = own | f"Fill budgets {number}" >> FillBudgets(budgets, recipe.sample_seed, spent)
        done.append(own)
    return done[0] if len(done) == 1 else done | beam.Flatten() | beam.Reshuffle()


def _rounds(recipe: Recipe) -> list[list[Source]]:
    rounds: list[list[Source]] = [[]]
    for source in recipe.sources:
        if recipe.dedup and rounds[-1] and rounds[-1][-1].token_budget is not None:
            rounds.append([])
        rounds[-1].append(source)
    return rounds


def _is_from(part: Part, sources: list[str]) -> bool:
    return part.origin.source in sources


def drop_unusable(part: Part, lossy: str, eos: bool) -> Part:
    """Mark the train documents that have no tokens and, if asked, the lossy ones."""
    table, status = rows_of(part)
    tokenless, inexact = column(table, "tokens") == 1 + eos, ~column(table, "exact")
    for row in np.flatnonzero(tokenless & (status == Status.HELD_OUT))[:1]:
        raise InputError(
            f"{_place(table, row)} is held out, and this tokenizer gives it no token. Dropping it would make the "
            "held-out texts depend on the tokenizer: remove it from the source, or choose another --split-seed."
        )
    status[tokenless & (status == Status.TRAIN)] = Status.NO_TOKENS
    if lossy == "drop":
        status[inexact & (status == Status.TRAIN)] = Status.LOSSY
    elif lossy == "fail":
        for row in np.flatnonzero(inexact & (status <= Status.HELD_OUT))[:1]:
            raise InputError(
                f"{_place(table, row)} is lossy: its tokens do not spell its text. `tokenmill check-tokenizer` "
                "shows what is lost. To go on, give --lossy keep or --lossy drop."
            )
    return replace(part, status=status)


def _place(table: pa.Table, row: int) -> str:
    (record,) = table.select(["source", "file", "row", "hash"]).slice(row, 1).to_pylist()
    if record["file"] is None:
        return f"the text with hash {record['hash'].hex()}"
    return f'row {record["row"]} of {record["file"]} in source "{record["source"]}"'
