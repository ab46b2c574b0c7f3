"""The settings that say how much of each source a trainer draws."""

from collections.abc import Collection, Sequence
from typing import Annotated

from tokenmill.schemas.errors import UsageError, listed, suggestion
from tokenmill.schemas.settings import Amount, Positive, Settings, about
from tokenmill.schemas.source import Source


class Phase(Settings, frozen=True, kw_only=True):
    """A stretch of a training run with weights of its own. The last phase's weights also hold after its end."""

    tokens: Annotated[
        Positive | None, about("How many tokens the phase lasts, over all ranks. The last phase may leave it out.")
    ] = None
    weights: Annotated[dict[str, Amount], about("Each source's share of those tokens. Name every source.")]


def check_weights(sources: Sequence[Source], phases: Sequence[Phase] = ()) -> None:
    """Raise UsageError unless the sources' weights, their repeats or the phases make one mixture."""
    unweighted = [source.name for source in sources if source.weight is None]
    has_weights = len(unweighted) < len(sources)
    has_repeats = any(source.repeats is not None for source in sources)
    if phases and (has_weights or has_repeats):
        raise UsageError("the phases set the weights, so remove weight and repeats from the sources.")
    if has_weights and has_repeats:
        raise UsageError("give the sources weights or repeats, not both.")
    if has_weights and unweighted:
        raise UsageError(f"give {listed(unweighted)} a weight too. With 0, a source is not trained on.")
    if sources and all(source.weight == 0 or source.repeats == 0 for source in sources):
        raise UsageError("every source has a weight or repeats of 0, so there would be nothing to train on.")
    if sources:
        check_phases(phases, [source.name for source in sources])


def check_phase_lengths(phases: Sequence[Phase]) -> None:
    """Raise UsageError unless each phase but the last has a length."""
    for number, phase in enumerate(phases[:-1], 1):
        if phase.tokens is None:
            raise UsageError(f"phase {number} has no tokens, so the next would never start. Give it a length.")


def check_phases(phases: Sequence[Phase], sources: Collection[str]) -> None:
    """Raise UsageError unless the phases follow each other, and each weighs exactly these sources."""
    check_phase_lengths(phases)
    for number, phase in enumerate(phases, 1):
        for name in phase.weights:
            if name not in sources:
                hint = suggestion(name, sources) or f" The sources are {listed(sources)}."
                raise UsageError(f'phase {number} names the unknown source "{name}".{hint}')
        absent = [name for name in sources if name not in phase.weights]
        if absent:
            raise UsageError(
                f"phase {number} does not name {listed(absent)}. Give a weight of 0 to leave a source out."
            )
        if not any(phase.weights.values()):
            raise UsageError(f"every weight of phase {number} is 0, so there would be nothing to train on.")
