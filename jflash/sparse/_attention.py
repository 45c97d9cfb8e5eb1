"""Attention under a BSR mask, on the fused kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jflash import _checks
from jflash._attention import attention
from jflash._masks import Blocks
from jflash._sparse_problem import Pattern
from jflash._static import is_symbolic
from jflash.sparse._bsr import BSR, check_shapes, pattern_of
from jflash.sparse._conversions import to_dense
from jflash.sparse._operands import check_dtypes, check_matrices, common_batch, dtype_of, mismatch


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: BSR,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: ArrayLike | None = None,
    *,
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """Attention in which a query sees the keys of its stored blocks. No score is stored.

    Args:
      query: [..., L, E]. The batch axes of all four operands broadcast.
      key: [..., S, E].
      value: [..., S, Ev].
      attn_mask: [..., L, S], boolean or of `query`'s dtype. Only its pattern counts: False or -inf
        in a stored block hides nothing, and no value is added.
      dropout_p: The share of the weights to drop, from 0 to 1.
      is_causal: Must be False. `jflash.attention` joins `Blocks` with any other mask.
      scale: Multiplies the logits, and may not be 0. The default is E ** -0.5.
      dropout_key: A JAX random key.

    Returns:
      [..., L, Ev]. A query with no stored block gets zeros.
    """
    dense: dict[str, Any] = {"query": query, "key": key, "value": value}
    batch = _check_operands(dense, attn_mask)
    if _checks.flag("is_causal", is_causal):
        raise ValueError("is_causal must be False: give jflash.attention a Blocks mask for both")
    if scale is None and not dense["query"].shape[-1]:
        raise ValueError("scale has no default, since query's last axis is empty")
    if scale is not None:
        factor = _checks.factor("scale", scale, dtype_of(query))
        if _checks.is_concrete(factor) and factor == 0:
            raise ValueError("scale cannot be 0")
    rate = _checks.static_float("dropout_p", dropout_p)
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout_p must lie between 0 and 1, got {rate}")
    if rate and dropout_key is None:
        raise ValueError(f"dropout_p={rate} needs a dropout_key")

    # The longest axis along which the keys and values are shared becomes a group of heads.
    batch = 1, *batch
    q, k, v, layout = (
        jnp.expand_dims(x, range(len(batch) + 2 - x.ndim))
        for x in (*dense.values(), _layout(pattern_of(attn_mask)))
    )
    fixed = [i for i, size in enumerate(batch) if not is_symbolic(size)]
    axis = max(fixed, key=lambda i: batch[i] * (k.shape[i] == v.shape[i] == 1))
    shared = *batch[:axis], 1, *batch[axis + 1 :]
    q, k, v = (
        jnp.moveaxis(jnp.broadcast_to(x, shape + x.shape[-2:]), axis, -2)
        for x, shape in ((q, batch), (k, shared), (v, shared))
    )
    out = attention(
        q,
        k,
        v,
        mask=Blocks(jnp.moveaxis(layout, axis, -3), attn_mask.blocksize),
        scale=scale,
        dropout_rate=rate % 1,
        dropout_key=dropout_key,
        precision="highest",
    )
    out = jnp.moveaxis(out, -2, axis)[0]
    return jnp.zeros_like(out) if rate == 1 else out


@jax.jit
def _layout(pattern: Pattern) -> jax.Array:
    """A boolean for each block, [..., rows, columns]."""
    points = Pattern(pattern.indptr, pattern.indices, pattern.layout._replace(height=1, width=1))
    return to_dense(points, jnp.ones_like(pattern.indices, bool)[..., None, None])


def _check_operands(dense: dict[str, Any], mask: BSR) -> tuple[int, ...]:
    """Returns their batch shape."""
    check_shapes("attn_mask", mask)
    check_matrices(**dense)
    check_dtypes(**dense)
    if dtype_of(mask) not in (bool, dtype := dtype_of(dense["query"])):
        raise ValueError(
            f"attn_mask must be boolean or of query's dtype, {dtype}, got {mask.dtype}"
        )
    (L, E), (S, key_size), (values, _) = (x.shape[-2:] for x in dense.values())
    if key_size != E:
        raise mismatch("key must have query's last axis", **dense)
    if values != S:
        raise mismatch("value must have a row for each key", **dense)
    if mask.shape[-2:] != (L, S):
        raise mismatch("attn_mask must be [..., queries, keys]", **dense, attn_mask=mask)
    return common_batch(**dense, attn_mask=mask)
