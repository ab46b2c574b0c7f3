"""The settings of a benchmark, whose texts are kept out of train."""

from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.source import Source


def check_benchmark(source: Source) -> None:
    """Raise UsageError for a setting that applies only to a source that is trained on."""
    if source.validation or source.token_budget is not None or source.group_field:
        raise UsageError(f'"{source.name}" is only kept out of train, so it takes no validation, budget or groups.')
    if (source.weight, source.repeats) != (None, None):
        raise UsageError(f'"{source.name}" is only kept out of train, so it takes no weight or repeats.')
