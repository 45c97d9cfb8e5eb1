"""Checks the arguments of `attention`, once, and gathers them into a pytree."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.base import accumulator_dtype
from jflash._masks import Intersection, Mask, Visibility, Window
from jflash._problem import Sizes
from jflash._static import INT32_MAX, Numeric, StaticFloat, StaticInt

_ARRAY_TYPES = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """Valid arguments. The arrays in `visibility` are scalars or have the batch's shape."""

    query: Any
    key: Any
    value: Any
    scale: Numeric
    visibility: Visibility

    @property
    def sizes(self) -> Sizes:
        return Sizes.of(self.query, self.key, self.value)


def parse(
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    mask: Any,
    *,
    scale: Any,
    is_causal: Any,
    local_window_size: Any,
    query_seq_lengths: Any,
    key_value_seq_lengths: Any,
    query_offset: Any,
) -> Call:
    for name, argument in (("bias", bias), ("mask", mask)):
        if argument is not None:
            raise NotImplementedError(
                f"{name} must be None: jflash masks with is_causal, local_window_size and lengths"
            )
    _check_operands(query, key, value)
    batch, (T, _, H), S = query.shape[:-3], query.shape[-3:], key.shape[-3]

    parts: list[Mask] = []
    if flag("is_causal", is_causal):
        parts.append(Window(None, StaticInt(0)))
    if local_window_size is not None:
        parts.append(_window(local_window_size))
    offset = _integers("query_offset", query_offset, -INT32_MAX, INT32_MAX, batch)
    if isinstance(offset, int) and offset and not isinstance(query, jax.core.Tracer):
        offset = np.int32(offset)  # A decoding loop outside jax.jit must not compile at each step.
    visibility = Visibility(
        Intersection(tuple(parts)),
        offset,
        _lengths("query_seq_lengths", query_seq_lengths, T, batch),
        _lengths("key_value_seq_lengths", key_value_seq_lengths, S, batch),
    )
    return Call(query, key, value, _scale(scale, H, query.dtype), visibility)


def flag(name: str, value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be static under jax.jit: name it in static_argnames")
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)


def check_float_array(name: str, x: Any) -> None:
    if not isinstance(x, _ARRAY_TYPES):
        raise TypeError(f"{name} must be a JAX or NumPy array, got {type(x).__name__}")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}")


def _check_operands(query: Any, key: Any, value: Any) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_float_array(name, x)
        if x.ndim < 3:
            raise ValueError(f"{name} must be [..., length, heads, head size], got {x.shape}")
        if jax.dtypes.canonicalize_dtype(x.dtype) != jax.dtypes.canonicalize_dtype(query.dtype):
            raise TypeError(f"{name} must have query's dtype, {query.dtype}, got {x.dtype}")

    def mismatch(rule: str) -> ValueError:
        return ValueError(f"{rule}: query is {query.shape}, key {key.shape}, value {value.shape}")

    N, K = query.shape[-2], key.shape[-2]
    if key.shape[:-3] != query.shape[:-3]:
        raise mismatch("key must have query's batch shape")
    if key.shape[-1] != query.shape[-1]:
        raise mismatch("key must have query's head size")
    if value.shape[:-1] != key.shape[:-1]:
        raise mismatch("value must have key's shape, apart from the head size")
    if N % K if K else N:
        raise mismatch("query's heads must be a multiple of key's")


def _scale(scale: Any, H: int, dtype: Any) -> Numeric:
    if scale is None:
        return StaticFloat(1 / math.sqrt(max(H, 1)))
    is_real_array = isinstance(scale, (*_ARRAY_TYPES, np.generic)) and (
        jnp.issubdtype(scale.dtype, jnp.floating) or jnp.issubdtype(scale.dtype, jnp.integer)
    )
    if isinstance(scale, bool) or not (is_real_array or isinstance(scale, numbers.Real)):
        raise TypeError(f"scale must be a real number, got {scale!r}")
    if np.shape(scale):
        raise ValueError(f"scale must be a scalar, got shape {np.shape(scale)}")
    wide = jnp.dtype(accumulator_dtype(jax.dtypes.canonicalize_dtype(dtype)))
    if is_concrete(scale) and not abs(float(scale)) <= float(np.finfo(wide).max):
        raise ValueError(f"scale must be finite in {wide}, got {scale}")
    return scale if isinstance(scale, jax.Array | jax.ShapeDtypeStruct) else StaticFloat(scale)


def _window(size: Any) -> Window:
    is_pair = isinstance(size, tuple | list) or np.ndim(size) > 0
    if is_pair and len(size) != 2:
        raise ValueError(f"local_window_size must be an int or (left, right), got {size!r}")

    def side(reach: Any) -> Numeric | None:
        if reach is None or (isinstance(reach, int) and reach > INT32_MAX):
            return None
        if isinstance(reach, int) and reach < 0:
            raise ValueError(f"local_window_size cannot be negative (None is no limit): {size!r}")
        return _integers("local_window_size", reach, 0, INT32_MAX, batch=None)

    return Window(*map(side, size if is_pair else (size, size)))


def _lengths(name: str, lengths: Any, most: int, batch: tuple[int, ...]) -> Numeric | None:
    if lengths is None:
        return None
    lengths = _integers(name, lengths, 0, most, batch)
    return np.int32(lengths) if isinstance(lengths, int) else lengths  # So that none recompiles.


def _integers(name: str, x: Any, least: int, most: int, batch: tuple[int, ...] | None) -> Numeric:
    """A static int, or an array that is a scalar or has one value per batch row."""
    if isinstance(x, list | tuple):
        leaves = jax.tree.leaves(x)
        try:
            x = (np if all(map(is_concrete, leaves)) else jnp).asarray(x, None if leaves else int)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be a regular array of integers, got {x!r}") from error
    elif isinstance(x, np.integer):
        x = np.asarray(x)
    is_int = isinstance(x, int) and not isinstance(x, bool)
    if not is_int and not (isinstance(x, _ARRAY_TYPES) and jnp.issubdtype(x.dtype, jnp.integer)):
        found = x.dtype if isinstance(x, _ARRAY_TYPES) else repr(x)
        raise TypeError(f"{name} must be an int or an integer array, got {found}")
    # jax.nn takes [1] for unbatched input.
    shapes = [()] if batch is None else [(), batch or (1,)]
    if np.shape(x) not in shapes:
        wanted = "a scalar" if batch is None else f"a scalar or of the batch's shape, {batch}"
        raise ValueError(f"{name} must be {wanted}, got shape {np.shape(x)}")
    if is_concrete(x):
        values = np.asarray(x)
        outside = values[(values < least) | (values > most)]
        if outside.size:
            raise ValueError(f"{name} must lie between {least} and {most}, got {outside[0]}")
    return StaticInt(x) if is_int else x


def is_concrete(x: Any) -> bool:
    """Whether this process can read all of `x` now."""
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not isinstance(x, jax.Array) or x.is_fully_addressable
