"""`jax.nn.dot_product_attention`, with its own errors and results, made of `attention`.

The two differ in what a hidden key is. `attention` gives it no weight, and `jax.nn` gives it the
logit `FLOOR`. That shows in a row with no higher logit, which gets the mean of its hidden values.
"""

import dataclasses
import functools
import operator
import types
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _checks, _masks
from jflash._api.attention import attention
from jflash._jax import internals
from jflash._jax.lowering_warning import warning_when_lowered
from jflash._jax.numbers import Numeric, accumulator_dtype, array_module
from jflash._masks import Mask
from jflash._problem.visibility import outside
from jflash._static import StaticFloat, StaticInt

FLOOR = float(np.float32(-0.7) * np.finfo(np.float32).max)
#: Up to this many queries, a boolean for each score is small beside the keys and values.
_FEW_QUERIES = 16

#: JAX's function, whose code `patch` replaces, and a copy that keeps that code.
FUNCTION = internals.own_attention()
original = types.FunctionType(FUNCTION.__code__, FUNCTION.__globals__, None, FUNCTION.__defaults__)
original.__kwdefaults__ = FUNCTION.__kwdefaults__


class _Arrays(NamedTuple):
    """The arguments that `jax.nn` makes arrays of."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: jax.Array | None
    mask: jax.Array | None
    query_seq_lengths: jax.Array | None
    key_value_seq_lengths: jax.Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Band:
    """What `is_causal` and the window show: keys from i + offset - left to i + offset + right."""

    left: Numeric | None
    right: Numeric
    offset: Numeric

    @property
    def mask(self) -> Mask:
        return _masks.Causal() if self.left is None else _masks.Window(self.left, self.right)

    def shows_a_key(self, T: int, S: int) -> bool:
        """Whether each query is known to see one."""
        is_aligned = isinstance(self.offset, int) and self.offset == 0
        return is_aligned and (self.left is None or T - 1 - self.left < S)


def attend(
    *,
    scale: Any,
    is_causal: Any,
    local_window_size: Any,
    implementation: Any,
    return_residual: Any,
    **given: Any,
) -> Any:
    """Takes all arguments of `jax.nn.dot_product_attention`."""
    optional = {name for name in _Arrays._fields[3:] if given[name] is None}
    arrays = _Arrays(
        **{name: x if name in optional else jnp.asarray(x) for name, x in given.items()}
    )
    implementation = None if implementation == "cudnn" else implementation
    # JAX checks its own arguments.
    shapes = _checked(jax.tree.map(lambda x: (x.shape, x.dtype), arrays), implementation)
    if (reason := _why_not(arrays, scale)) or 0 in (*arrays.query.shape, *arrays.key.shape):
        if reason:  # Keras finds its layers' shapes with symbolic sizes, and runs other ones.
            message = f"jflash leaves a call to jax.nn, as {reason}"
            given["query"] = warning_when_lowered(arrays.query, message)
        options = {"scale": scale, "is_causal": is_causal, "local_window_size": local_window_size}
        return original(**given, **options, return_residual=return_residual)

    T, S = (_four_axes(x.shape)[1] for x in arrays[:2])
    band = _band(bool(is_causal), local_window_size, T, S)
    if scale is not None:
        scale = (
            scale.reshape(()) if isinstance(scale, jax.Array) else StaticFloat(np.ravel(scale)[0])
        )
    # Under one array of lengths, each query that is not padding has a key at its own position.
    is_self = given["query_seq_lengths"] is given["key_value_seq_lengths"] and T <= S
    out, lse = _attend(arrays, scale, band, shapes, is_self, bool(return_residual))
    return (out, lse) if return_residual else out


@functools.lru_cache
def _checked(described: Any, implementation: Any) -> tuple[tuple[int, ...], ...]:
    """The shapes of the output and of lse, for arrays with these shapes and dtypes."""
    arrays = {name: x and jax.ShapeDtypeStruct(*x) for name, x in described._asdict().items()}
    function = functools.partial(original, implementation=implementation, return_residual=True)
    with jax.numpy_dtype_promotion("standard"):  # cuDNN's callers may have it strict.
        return tuple(x.shape for x in jax.eval_shape(function, **arrays))


def _why_not(arrays: _Arrays, scale: Any) -> str | None:
    """For the calls that JAX takes and no back end does."""
    if not jnp.issubdtype(arrays.query.dtype, jnp.floating):
        return f"query is {arrays.query.dtype}"
    if np.size(scale) != 1:
        return f"scale has the shape {np.shape(scale)}"
    return _checks.symbolic_size(3, query=arrays.query, key=arrays.key)


def _band(is_causal: bool, window: Any, T: int, S: int) -> _Band | None:
    """A side of `jax.nn`'s window may be negative, which moves the window off its query."""
    if window is None:
        return _Band(None, StaticInt(0), StaticInt(0)) if is_causal else None
    left, right = (window, window) if isinstance(window, int) else window
    xp = array_module(left, right)
    left, right = (
        xp.floor(xp.clip(xp.asarray(x), -T - S, most)).astype(np.int32)
        for x, most in ((left, T + S), (right, 0 if is_causal else T + S))
    )
    offset = xp.clip(0, -left, right)
    is_shut = left + right < 0
    numbers = (
        xp.where(is_shut, *x) for x in ((0, left + offset), (0, right - offset), (-T, offset))
    )
    return _Band(*(map(StaticInt, numbers) if xp is np else numbers))


def _four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + shape


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _attend(
    arrays: _Arrays, scale: Any, band: _Band | None, shapes: Any, is_self: bool, wants_lse: bool
) -> tuple[jax.Array, jax.Array | None]:
    arrays = _as_attention_takes(arrays)
    T, S = arrays.query.shape[1], arrays.key.shape[1]
    has_a_key = arrays.mask is None and (is_self or arrays.key_value_seq_lengths is None)
    has_a_key &= band is None or band.shows_a_key(T, S)
    are_rows_alike = band is None and (arrays.mask is None or arrays.mask.shape[2] == 1)
    if arrays.bias is not None:
        out, lse = _under_a_bias(arrays, scale, band)
    elif has_a_key:
        out, lse = _run(arrays, scale, band)
    elif are_rows_alike or T <= _FEW_QUERIES:
        out, lse = _with_empty_rows_opened(arrays, scale, band)
    else:
        out, lse = _with_empty_rows_filled(arrays, scale, band)
    lse = jnp.where(_is_padding(arrays), FLOOR, lse).astype(out.dtype)
    return out.reshape(shapes[0]), lse.reshape(shapes[1]) if wants_lse else None


def _as_attention_takes(arrays: _Arrays) -> _Arrays:
    """With four axes, a bias of floats, and lengths within their arrays."""
    query, key, value, bias, mask = jax.tree.map(
        lambda x: x.reshape(_four_axes(x.shape)), arrays[:5]
    )
    if bias is not None and not jnp.issubdtype(bias.dtype, jnp.floating):
        bias = bias.astype(jnp.float32)
    pairs = zip(arrays[5:], (query, key), strict=True)
    lengths = (x if x is None else x.clip(0, tokens.shape[1]) for x, tokens in pairs)
    return _Arrays(query, key, value, bias, mask, *lengths)


def _run(arrays: _Arrays, scale: Any, band: _Band | None) -> tuple[jax.Array, jax.Array]:
    """`attention`'s output and lse."""
    options: dict[str, Any] = arrays._asdict()
    if band is not None:
        options["mask"] = band.mask if arrays.mask is None else band.mask & arrays.mask
        options["query_offset"] = band.offset
    out, lse = attention(**options, scale=scale, return_residual=True, forward_mode=True)
    return out, lax.stop_gradient(lse)


def _with_empty_rows_opened(
    arrays: _Arrays, scale: Any, band: _Band | None
) -> tuple[jax.Array, jax.Array]:
    """The kernel takes the mean, by a query of zeros that sees all keys.

    So a step of decoding reads no more of its cache than it needs.
    """
    T, S = arrays.query.shape[1], arrays.key.shape[1]
    if band is None and arrays.mask is None:
        lengths = arrays.key_value_seq_lengths
        assert lengths is not None
        is_empty = (lengths == 0)[:, None, None, None]
        arrays = arrays._replace(key_value_seq_lengths=jnp.where(lengths == 0, S, lengths))
    else:
        parts = _booleans(arrays)
        if band is not None:
            parts.append(band.mask.to_dense(T, S, query_offset=band.offset))
        is_seen = functools.reduce(operator.and_, parts)
        is_empty = ~is_seen.any(3, keepdims=True)
        arrays = arrays._replace(mask=is_seen | is_empty, key_value_seq_lengths=None)
    is_empty = is_empty.swapaxes(1, 2)
    out, lse = _run(arrays._replace(query=jnp.where(is_empty, 0, arrays.query)), scale, None)
    return out, jnp.where(is_empty[..., 0], FLOOR, lse)


def _with_empty_rows_filled(
    arrays: _Arrays, scale: Any, band: _Band | None
) -> tuple[jax.Array, jax.Array]:
    """The kernel skips them, as a padded batch has many, and leaves zeros to add the mean to."""
    out, lse = _run(arrays, scale, band)
    B, _, N, H = out.shape
    K = arrays.value.shape[2]
    mean = arrays.value.astype(accumulator_dtype(out.dtype)).mean(1)
    mean = jnp.broadcast_to(mean[:, :, None], (B, K, N // K, H)).reshape(B, 1, N, H)
    is_empty = (lse == -jnp.inf) & ~_is_padding(arrays)
    out += jnp.where(is_empty[..., None], mean, 0).astype(out.dtype)
    return out, jnp.maximum(lse, FLOOR)


def _under_a_bias(arrays: _Arrays, scale: Any, band: _Band | None) -> tuple[jax.Array, jax.Array]:
    """A bias can put a row's visible keys below its hidden ones, which then get all the weight.

    A second call takes their mean. It stops at the last such row, so as a rule it visits no tile.
    """
    out, lse = _run(arrays, scale, band)
    is_low = (lse < FLOOR) & ~_is_padding(arrays)
    shown: list[Mask] = [*map(_masks.Booleans, _booleans(arrays)), *([band.mask] if band else [])]
    if shown:
        ends = jnp.arange(1, out.shape[1] + 1, dtype=jnp.int32)[None, :, None]
        query, key = (jnp.zeros_like(x[..., :8]) for x in (arrays.query, arrays.key))
        mean, log_count = attention(
            query,
            key,
            arrays.value,
            mask=~_masks.Intersection.of(*shown),
            query_offset=band.offset if band else 0,
            query_seq_lengths=jnp.where(is_low, ends, 0).max((1, 2)),
            return_residual=True,
            forward_mode=True,
        )
        is_on_floor = is_low & (log_count > -jnp.inf)
        out = jnp.where(is_on_floor[..., None], mean, out)
        lse = jnp.where(is_on_floor, FLOOR, lse)
    # The softmax of nothing but -inf.
    return jnp.where((is_low & (lse == -jnp.inf))[..., None], jnp.nan, out), lse


def _booleans(arrays: _Arrays) -> list[jax.Array]:
    """The mask and the keys' lengths, if given, as arrays that broadcast to [B, N, T, S]."""
    found = [] if arrays.mask is None else [arrays.mask]
    if (lengths := arrays.key_value_seq_lengths) is not None:
        found.append(~outside(0, lengths, arrays.key.shape[1])[:, None, None])
    return found


def _is_padding(arrays: _Arrays) -> jax.Array:
    """Of the queries, as [B or 1, T or 1, 1]. Their output is 0."""
    if (lengths := arrays.query_seq_lengths) is None:
        return jnp.zeros((1, 1, 1), bool)
    return outside(0, lengths, arrays.query.shape[1])[..., None]
