"""The contract of a stage. The name of a part, the ledger, the counts, `verify` and the report all follow from it."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from tokenmill.schemas.reasons import DropReason
from tokenmill.schemas.settings import Settings
from tokenmill.schemas.source import Source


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

    def apply(self, batch: Any) -> Any:
        """Return a new batch with this stage's results. The same batch and settings must always give the same.

        A subclass names the types of batch that it takes and gives, from `schemas/batch.py`.
        """
        raise NotImplementedError
