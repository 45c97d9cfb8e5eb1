"""Refuses a function that an nnx layer keeps, if it reads a parameter through its closure.

nnx's transformations copy the modules, but not a closure. That would go on reading the
original, which gets no gradient. Adopting the parameter would move it in the model's checkpoint.
"""

import contextlib
import dis
import functools
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.errors import TraceContextError

from jflash._checks import is_concrete

#: Their functions close over no parameter, and lead on to hundreds of others.
_LIBRARIES = "jax.", "flax.", "jflash."


def check(name: str, function: Any, layer: nnx.Module, arrays_read: Callable[[], Any]) -> None:
    """`arrays_read` gives a pytree of those that the function's trace holds."""
    values = [x.get_value() for x in _reachable(function) if isinstance(x, nnx.Param)]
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


def _reachable(start: Any) -> Iterator[Any]:
    waiting = [start]
    seen: dict[int, Any] = {}  # It holds the objects, so that no id is used twice.
    while waiting:
        if id(x := waiting.pop()) not in seen:
            yield seen.setdefault(id(x), x)
            waiting += _held_by(x)


def _held_by(x: Any) -> list[Any]:
    match x:
        case type() | types.ModuleType() | nnx.Variable() | jax.Array():
            return []
        case functools.partial():
            return [x.func, x.args, x.keywords]
        case types.MethodType():
            return [x.__self__, x.__func__]
        case types.FunctionType() if not (x.__module__ or "").startswith(_LIBRARIES):
            used = [x.__globals__.get(name) for name in _globals_in(x.__code__)]
            return [*used, x.__closure__, x.__defaults__, x.__kwdefaults__, x.__dict__]
        case types.CellType():
            with contextlib.suppress(ValueError):  # It is empty.
                return [x.cell_contents]
        case dict():
            return list(x.values())
        case list() | tuple():
            return list(x)
    has_slots = hasattr(type(x), "__slots__") and not type(x).__module__.startswith(_LIBRARIES)
    methods = [vars(each).get("__call__") for each in type(x).__mro__]
    return [getattr(x, "__dict__", None), *methods, *(gc.get_referents(x) if has_slots else ())]


@functools.lru_cache(1024)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    own = frozenset(x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    return own.union(*(_globals_in(x) for x in code.co_consts if isinstance(x, types.CodeType)))
