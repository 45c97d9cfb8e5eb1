"""Refuses a function that an nnx layer keeps, if it reads a parameter through its closure.

nnx's transformations copy the modules, but not a closure. That would go on reading the
original, which gets no gradient. Adopting the parameter would move it in the model's checkpoint.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.errors import TraceContextError

from jflash._checks import is_concrete
from jflash._functions.reachable import reachable


def check(name: str, function: Any, layer: nnx.Module, arrays_read: Callable[[], Any]) -> None:
    """`arrays_read` gives a pytree of those that the function's trace holds."""
    held = reachable(function, is_end=lambda x: isinstance(x, nnx.Variable))
    values = [x.get_value() for x in held if isinstance(x, nnx.Param)]
    if values:  # nnx does see those of a function that is a module of the layer.
        seen = set(map(id, jax.tree.leaves(nnx.state(layer, nnx.Param))))
        values = [x for x in values if id(x) not in seen]
    arrays = jax.tree.leaves(arrays_read()) if values else []
    if any(_is_from(x, value) for x in arrays for value in values):
        raise ValueError(
            f"{name} captures an nnx.Param, which would get no gradient, since nnx cannot see "
            "into a function that a layer keeps. Give the option in the call of jflash's layer, or "
            "make the function an nnx.Module that holds the parameter"
        )


def read_by(function: Callable[..., Any], projections: Any, keywords: dict[str, Any]) -> list[Any]:
    """The arrays that an `attention_fn` reads, apart from those that the layer gives it."""
    keywords = {name: x for name, x in keywords.items() if name != "score_mod"}

    def run(*arrays: Any) -> Any:
        copy = nnx.clone(function) if isinstance(function, nnx.Module) else function
        return copy(*arrays, **keywords)

    try:
        traced = jax.make_jaxpr(run)(*projections)
    except (TraceContextError, jax.errors.JAXTypeError):
        return []  # It changes a variable that it captures, or needs values: it only runs eagerly.
    given = set(map(id, jax.tree.leaves(keywords)))
    return [x for x in traced.consts if id(x) not in given]


def _is_from(x: Any, value: object) -> bool:
    """A restored parameter may hold a NumPy array, of which a trace has a copy."""
    if isinstance(value, np.ndarray) and is_concrete(x) and x.shape == value.shape:
        return x.dtype == value.dtype and np.array_equal(x, value)
    return x is value
