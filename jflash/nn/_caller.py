"""What Flax's own layer knows, and does not tell its `attention_fn`.

It passes no word of its cache, replaces what `functools.partial` bound, and in linen leaves out the
arguments that a function does not name. Each would give a wrong result without an error. The
layer's frame on the stack is the only place to learn of them.
"""

import functools
import inspect
from types import FrameType
from typing import Any, NamedTuple

_LINEN, _NNX = "flax.linen.attention", "flax.nnx.nn.attention"
_REPLACED = "mask", "is_causal", "precision", "dropout_rate"


class Caller(NamedTuple):
    """Attributes:
    replaced: The keywords of a `functools.partial` that Flax's layer has replaced with its own.
    kept_by_nnx: The layer's `attention_fn`, if that is nnx's layer.
    decodes: Whether the layer does.
    cache_index: The position of the step, if it is known.
    """

    replaced: dict[str, Any]
    kept_by_nnx: Any = None
    decodes: bool = False
    cache_index: Any = None


def find(frame: FrameType | None, keys: int) -> Caller:
    """From this frame up, for a call with this many keys.

    A transformation may reuse its trace for another layer, so what lies past one can only raise.
    """
    is_transformed = False
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module in (_LINEN, _NNX) and "self" in frame.f_locals:
            return _of_layer(module, frame.f_locals, keys, is_transformed)
        if module.startswith("jflash."):
            break
        is_transformed |= module.startswith("jax.")
        frame = frame.f_back
    return Caller({})


def _of_layer(module: str, variables: Any, keys: int, is_transformed: bool) -> Caller:
    function = variables["self"].attention_fn
    if module == _LINEN:
        _check_nothing_is_left_out(function, variables)
    bound: Any = function.keywords if isinstance(function, functools.partial) else {}
    replaced: Any = {name: bound[name] for name in _REPLACED if name in bound}
    if is_transformed and replaced:
        raise TypeError(
            f"Flax's layer replaces the {next(iter(replaced))} that functools.partial bound: bind "
            "it by calling jflash's attention_fn with keywords alone"
        )
    # A function in between may have cut the cache, and then the index is not that of these keys.
    is_whole = not is_transformed and variables.get("max_length") == keys
    index = variables.get("cur_index") if is_whole else None
    return Caller(replaced, function if module == _NNX else None, "cur_index" in variables, index)


def _check_nothing_is_left_out(function: Any, variables: Any) -> None:
    needed = ["mask"] if variables.get("mask") is not None else []
    if (layer := variables["self"]).dropout_rate and variables.get("dropout_rng") is not None:
        needed += ["dropout_rng", "dropout_rate", "deterministic"]
        needed += [] if layer.broadcast_dropout else ["broadcast_dropout"]
    if lacking := [x for x in needed if x not in inspect.signature(function).parameters]:
        raise TypeError(
            f"attention_fn must name {', '.join(lacking)} among its parameters, or Flax's layer "
            "leaves that out. jflash.nn.linen.MultiHeadAttention also passes them as **keywords"
        )
