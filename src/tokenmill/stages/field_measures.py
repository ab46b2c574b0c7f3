"""Read the measures that the selection takes from a field of each record."""

from typing import Self

import pyarrow as pa

from tokenmill.formats.batching import place_of
from tokenmill.schemas.batch import TextBatch
from tokenmill.schemas.errors import InputError
from tokenmill.schemas.recipe import Recipe
from tokenmill.schemas.source import Source
from tokenmill.schemas.step_columns import Role, StepColumn
from tokenmill.schemas.steps import COLUMNS, columns_of
from tokenmill.stages.stage import Stage


class ReadMeasures(Stage, frozen=True, kw_only=True):
    fields: dict[str, str]
    """For each measure's column, the field that it is read from."""
    sources: dict[str, Source]

    @classmethod
    def for_recipe(cls, recipe: Recipe) -> Self:
        measures = [column for column in columns_of(recipe, Role.MEASURE) if column.convert]
        return cls(
            fields={column.name: getattr(recipe, column.setting) for column in measures},
            sources={source.name: source.reading_only() for source in recipe.sources},
        )

    def optional_columns(self, source: Source) -> tuple[str, ...]:
        return tuple(self.fields.values())

    def apply(self, batch: TextBatch) -> TextBatch:
        measures = {column.name: self._read(batch, column) for column in COLUMNS if column.name in self.fields}
        return batch.replace(measures=batch.measures | measures)

    def _read(self, batch: TextBatch, column: StepColumn) -> pa.Array:
        assert column.convert
        field, measures = self.fields[column.name], []
        for row, (text, value) in enumerate(zip(batch.texts, batch.columns[field], strict=True)):
            try:
                measures.append(column.convert(value) if text else None)
            except ValueError as error:
                place = place_of(batch, row, self.sources[batch.origin.source])
                raise InputError(f"{place}: {column.refusal(field, error)}") from None
        return pa.array(measures, column.field.type)
