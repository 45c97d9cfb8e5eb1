"""`merge`: attention over a union of keys, from attention over its parts."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jflash._checks import check_float_array
from jflash._jax.debugging import checked, unchecked
from jflash._jax.numbers import accumulator_dtype


def merge(
    outs: Sequence[jax.Array] | jax.Array, lses: Sequence[jax.Array] | jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Joins the results of the same queries on disjoint sets of keys. It is differentiable.

    Give `sinks` to one part only. The parts' shares are as exact as a float32 lse.

    Args:
      outs: Each part's output, [..., T, N, Hv], in a sequence or stacked along a first axis.
        A single array always counts as a stack, so its first axis is merged.
      lses: Each part's lse, [..., T, N], from `attention(..., return_residual=True)`.
        Where it is -inf, the part's output is ignored.

    Returns:
      The output and lse of attention over all those keys. A query that sees no key in any part
      has output 0 and lse -inf.

    Examples:
      >>> import jax.numpy as jnp, jflash
      >>> q, k = jnp.ones((16, 2, 8)), jnp.ones((64, 2, 8))
      >>> parts = [jflash.attention(q, x, x, return_residual=True) for x in (k[:40], k[40:])]
      >>> out, lse = jflash.merge(*zip(*parts))
      >>> out.shape, lse.shape
      ((16, 2, 8), (16, 2))
    """
    with unchecked():  # The ignored parts may hold anything.
        out, lse = _stacked("outs", outs), _stacked("lses", lses)
        if out.shape[:-1] != lse.shape or lse.ndim < 3:
            raise ValueError(
                "outs must be parts of shape [..., T, N, Hv], and lses as many of shape "
                f"[..., T, N]: stacked, outs is {out.shape} and lses {lse.shape}"
            )
        out, lse = _merge(out, lse)
    return checked(out, "jflash.merge"), lse


def _stacked(name: str, parts: Sequence[jax.Array] | jax.Array) -> jax.Array:
    if not isinstance(parts, list | tuple):
        check_float_array(name, parts)
        stacked = jnp.asarray(parts)
    else:
        for index, part in enumerate(parts):
            check_float_array(f"{name}[{index}]", part)
        if len(kinds := {(part.shape, str(part.dtype)) for part in parts}) > 1:
            found = sorted(kinds, key=str)
            raise ValueError(f"{name} must all have one shape and dtype, got {found}")
        stacked = jnp.stack(parts) if parts else jnp.zeros(0)
    if stacked.shape[:1] == (0,):
        raise ValueError(f"{name} must hold at least one part")
    return stacked


@jax.jit
def _merge(outs: jax.Array, lses: jax.Array) -> tuple[jax.Array, jax.Array]:
    wide = accumulator_dtype(outs.dtype)
    lses = lses.astype(wide)
    maximum = lax.stop_gradient(lses.max(0))
    empty = maximum == -jnp.inf
    weights = jnp.exp(lses - jnp.where(empty, 0, maximum)[None])
    total = jnp.where(empty, 1, weights.sum(0))
    seen = jnp.where((lses == -jnp.inf)[..., None], 0, outs.astype(wide))
    out = ((weights / total[None])[..., None] * seen).sum(0)
    return out.astype(outs.dtype), (maximum + jnp.log(total)).astype(jnp.float32)
