"""A recipe's mixture: how much of each source a trainer should draw. The loader and the exports follow it."""

from typing import NamedTuple

from tokenmill.schemas.errors import UsageError
from tokenmill.schemas.manifest import Manifest
from tokenmill.schemas.splits import TRAIN


class Share(NamedTuple):
    """One source's part in a mixture, said in both of the ways that trainers take."""

    weight: float
    """Its share of the tokens. The weights sum to 1."""
    repeats: float
    """How often its documents come in an epoch."""
    tokens: int
    """How many it has in train."""


def mixture_of(manifest: Manifest) -> dict[str, Share]:
    """The share of each source that is to be trained on. Empty if the recipe has neither weights nor repeats.

    Raises:
        UsageError: Only sources with a share of 0 have documents in train.
    """
    sources = {source.name: source for source in manifest.settings.sources}
    if TRAIN not in manifest.splits or all(each.weight is None and each.repeats is None for each in sources.values()):
        return {}
    tokens = {name: totals.tokens for name, totals in manifest.splits[TRAIN].sources.items()}
    by_weight, drawn = any(each.weight is not None for each in sources.values()), {}
    for name, count in tokens.items():
        weight, repeats = sources[name].weight, sources[name].repeats
        if amount := weight if by_weight else count * (1 if repeats is None else repeats):
            drawn[name] = amount
    if not drawn:
        raise UsageError("every source that has documents in train has a weight or repeats of 0. Refresh with others.")
    total = sum(drawn.values())
    # With weights, an epoch is as long as the sources in use.
    scale = sum(tokens[name] for name in drawn) / total if by_weight else 1
    return {name: Share(each / total, each * scale / tokens[name], tokens[name]) for name, each in drawn.items()}
