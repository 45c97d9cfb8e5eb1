"""Finds the objects that a user's function holds, such as a framework's parameters."""

import contextlib
import dis
import functools
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax

#: Their functions close over no parameter, and lead on to hundreds of others.
_LIBRARIES = "jax.", "flax.", "keras.", "jflash."


def reachable(start: Any, is_end: Callable[[Any], bool]) -> Iterator[Any]:
    """In the same order in every process. It does not look into an object that `is_end`."""
    waiting = [start]
    seen: dict[int, Any] = {}  # It holds the objects, so that no id is used twice.
    while waiting:
        if id(x := waiting.pop()) not in seen:
            yield seen.setdefault(id(x), x)
            waiting += [] if is_end(x) else _held_by(x)


def _held_by(x: Any) -> list[Any]:
    match x:
        case type() | types.ModuleType() | jax.Array():
            return []
        case functools.partial():
            return [x.func, x.args, x.keywords]
        case types.MethodType():
            return [x.__self__, x.__func__]
        case types.FunctionType() if not (x.__module__ or "").startswith(_LIBRARIES):
            used = [x.__globals__.get(name) for name in sorted(_globals_in(x.__code__))]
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
