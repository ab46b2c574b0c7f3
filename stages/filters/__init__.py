"""The filters, one module each. CONTRIBUTING.md shows how to add one."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tokenmill.schemas.errors import UsageError, suggestion
from tokenmill.schemas.registry import Registry
from tokenmill.stages.stage import Filter

# They run in this order.
FILTERS: Registry[type[Filter]] = Registry(
    __name__,
    {
        # One line for each: "name": "module:Class",
    },
)


def active_filters(settings: Mapping[str, Any]) -> list[Filter]:
    """The filters that a recipe's `[filters]` switches on. Raises UsageError for a wrong key or value."""
    known = [name for kind in FILTERS.values() for name in kind.__struct_fields__]
    for key in sorted(settings.keys() - known):
        raise UsageError(f'no filter has the setting "{key}".{suggestion(key, known)}')
    given = (
        (kind, {key: settings[key] for key in kind.__struct_fields__ if key in settings}) for kind in FILTERS.values()
    )
    try:
        return [msgspec.convert(own, kind) for kind, own in given if own]
    except msgspec.ValidationError as error:
        raise UsageError(f"a filter's settings are wrong: {str(error).replace('$.', '')}.") from None
