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


class Caller(NamedTuple):
    """Attributes:
    is_nnx: Whether Flax's nnx layer is calling.
    decodes: Whether Flax's layer is calling with `decode=True`.
    replaced: The keywords of a `functools.partial` that it has replaced with its own.
    """

    is_nnx: bool
    decodes: bool
    replaced: dict[str, Any]


def find(frame: FrameType | None) -> Caller:
    """From this frame up, past the user's own functions.

    Not past JAX's, since a transformation may reuse its trace for another layer.
    """
    module = ""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] in ("flax", "jax", "jflash"):
            break
        frame = frame.f_back
    if frame is None or module not in (_LINEN, _NNX) or "self" not in frame.f_locals:
        return Caller(is_nnx=False, decodes=False, replaced={})
    arguments = frame.f_locals
    layer, in_call = arguments["self"], arguments.get("decode")
    function = layer.attention_fn
    if module == _LINEN:
        _check_nothing_is_left_out(function, arguments)
    bound: Any = function.keywords if isinstance(function, functools.partial) else {}
    replaced = {
        x: bound[x] for x in ("mask", "is_causal", "precision", "dropout_rate") if x in bound
    }
    return Caller(module == _NNX, bool(layer.decode if in_call is None else in_call), replaced)


def _check_nothing_is_left_out(function: Any, arguments: dict[str, Any]) -> None:
    needed = ["mask"] if arguments.get("mask") is not None else []
    if arguments["self"].dropout_rate and arguments.get("dropout_rng") is not None:
        needed += ["dropout_rng", "dropout_rate"]
    if lacking := [x for x in needed if x not in inspect.signature(function).parameters]:
        raise TypeError(
            f"attention_fn must name {', '.join(lacking)} among its parameters, or Flax's layer "
            "leaves that out. jflash.nn.linen.MultiHeadAttention also passes them as **keywords"
        )
