"""Composite transforms written as functions, with types that mypy checks from one stage of a graph to the next."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import apache_beam as beam

In = TypeVar("In")
Out = TypeVar("Out")
P = ParamSpec("P")

if TYPE_CHECKING:
    # mypy does not read Beam, whose own annotations are incomplete. These say what the graphs rely on.
    class PCollection(Generic[Out]):
        pipeline: Any

    class Transform(Generic[In, Out]):
        def __ror__(self, inputs: In) -> Out: ...
        def __rrshift__(self, label: str) -> Self: ...

else:
    PCollection, Transform = beam.PCollection, beam.PTransform


def transform(expand: Callable[Concatenate[In, P], Out]) -> Callable[P, "Transform[In, Out]"]:
    """Make a function of collections into a PTransform: `Name(inputs, a, b)` is applied as `inputs | Name(a, b)`.

    Beam's own `ptransform_fn` would hide the function's types from mypy, and put its arguments into the job's graph.
    """

    @wraps(expand)
    def create(*arguments: P.args, **options: P.kwargs) -> Any:
        composite = beam.ptransform_fn(lambda inputs: expand(inputs, *arguments, **options))()
        composite.label = expand.__name__
        return composite

    return create


def MapPairs(function: Callable[..., Any], *arguments: object) -> Any:
    """Call `function(key, value, *arguments)` on each pair. Beam's MapTuple wants defaults for such arguments."""
    return function.__name__ >> beam.Map(lambda pair, *rest: function(*pair, *rest), *arguments)
