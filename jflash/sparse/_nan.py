"""NaN for the matrices of a batch whose arguments are wrong, where no error can be raised.

`is_bad` has a boolean for each matrix, and its axes broadcast against the first ones of `x`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jflash._jax.debugging import unchecked
from jflash._problem.spoiling import with_nan
from jflash.sparse._operands import Operand


def holds_nan(x: Operand) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def as_nan(x: jax.Array, is_bad: jax.Array) -> jax.Array:
    """NaN in place of the bad matrices and their tangents, or zeros if the dtype has none."""
    with unchecked():
        filler = jnp.array(jnp.nan if holds_nan(x) else 0, x.dtype)
        return with_nan_tangent(_where(is_bad, filler, x), is_bad)


def with_nan_tangent(x: jax.Array, is_bad: jax.Array) -> jax.Array:
    """`x` itself. All of a bad matrix's tangent is NaN."""
    return _with_tangent(with_nan, x, is_bad) if holds_nan(x) else x


def with_nan_gradient(x: jax.Array, is_bad: jax.Array) -> jax.Array:
    """`x` itself. All of a bad matrix's gradient is NaN, whichever elements are used.

    Its tangent stays as it is, since good matrices may share `x`.
    """
    return _with_tangent(_nan_if_transposed, x, is_bad) if holds_nan(x) else x


def _nan_if_transposed(tangent: jax.Array, is_bad: jax.Array) -> jax.Array:
    # The NaN is never selected. But the transpose selects first, and then multiplies 0 by it.
    return _where(is_bad, tangent, with_nan(tangent, is_bad))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_tangent(change: Callable[..., jax.Array], x: jax.Array, is_bad: jax.Array) -> jax.Array:
    """`x` itself, with the tangent `change(tangent, is_bad)`."""
    # Under `jax.vmap` the result must be mapped wherever its tangent is. XLA drops this.
    return _where(is_bad, x, x)


@_with_tangent.defjvp
def _push_forward(change: Callable[..., jax.Array], primals: Any, tangents: Any) -> Any:
    return _with_tangent(change, *primals), change(tangents[0], primals[1])


def _where(is_bad: jax.Array, bad: jax.Array, good: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(is_bad, range(is_bad.ndim, good.ndim)), bad, good)
