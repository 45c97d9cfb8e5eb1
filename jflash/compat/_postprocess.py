"""flash-attn's last step of the backward pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jflash import _checks
from jflash._backends.base import finish_gradient
from jflash._jax.numbers import INT32_MIN, Numeric, round_up

_DTYPES = (jnp.float16, jnp.bfloat16)


def bwd_postprocess(
    dq_accum: ArrayLike,
    scale: ArrayLike,
    *,
    seqlen: int,
    head_dim: int,
    dtype: DTypeLike,
    block_m: int = 128,
) -> jax.Array:
    """A gradient from its accumulator: drops the padding, scales in float32, and rounds once.

    Args:
      dq_accum: float32 [B, H, Sp * Dp], in row-major order. Sp is `seqlen` rounded up to `block_m`,
        and Dp is `head_dim` rounded up to 32.
      scale: The softmax scale for dQ and dK, or 1 for dV. It may be traced.
      seqlen: The sequence length, S.
      head_dim: The head size, D.
      dtype: float16 or bfloat16.
      block_m: The height of the accumulator's tiles.

    Returns:
      [B, S, H, D].
    """
    accumulated = _checks.array_of("dq_accum", dq_accum, "a float32 array", jnp.float32)
    if _dtype(dtype) not in _DTYPES:
        raise TypeError(f"dtype must be float16 or bfloat16, got {_dtype(dtype)}")
    S, D = _checks.static_int("seqlen", seqlen, 0), _checks.static_int("head_dim", head_dim, 1)
    padded = round_up(S, _checks.static_int("block_m", block_m, 1)), round_up(D, 32)
    if accumulated.shape[2:] != (padded[0] * padded[1],):
        raise ValueError(
            f"dq_accum must be [B, H, {padded[0]} * {padded[1]}] for this seqlen, head_dim and "
            f"block_m, got shape {accumulated.shape}"
        )
    B, H, _ = accumulated.shape
    like = jax.ShapeDtypeStruct((B, int(S), H, int(D)), dtype)
    return _finish(accumulated, _checks.factor("scale", scale, jnp.float32), padded, like)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _finish(
    accumulated: jax.Array, scale: Numeric, padded: tuple[int, int], like: jax.ShapeDtypeStruct
) -> jax.Array:
    by_head = accumulated.reshape(*accumulated.shape[:2], *padded)
    return finish_gradient(by_head.swapaxes(1, 2), like, scale)


def can_implement(dtype: DTypeLike, head_dim: int, m_block_size: int, num_threads: int) -> bool:
    """Whether flash-attn's own kernel would take these settings.

    It needs float16 or bfloat16, a `head_dim` that is a multiple of 8, and a `num_threads` that is
    a multiple of 32. `bwd_postprocess` needs only the dtype.
    """
    sizes = {"head_dim": head_dim, "m_block_size": m_block_size, "num_threads": num_threads}
    for name, size in sizes.items():
        _checks.static_int(name, size, INT32_MIN)
    return _dtype(dtype) in _DTYPES and not head_dim % 8 and not num_threads % 32


def _dtype(dtype: DTypeLike) -> np.dtype:
    try:
        return np.dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype must be a JAX or NumPy dtype, got {dtype!r}") from None
