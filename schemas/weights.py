"""The settings that say how much of each source a trainer draws."""

from collections.abc import Sequence

from tokenmill.schemas.errors import UsageError, listed
from tokenmill.schemas.source import Source


def check_weights(sources: Sequence[Source]) -> None:
    """Raise UsageError unless the sources' weights or repeats make one mixture."""
    unweighted = [source.name for source in sources if source.weight is None]
    if len(unweighted) < len(sources):
        if any(source.repeats is not None for source in sources):
            raise UsageError("give the sources weights or repeats, not both.")
        if unweighted:
            raise UsageError(f"give {listed(unweighted)} a weight too. With 0, a source is not trained on.")
    if sources and all(0 in (source.weight, source.repeats) for source in sources):
        raise UsageError("every source has a weight or repeats of 0, so there would be nothing to train on.")
