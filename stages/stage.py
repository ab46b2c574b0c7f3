"""The contract of a stage. The name of a part, the ledger, the counts, `verify` and the report all follow from it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from tokenmill.schemas.reasons import DropReason
from tokenmill.schemas.recipe import Settings, Source

if TYPE_CHECKING:
    from tokenmill.schemas.batch import Batch


class Stage(Settings, frozen=True, kw_only=True):
    """One step on a batch of documents. A subclass's fields are its settings.

    A stage sees no other setting, and its fields are digested into the name of each part. So a part that was made
    with other settings is never reused.
    """

    reasons: ClassVar[tuple[DropReason, ...]] = ()
    """Each reason for which it may drop a row, in the order in which they apply."""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """The stage, with those of the settings that are its own."""
        return cls(**{name: settings[name] for name in cls.__struct_fields__ if name in settings})

    def columns(self, source: Source) -> tuple[str, ...]:
        """The fields of a source's records that it needs in `batch.columns`. Readers parse no others.

        A file in which no row has one of them is an error.
        """
        return ()

    def optional_columns(self, source: Source) -> tuple[str, ...]:
        """More such fields, which a file need not have. A source in which no row has one of them is an error."""
        return ()

    def apply(self, batch: "Batch") -> "Batch":
        """A new batch, with this stage's results. The same batch and settings must always give the same."""
        raise NotImplementedError


class Filter(Stage, frozen=True, kw_only=True):
    """A stage that keeps or drops each document, after cleaning and before tokenizing. It has one of `reasons`.

    Its fields, annotated with `about`, become flags of `build` and keys of a recipe's `[filters]`. It runs if any of
    them is given.
    """

    def keeps(self, text: str, fields: Mapping[str, Any]) -> bool:
        """Whether to keep a document. `fields` has the row's value, or None, for each of the `columns`."""
        raise NotImplementedError

    def apply(self, batch: "Batch") -> "Batch":
        rows = [
            row
            for row, text in enumerate(batch.texts)
            if text and not self.keeps(text, {name: values[row] for name, values in batch.columns.items()})
        ]
        return batch.drop(rows, self.reasons[0].name)
