"""flash-attn's block-sparse attention, on `attention_varlen`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jflash import _checks
from jflash._api import shard_axes
from jflash._api.call import default_scale
from jflash._api.term_options import parse_dropout
from jflash._api.varlen import attention_varlen, parse_boundaries
from jflash._jax.debugging import unchecked
from jflash._jax.numbers import Numeric, accumulator_dtype, ceil_div
from jflash._jax.opaque import is_traced_integer
from jflash._masks import Blocks
from jflash._problem.dropout import Dropout
from jflash._problem.spoiling import with_nan
from jflash._sizes import Side
from jflash.compat._blockmask import is_in_other_form, live_blocks


def flash_blocksparse_attn_func(
    qkv: ArrayLike,
    cu_seqlens: ArrayLike,
    blockmask: ArrayLike,
    dropout_p: float,
    max_s: int,
    softmax_scale: ArrayLike | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    convert_mask: bool = True,
    *,
    dropout_key: jax.Array | None = None,
    block_size: int | tuple[int, int] = (16, 256),
) -> Any:
    """Attention within each of B packed sequences, all under one block mask.

    Args:
      qkv: [total, 3, H, D].
      cu_seqlens: B + 1 integers that rise from 0, and may be traced. Later tokens are padding.
      blockmask: Query i sees key j of its sequence if `blockmask[i // 16, j // 256]` is not zero.
        Positions restart in each sequence. It must cover `max_s`, and may be traced.
      dropout_p: The share of the weights to drop, from 0 up to but without 1.
      max_s: A static bound on the lengths. A traced sequence that is longer has NaN in S_dmask and
        lse, and in the context too if it outgrows `blockmask`.
      softmax_scale: Multiplies the logits. The default is D ** -0.5.
      causal: Whether query i sees only the keys j <= i.
      return_attn_probs: Whether to return S_dmask and lse too. They have no gradient.
      convert_mask: False if `blockmask` is the table from `convert_blockmask`.
      dropout_key: A JAX random key.
      block_size: The queries and the keys in a block.

    Returns:
      The context, [total, H, D], or else (context, S_dmask, lse). S_dmask, [B, H, max_s, max_s],
      is for debugging: the weights before dropout, negated where dropped. lse is float32
      [B, H, max_s]. It is -inf in padding, and where a query sees no key.
    """
    _checks.check_float_array("qkv", qkv)
    if np.ndim(qkv) != 4 or np.shape(qkv)[1] != 3:
        raise ValueError(f"qkv must be [total, 3, H, D], got shape {np.shape(qkv)}")
    max_s = int(_checks.static_int("max_s", max_s, 0))
    ends = _sequences(cu_seqlens, qkv, max_s)
    mask = _mask(blockmask, not _checks.flag("convert_mask", convert_mask), block_size, max_s)
    dropout = parse_dropout("dropout_p", dropout_p, dropout_key)
    causal = _checks.flag("causal", causal)
    scale = default_scale(np.shape(qkv)[-1]) if softmax_scale is None else softmax_scale
    scale = _checks.factor("softmax_scale", scale, jnp.result_type(qkv))

    with unchecked():  # Padding may hold anything.
        query, key, value = jnp.unstack(jnp.asarray(qkv), axis=1)
    result = attention_varlen(
        query,
        key,
        value,
        ends,
        mask=mask,
        scale=scale,
        is_causal=causal,
        dropout_rate=dropout_p,
        dropout_key=dropout_key,
        forward_mode=True,
        return_residual=_checks.flag("return_attn_probs", return_attn_probs),
    )
    if is_traced_integer(blockmask):
        is_wrong = is_in_other_form(blockmask, not convert_mask)
        result = jax.tree.map(functools.partial(with_nan, flags=jnp.asarray(is_wrong)), result)
    if not return_attn_probs:
        return result
    if dropout is not None:
        dropout = dropout.by_shard(shard_axes.dropout_axes([query], (None, None), [dropout.key]))
    with unchecked():  # The lse of padding is -inf.
        fixed = lax.stop_gradient((query, key, result[1], scale))
        return result[0], *_by_sequence(*fixed, ends, mask, dropout, max_s, causal)


def _sequences(cu_seqlens: Any, qkv: Any, max_s: int) -> Any:
    ends = parse_boundaries("cu_seqlens", cu_seqlens, qkv)
    if ends.size == 1:
        raise ValueError(f"cu_seqlens must describe at least one sequence, got shape {ends.shape}")
    if _checks.is_concrete(ends) and (longest := np.diff(np.asarray(ends)).max()) > max_s:
        raise ValueError(f"max_s is {max_s}, but cu_seqlens has a sequence of {longest} tokens")
    return ends


def _mask(blockmask: ArrayLike, is_converted: bool, block_size: object, max_s: int) -> Blocks:
    live = live_blocks(blockmask, is_converted)
    sides = _checks.pair("block_size", block_size)
    rows, columns = (ceil_div(max_s, side) for side in sides)
    if live.shape[0] < rows or live.shape[1] < columns:
        needed = f"max_s={max_s} needs {(rows, columns)}"
        raise ValueError(f"blockmask has {live.shape} blocks of {sides}, and {needed}")
    return Blocks(live, sides)


@functools.partial(jax.jit, static_argnums=(7, 8))
def _by_sequence(
    query: jax.Array,
    key: jax.Array,
    lse: jax.Array,
    scale: Numeric,
    ends: jax.Array,
    mask: Blocks,
    dropout: Dropout | None,
    max_s: int,
    causal: bool,
) -> tuple[jax.Array, jax.Array]:
    """S_dmask and lse. The kernels keep no weights, so this computes them anew."""
    shape = ends.shape[0] - 1, query.shape[1], max_s
    if 0 in (*shape, query.shape[0]):
        return jnp.zeros((*shape, max_s), query.dtype), jnp.full(shape, -jnp.inf, jnp.float32)
    b, n, i = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(3))
    tokens = ends[b] + i
    height, width = mask.block_size
    is_real = tokens < ends[b + 1]
    wide = accumulator_dtype(query.dtype)
    query, key, lse = (x.at[tokens, n].get(mode="clip") for x in (query, key, lse))

    rows = i[0, 0][:, None]
    columns = i[0, 0][None]
    is_seen = mask.layout[rows // height, columns // width] & ((columns <= rows) | (not causal))
    is_seen = is_seen[None, None] & is_real[..., None] & is_real[..., None, :]
    scores = jnp.matmul(query, key.mT, precision="highest", preferred_element_type=wide)
    weights = jax.nn.softmax(scores * jnp.asarray(scale, wide), where=is_seen)
    if dropout is not None:
        dropout = jax.tree.map(lambda x: x[None], dropout.with_words())
        of_queries, of_keys = (dropout.words(side, b, n, i) for side in Side)
        is_kept = dropout.keeps(
            [x[..., None] for x in of_queries], [x[:, :, None] for x in of_keys]
        )
        weights = jnp.where(is_kept, weights, -weights)
    weights = jnp.where(is_seen, weights, 0)
    lse = jnp.where(is_real, lse, -jnp.inf)
    is_cut = ends[b + 1] - ends[b] > max_s
    return with_nan(weights, is_cut).astype(query.dtype), with_nan(lse, is_cut)
