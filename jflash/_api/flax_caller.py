"""What Flax's own layer knows, and does not tell its `attention_fn`.

It passes no word of its cache, replaces what `functools.partial` bound, and in linen leaves out the
arguments that a function does not name. Each would give a wrong result without an error. The
layer's frame on the stack is the only place to learn of them.
"""

import functools
import inspect
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jflash import _checks, _masks
from jflash._api.call import Call
from jflash._api.names import suggesting
from jflash._api.options import NAMES
from jflash._api.term_options import parse_score_mod

_LINEN, _NNX = "flax.linen.attention", "flax.nnx.nn.attention"
_SCORE_MODS_I = 3  # Its arguments are (score, b, n, i, j).
#: The options that depend on where a query stands. A new one is taken to, until it is listed here.
_BY_POSITION = set(NAMES) - {
    *("mask", "score_mod"),  # `by_position` looks into these.
    *("bias", "scale", "logits_soft_cap", "sinks", "dropout_rate", "dropout_key"),
    *("query_seq_lengths", "key_value_seq_lengths", "segment_ids"),
    *("query_offset", "batch_offset", "head_offset"),
    *("implementation", "precision", "reproducible", "forward_mode"),
    *("return_residual", "return_max_logits"),
    *("key_scale", "value_scale", "value_size", "batch_invariant"),
}


class Caller(NamedTuple):
    """The Flax layer that makes a call, if any does.

    Attributes:
      replaced: The keywords of a `functools.partial` that Flax's layer has replaced with its own.
      nnx_layer: The layer, if it is nnx's.
      decodes: Whether the layer does.
      cache_index: The position of the step, if it is known.
      hides_deterministic: Whether it has dropout that is off, and its function is not told so.
    """

    replaced: dict[str, Any]
    nnx_layer: Any = None
    decodes: bool = False
    cache_index: Any = None
    hides_deterministic: bool = False

    def check(self, call: Call) -> None:
        """Looks only at the call's own arrays: to run the function again could have effects."""
        if self.hides_deterministic and call.terms.dropout is not None:
            raise TypeError(
                "attention_fn drops weights though the layer is deterministic. It must name "
                "deterministic among its parameters, as jflash.nn.linen.attention_fn does"
            )
        if (layer := self.nnx_layer) is not None:
            from jflash._api import nnx_captures  # It imports nnx.

            read = call.terms, call.scale
            nnx_captures.check("score_mod or a term", layer.attention_fn, layer, lambda: read)


def find(frame: FrameType | None, keys: int) -> Caller:
    """Above the frame of one of jflash's functions, for a call with this many keys.

    A transformation may reuse its trace for another layer, so what lies past one can only raise.
    """
    is_transformed = False
    while frame and (frame := frame.f_back):
        module = frame.f_globals.get("__name__", "")
        if module in (_LINEN, _NNX) and "self" in frame.f_locals:
            return _of_layer(module, frame.f_locals, keys, is_transformed)
        if module.startswith("jflash.") and module != suggesting.__module__:
            break
        is_transformed |= module.startswith("jax.")
    return Caller({})


def checked(call: Call, options: Mapping[str, Any], frame: FrameType | None) -> Call:
    """Refuses what a function would get wrong in Flax's layer, of which it takes no hint.

    `frame` is the function's, and `options` are its arguments as they were given.
    """
    caller = find(frame, keys := call.key.shape[-3])
    _refuse_replaced(caller.replaced)
    caller.check(call)
    offset = options.get("query_offset", 0)
    index = caller.cache_index
    is_packed = call.visibility.boundaries is not None  # Its queries stand at their last keys.
    if not caller.decodes or keys == 1 or is_packed or not isinstance(offset, int):
        return call
    if offset:
        if index is None or not offset_matters(options, call.query.dtype, keys):
            return call
        return call.spoiling(*wrong_for_step(index, keys, offset))
    is_first_step = index is not None and _checks.is_concrete(index) and index == 0
    if not is_first_step and (names := by_position(options, call.query.dtype)):
        raise ValueError(
            f"with {names[0]}, a decoding step of Flax's layer needs a position. In place of "
            "jflash.attention call jflash's attention_fn, which finds it, or give an array as "
            "query_offset"
        )
    return call


def wrong_for_step(index: Any, S: int, offset: Any) -> list[jax.Array]:
    """Flags for a step past the cache, and an offset that is not its own. Known ones raise."""
    faults = {f"with decode=True, a cache of {S} tokens cannot hold one more": index >= S}
    if offset is not None:
        advice = (
            "with decode=True, the cache decides the position: use jflash's attention_fn, and give "
            "it no other query_offset"
        )
        faults[advice] = (jnp.asarray(offset) != index).any()
    for message, flag in faults.items():
        if _checks.is_concrete(flag) and flag:
            raise ValueError(message)
    return [flag for flag in faults.values() if not _checks.is_concrete(flag)]


def offset_matters(options: Mapping[str, Any], dtype: DTypeLike, S: int) -> bool:
    """For a step with a fixed one. At the last key, causality leaves all to the layer's mask."""
    names = set(by_position(options, dtype))
    if options["query_offset"] >= S - 1 and options.get("mask") is not None:
        names -= {"is_causal"}
    return bool(names)


def needed_for_dropout(layer: Any, deterministic: bool | None) -> list[str]:
    """The arguments without which a linen layer's function would lose its dropout."""
    if not layer.dropout_rate or deterministic:
        return []
    return ["dropout_rng", "dropout_rate"] + ["broadcast_dropout"] * (not layer.broadcast_dropout)


def by_position(options: Mapping[str, Any], dtype: DTypeLike) -> list[str]:
    """Those of `attention`'s options whose effect depends on where a query stands."""
    given = {name: x for name, x in options.items() if x is not None and x is not False}
    found = [name for name in given if name in _BY_POSITION]
    if (score_mod := parse_score_mod(given.get("score_mod"), dtype)) and score_mod.reads(
        _SCORE_MODS_I
    ):
        found.append("score_mod")
    parts = _masks.atoms(_masks.as_mask("mask", given.get("mask", True)))
    return found + [f"mask {part}" for part in parts if part.reads_position()]


def _of_layer(module: str, variables: Mapping[str, Any], keys: int, is_transformed: bool) -> Caller:
    layer = variables["self"]
    function = layer.attention_fn
    hides_deterministic = False
    if module == _LINEN:
        named = inspect.signature(function).parameters
        # Without dropout, it may be traced.
        deterministic = layer.dropout_rate and (layer.deterministic or variables["deterministic"])
        _check_nothing_is_left_out(named, variables, deterministic)
        hides_deterministic = bool(deterministic) and "deterministic" not in named
    # A decorator such as `jax.named_scope` shows Flax the signature of what it wraps.
    inner = inspect.unwrap(function, stop=lambda x: isinstance(x, functools.partial))
    is_partial = isinstance(inner, functools.partial)
    replaced = _replaced(module, variables, inner.keywords) if is_partial else {}
    if is_transformed:
        _refuse_replaced(replaced)
    # A function in between may have cut the cache, and then the index is not that of these keys.
    is_whole = not is_transformed and variables.get("max_length") == keys
    index = variables.get("cur_index") if is_whole else None
    nnx_layer = layer if module == _NNX else None
    return Caller(replaced, nnx_layer, "cur_index" in variables, index, hides_deterministic)


def _replaced(module: str, variables: Mapping[str, Any], bound: dict[str, Any]) -> dict[str, Any]:
    """The keywords of the layer's `functools.partial` for which it passes other values."""
    layer = variables["self"]
    passed = {name: getattr(layer, name) for name in ("precision", "dropout_rate")}
    passed["mask"] = variables.get("mask")
    if module == _NNX:
        passed["is_causal"] = variables.get("is_causal")
    else:
        named = inspect.signature(layer.attention_fn).parameters
        passed = {name: x for name, x in passed.items() if name in named}
    return {
        name: x
        for name, x in bound.items()
        if name in passed and x is not None and (name == "mask" or x != passed[name])
    }


def _refuse_replaced(replaced: dict[str, Any]) -> None:
    if replaced:
        raise TypeError(
            f"Flax's layer replaces the {next(iter(replaced))} that functools.partial bound: bind "
            "it by calling jflash's attention_fn with keywords alone"
        )


def _check_nothing_is_left_out(
    named: Any, variables: Mapping[str, Any], deterministic: bool | None
) -> None:
    needed = ["mask"] if variables.get("mask") is not None else []
    needed += needed_for_dropout(variables["self"], deterministic)
    if lacking := [x for x in needed if x not in named]:
        raise TypeError(
            f"attention_fn must name {', '.join(lacking)} among its parameters, or Flax's layer "
            "leaves that out. jflash.nn.linen.MultiHeadAttention also passes them as **keywords"
        )
