"""What Flax's two kinds of layer share: `attention_fn`, and the handling of their arguments."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Unpack, cast

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jflash import _checks
from jflash._api import flax_caller
from jflash._api.attention import attention
from jflash._api.call import parse
from jflash._api.options import Floats, MaskLike, Options
from jflash._api.serve import serve
from jflash._api.weights import weights_before_dropout
from jflash._masks import as_mask, widens_causal
from jflash.nn import _cache, _options
from jflash.nn._options import IS_ADDITIVE, Keywords
from jflash.nn._signatures import AttentionFnOptions


class AttentionFn:
    """`jflash.attention` as the `attention_fn` of Flax's `MultiHeadAttention`, in linen and nnx.

    Pass it as it is, or first call it with keywords alone, which binds a mask and the options of
    `jflash.attention`. A bound mask joins the layer's by "and".

    A step of a layer with `decode=True` stands at its cache's index. For any other lone query with
    an array as its mask, an option that depends on the position needs a bound `query_offset`, or
    `decode=True`, which puts it at the last key that the mask shows.

    Examples:
      >>> import flax.linen as nn, jax, jflash
      >>> windowed = jflash.nn.linen.attention_fn(mask=jflash.masks.Window(16, 0))
      >>> layer, x = nn.MultiHeadAttention(4, attention_fn=windowed), jax.numpy.ones((2, 64, 32))
      >>> layer.init_with_output(jax.random.key(0), x)[0].shape
      (2, 64, 32)
    """

    def __init__(self, **bound: Any) -> None:
        self._bound = bound

    def __repr__(self) -> str:
        bound = ", ".join(f"{name}={_checks.brief(x)}" for name, x in self._bound.items())
        return f"attention_fn({bound})"

    def __eq__(self, other: object) -> bool:
        """By value, but arrays by identity. JAX compares the functions in two layers' pytrees."""
        if not isinstance(other, AttentionFn):
            return NotImplemented
        return self._key() == other._key()

    def _key(self) -> list[Any]:
        leaves, structure = jax.tree.flatten(self._bound)
        values = (id(x) if isinstance(x, _checks.ARRAY_TYPES) else x for x in leaves)
        return [structure, *map(type, leaves), *values]

    def __hash__(self) -> int:
        return hash(frozenset(self._bound))

    def __deepcopy__(self, _: Any) -> "AttentionFn":
        return self

    # linen passes only the arguments that are named here, so those that cannot be served are too.
    def __call__(
        self,
        query: jax.Array | None = None,
        key: jax.Array | None = None,
        value: jax.Array | None = None,
        bias: Floats | None = None,
        mask: MaskLike | None = None,
        broadcast_dropout: bool | None = None,
        dropout_rng: jax.Array | None = None,
        dropout_rate: float | None = None,
        deterministic: bool | None = None,
        dtype: DTypeLike | None = None,
        precision: lax.PrecisionLike = None,
        module: Any = None,
        *,
        force_fp32_for_softmax: bool = False,  # The softmax always is.
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
        decode: bool | None = None,
        **keywords: Unpack[AttentionFnOptions],
    ) -> Any:
        _check_is_served(qk_attn_weights_einsum, attn_weights_value_einsum)
        own = {"bias": bias, "mask": mask, "precision": precision, "decode": decode}
        later = _options.given({**keywords, **own}, also=("precision", "decode"))
        if query is None and key is None and value is None:
            of_layer = broadcast_dropout, dropout_rng, dropout_rate, deterministic, dtype
            if any(x is not None for x in of_layer):
                raise TypeError("attention_fn cannot bind dropout or dtype: give them to the layer")
            return AttentionFn(**_options.joined(self._bound, later))

        query, key, value = _operands(query, key, value)
        caller = flax_caller.find(inspect.currentframe(), key.shape[-3])
        bound = self(**caller.replaced)._bound
        options = _on_top_of(bound, later, is_from_layer=deterministic is not None)
        wrong_rows = [options.pop(IS_ADDITIVE, None)]
        decode = options.pop("decode", None)
        if query.shape[-3] == 1 and caller.cache_index is not None:
            offset = _fixed_offset(bound, options, query, key)
            wrong_rows += flax_caller.wrong_for_step(caller.cache_index, key.shape[-3], offset)
            if "query_offset" not in options:
                options = _at(caller.cache_index, options, query, key)
        elif query.shape[-3] == 1 and "query_offset" not in options:
            if _options.is_array_mask(later):
                options = _of_lone_query(options, later["mask"], query, key, decode)
            elif (caller.decodes or decode) and key.shape[-3] > 1:
                _check_needs_no_position(options, query)
        if dropout_rate and not deterministic:
            if dropout_rng is None:
                raise ValueError(f"dropout_rate={dropout_rate} needs a dropout_rng")
            options |= {"dropout_rate": dropout_rate, "dropout_key": dropout_rng}
        query, key, value = _options.in_one_dtype(query, key, value, dtype=dtype)
        is_broadcast = broadcast_dropout is None or bool(broadcast_dropout)
        call = parse(query, key, value, cast(Options, options), broadcast_dropout=is_broadcast)
        caller.check(call)
        call = call.spoiling(*wrong_rows)
        if module is not None:
            _sow(module, weights_before_dropout(call).astype(query.dtype))
        return serve(call)


attention_fn = AttentionFn()


def _sow(module: Any, weights: jax.Array) -> None:
    """Where Flax's own function would put them."""
    import flax.linen

    if isinstance(module, flax.linen.Module):
        module.sow("intermediates", "attention_weights", weights)
    else:
        from flax import nnx

        module.sow(nnx.Intermediate, "attention_weights", weights)


def _check_is_served(*einsums: Any) -> None:
    if any(einsums):
        raise ValueError(
            "qk_attn_weights_einsum_cls and attn_weights_value_einsum_cls cannot be served: "
            "jflash's products are inside its kernels"
        )


def _operands(*arrays: Any) -> tuple[jax.Array, ...]:
    for name, x in zip(("query", "key", "value"), arrays, strict=True):
        if not isinstance(x, _checks.ARRAY_TYPES) or x.ndim < 3:
            raise TypeError(
                f"{name} must be an array [..., length, heads, head size], got "
                f"{_checks.brief(x)}. To bind a mask and options, give keywords alone"
            )
    return arrays


def _on_top_of(bound: Keywords, later: Keywords, is_from_layer: bool) -> Keywords:
    """A call's options joined with the bound ones."""
    if is_from_layer and later.get("is_causal") is False and "is_causal" in bound:
        # nnx always passes one, and its default must not undo what was bound.
        later = {name: x for name, x in later.items() if name != "is_causal"}
    if later.get("is_causal") is True and "query_offset" in later:
        _check_is_not_undone(bound.get("mask"))
    return _options.joined(bound, later)


def _check_is_not_undone(mask: Any) -> None:
    """A decoding layer is causal by default, and cannot see what a function in between binds."""
    if widens_causal(mask):
        raise ValueError(
            f"is_causal, a decoding layer's default, would undo part of the bound mask {mask}: "
            "give the layer that mask, or is_causal=False"
        )


def _fixed_offset(bound: Keywords, options: Keywords, query: jax.Array, key: jax.Array) -> Any:
    """One that cannot follow the steps. With an array, a function places the query itself."""
    offset = options.get("query_offset")
    if isinstance(offset, int) and flax_caller.offset_matters(options, query.dtype, key.shape[-3]):
        return offset
    return bound.get("query_offset")


def _at(position: Any, options: Keywords, query: jax.Array, key: jax.Array) -> Keywords:
    rows = _cache.rows_from(jnp.asarray(position), options, query, key.shape[-3])
    return rows | {"query_offset": position}


def _check_needs_no_position(options: Keywords, query: jax.Array) -> None:
    if names := flax_caller.by_position(options, query.dtype):
        raise ValueError(
            f"with {names[0]}, a decoding step needs a position: give attention_fn a "
            "query_offset, or decode=True and the layer's mask as it is"
        )


def _of_lone_query(
    options: Keywords, mask: Any, query: jax.Array, key: jax.Array, decode: object
) -> Keywords:
    """Where no cache is known, only the mask can tell the position of a decoding step."""
    *batch, _, N, _ = query.shape
    S = key.shape[-3]
    (array,) = jax.tree.leaves(as_mask("mask", mask))
    _checks.check_broadcasts("mask", array.shape, tuple(batch), (N, 1, S))
    if S in (0, 1) or array.shape[-1:] != (S,):
        return options
    if decode is None and (names := flax_caller.by_position(options, query.dtype)):
        raise ValueError(
            f"with {names[0]}, a lone query needs a position. Bind query_offset to attention_fn, "
            "as 0 for a class token, or decode=True if it stands at the last key that mask shows"
        )
    if decode is not None and not _checks.flag("decode", decode):
        return options
    return _at(_cache.position_in(array, tuple(batch)), options, query, key)


def unbound(function: Any) -> tuple[Any, Keywords]:
    """A layer's function, and the options bound to it, which the layer treats as its own."""
    function, options = _options.peeled(function)
    keywords: Keywords = {}
    if isinstance(function, functools.partial) and _is_jflashs(function.func):
        function, keywords = function.func, function.keywords
    if not _is_jflashs(function):
        return function, options
    bound = (attention_fn if function is attention else function)(**keywords)._bound
    options = _options.joined(bound, options)
    options = {name: x for name, x in options.items() if name != "decode"}  # The layer knows.
    return attention_fn(precision=options.pop("precision", None)), options


def _is_jflashs(function: Callable[..., Any]) -> bool:
    return function is attention or isinstance(function, AttentionFn)


def takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def check_takes(function: Callable[..., Any], names: Iterable[str], purpose: str) -> None:
    if lacking := [name for name in names if not takes(function, name)]:
        raise TypeError(
            f"attention_fn must take {', '.join(lacking)}, for {purpose}: give a function that "
            "passes its keywords on to jflash's attention_fn"
        )


def keywords_for(function: Callable[..., Any], options: Keywords, input_positions: Any) -> Keywords:
    """A layer's options as keywords. With no more than an array as mask, any function can serve."""
    if _options.is_array_mask(options) and (len(options) > 1 or isinstance(function, AttentionFn)):
        # The layer knows its positions, so `attention_fn` must not look for them in this array.
        options = options | {"mask": as_mask("mask", options["mask"])}
    check_takes(function, options, "the layer's options or its cache")
    # Flax always passes a mask. But None would replace one that the function binds by `partial`.
    mask = inspect.signature(function).parameters.get("mask")
    needed: Keywords = {"mask": None} if mask and mask.default is mask.empty else {}
    return needed | options | _options.positions(input_positions)


def for_pages(function: AttentionFn, options: Keywords, passed: Keywords) -> Keywords:
    """The options that `function` would make of a layer's, and of what Flax passes to it."""
    if passed.get("module") is not None:
        raise ValueError("sow_weights=True cannot be served with cache=, whose keys lie in pages")
    _check_is_served(*map(passed.get, ("qk_attn_weights_einsum", "attn_weights_value_einsum")))
    own = {"precision": passed["precision"]}
    own |= {} if passed["deterministic"] else {"dropout_rate": passed["dropout_rate"]}
    return _options.joined(function._bound, options, _options.given(own, also=_options.FLAX_HAS))


def three_inputs(inputs_q: Any, inputs_k: Any, inputs_v: Any) -> tuple[Any, Any, Any]:
    if inputs_k is None and inputs_v is not None:
        raise ValueError("inputs_v needs inputs_k. To use one array for both, pass it as inputs_k")
    inputs_k = inputs_q if inputs_k is None else inputs_k
    return inputs_q, inputs_k, inputs_k if inputs_v is None else inputs_v
