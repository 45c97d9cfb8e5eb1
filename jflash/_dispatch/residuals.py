"""The form in which a forward pass's results wait for the backward pass."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jflash._problem.problem import Result

RESIDUAL_NAMES = ("jflash_out", "jflash_lse")
"""The names of the output and of lse, for `jax.checkpoint_policies.save_only_these_names`.

A policy that saves both keeps the forward kernel from running again in the backward pass.
"""


def keep(result: Result) -> Result:
    """With its names, and without -inf, as `jax.debug_infs` checks what leaves a `jax.jit`."""
    result = result.map_outputs(lambda x: checkpoint_name(x, RESIDUAL_NAMES[0]))
    return result.map_rows(lambda x: checkpoint_name(_finite(x), RESIDUAL_NAMES[1]))


def restore(kept: Result) -> Result:
    return kept.map_rows(lambda x: jnp.where(x == jnp.finfo(x.dtype).min, -jnp.inf, 2 * x))


def restore_tangent(tangent: Result) -> Result:
    """The tangent of a result, from that of what `keep` made of it."""
    return tangent.map_rows(lambda x: 2 * x)


def _finite(x: jax.Array) -> jax.Array:
    """Halving is exact, and frees the least number to stand for -inf."""
    return jnp.where(x == -jnp.inf, jnp.finfo(x.dtype).min, x / 2)
