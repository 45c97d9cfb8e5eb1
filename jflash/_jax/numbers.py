"""Numbers that are known at trace time, and arithmetic that keeps them so.

A schedule that depends only on shapes and static numbers is computed with NumPy, and reaches
the kernel as a constant. The same code runs on `jax.numpy` as soon as one input is traced.
"""

import functools
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

INT32_MIN = -(2**31)
INT32_MAX = 2**31 - 1

#: A Python number, a NumPy array or a JAX array.
Numeric: TypeAlias = Any


def accumulator_dtype(dtype: DTypeLike) -> DTypeLike:
    """The dtype in which values of this dtype are summed."""
    return jnp.float64 if dtype == jnp.float64 else jnp.float32


def is_symbolic(*sizes: Any) -> bool:
    """Whether any is an expression in the variables of `jax.export.symbolic_shape`."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def array_module(*values: Any) -> ModuleType:
    """NumPy, unless `values` hold a JAX array."""
    return jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(values)) else np


def column(value: Numeric, dtype: DTypeLike) -> Numeric:
    """A static number as [1, 1], or an array with a value per batch row as [B, 1]."""
    return array_module(value).asarray(value, dtype).reshape(-1, 1)


def saturating_add(a: Numeric, b: Numeric) -> Numeric:
    """a + b in int32, stopping at the ends of its range: a window may be as wide as INT32_MAX."""
    xp = array_module(a, b)
    return a + xp.clip(b, INT32_MIN - xp.minimum(a, 0), INT32_MAX - xp.maximum(a, 0))


def as_int32(x: Numeric) -> jax.Array:
    """Integers of any width as int32, stopping at the ends of its range."""
    x = jnp.asarray(x)
    limits = jnp.iinfo(x.dtype)
    least, most = max(limits.min, INT32_MIN), min(limits.max, INT32_MAX)
    return x if x.dtype == jnp.int32 else x.clip(least, most).astype(jnp.int32)


def bits_of(x: Numeric, dtype: DTypeLike) -> jax.Array:
    """The same bits as another dtype of that width.

    XLA folds this for a constant without regard to its layout, and so shuffles one that it has
    folded from a gather or a transpose. The barrier prevents that.
    """
    return lax.bitcast_convert_type(lax.optimization_barrier(x), dtype)


def count_at_most(ascending: jax.Array, values: Numeric) -> jax.Array:
    """How many of each row of [B, n] are at most each of the values, as [B, values]."""
    n = ascending.shape[1]
    if is_symbolic(n, values.size) or n <= 64 or n * values.size <= 2**20:
        return (ascending[..., None] <= values[None, None]).sum(1, dtype=jnp.int32)
    search = functools.partial(jnp.searchsorted, v=values, side="right", method="scan_unrolled")
    return jax.vmap(search)(ascending)


def ceil_div(a: Numeric, b: Numeric) -> Numeric:
    return (a + (b - 1)) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def largest_divisor(number: int, most: int) -> int:
    return next(x for x in range(min(number, most), 0, -1) if number % x == 0)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
