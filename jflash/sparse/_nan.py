"""NaN for the matrices of a batch whose arguments are wrong, where no error can be raised.

`is_bad` has a boolean for each matrix, and its axes broadcast against the first ones of `x`.
"""

import jax
import jax.numpy as jnp

from jflash._jax.debugging import unchecked
from jflash._problem.spoiling import with_nan
from jflash.sparse._operands import Operand


def holds_nan(x: Operand) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def as_nan(x: jax.Array, is_bad: jax.Array) -> jax.Array:
    """NaN in place of the bad matrices, or zeros if the dtype has none."""
    with unchecked():
        filler = jnp.array(jnp.nan if holds_nan(x) else 0, x.dtype)
        return jnp.where(jnp.expand_dims(is_bad, range(is_bad.ndim, x.ndim)), filler, x)


def with_nan_gradient(x: jax.Array, is_bad: jax.Array) -> jax.Array:
    """`x` itself. All of a bad matrix's gradient is NaN, whichever elements are used."""
    return _with_nan_gradient(x, is_bad) if holds_nan(x) else x


@jax.custom_jvp
def _with_nan_gradient(x: jax.Array, is_bad: jax.Array) -> jax.Array:
    # Under `jax.vmap` the result must be mapped wherever its tangent is. XLA drops this.
    return jnp.where(jnp.expand_dims(is_bad, range(is_bad.ndim, x.ndim)), x, x)


_with_nan_gradient.defjvps(lambda tangent, _, x, is_bad: with_nan(tangent, is_bad), None)
