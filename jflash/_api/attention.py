"""`attention`: its signature and its meaning. `call.parse` and `serve.serve` do the work."""

import inspect
from typing import Literal, Unpack, cast, overload

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jflash._api import flax_caller
from jflash._api.call import parse
from jflash._api.names import suggesting
from jflash._api.options import (
    NAMES,
    AttentionOptions,
    Floats,
    Implementation,
    MaskLike,
    Options,
    ScoreMod,
    WindowSize,
)
from jflash._api.serve import serve
from jflash._checks import Integers


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    bias: Floats | None = ...,
    mask: MaskLike | None = ...,
    *,
    return_residual: Literal[False] = ...,
    return_max_logits: Literal[False] = ...,
    **options: Unpack[AttentionOptions],
) -> jax.Array: ...


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    bias: Floats | None = ...,
    mask: MaskLike | None = ...,
    *,
    return_residual: Literal[True],
    return_max_logits: Literal[False] = ...,
    **options: Unpack[AttentionOptions],
) -> tuple[jax.Array, jax.Array]: ...


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    bias: Floats | None = ...,
    mask: MaskLike | None = ...,
    *,
    return_residual: bool = ...,
    return_max_logits: Literal[True],
    **options: Unpack[AttentionOptions],
) -> tuple[jax.Array, ...]: ...


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    bias: Floats | None = ...,
    mask: MaskLike | None = ...,
    *,
    return_residual: bool = ...,
    return_max_logits: bool = ...,
    **options: Unpack[AttentionOptions],
) -> jax.Array | tuple[jax.Array, ...]: ...


# Flax's layers and `jax.jit` read the signature, so it names each option.
@suggesting  # type: ignore[misc]  # mypy wants a ** here, as the overloads have.
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike | None,
    bias: Floats | None = None,
    mask: MaskLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize | None = None,
    query_seq_lengths: Integers | None = None,
    key_value_seq_lengths: Integers | None = None,
    implementation: Implementation | None = None,
    return_residual: bool = False,
    return_max_logits: bool = False,
    segment_ids: Integers | None = None,
    query_offset: Integers = 0,
    batch_offset: ArrayLike | None = None,
    head_offset: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: Floats | None = None,
    sinks: Floats | None = None,
    score_mod: ScoreMod | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    precision: lax.PrecisionLike = None,
    key_scale: Floats | None = None,
    value_scale: Floats | None = None,
    value_size: int | np.integer | None = None,
    reproducible: bool = False,
    batch_invariant: bool = False,
    forward_mode: bool = False,
) -> jax.Array | tuple[jax.Array, ...]:
    """Exact attention, softmax(scale * Q K^T) V, in memory linear in the lengths.

    A drop-in for `jax.nn.dot_product_attention`. It works under `jax.jit`, `jax.grad`,
    `jax.vmap` and `jax.checkpoint`, and on arrays that are sharded by batch, head or token.

    A logit is made in this order: scale, soft cap, bias and ALiBi, `score_mod`, mask. The bias, the
    slopes, the sinks and all that `score_mod` captures get gradients.

    Args:
      query: [..., T, N, H], of any floating-point dtype, with any number of batch axes.
      key: [..., S, K, H]. K divides N, and query head n uses key/value head n // (N / K). Keys
        and values have the queries' dtype, or else float8_e4m3fn, float8_e5m2 or int8.
      value: [..., S, K, Hv], or None with `value_size`.
      bias: Floats that broadcast to [..., N, T, S], added to the logits. -inf hides a key.
      mask: One of `jflash.masks`, or booleans that broadcast to [..., N, T, S]. A query sees a
        key only if this and every other masking argument let it.
      scale: Multiplies the logits. It may be traced and differentiated. The default is H ** -0.5.
      is_causal: Whether the query at position i sees only the keys j <= i.
      local_window_size: (left, right), or one int for both: the query at position i sees only
        the keys from i - left to i + right. None leaves a side unbounded.
      query_seq_lengths: An int for each batch row. Later queries are padding.
      key_value_seq_lengths: An int for each batch row. Later keys and values are padding.
      implementation: "hopper", "triton", "xla", or None for the fastest that can serve. "cudnn",
        which `jax.nn` has for its fused kernel, means the same as None.
      return_residual: Whether to return the logits' log-sum-exp too.
      return_max_logits: Whether to return each head's largest logit too, as QK-clip needs it.
      segment_ids: Integers [..., T], or a pair for queries and keys. A query sees the keys that
        have its id. Tokens with a negative id are padding.
      query_offset: The position of query 0 among the keys: an int, or one for each batch row, as
        [...] or [..., 1]. 0 aligns a causal mask at the top left, and S - T at the bottom right.
      batch_offset: Added to the b that dropout, `score_mod` and mask functions see. Inside
        `jax.shard_map`, the number of the shard's first batch row makes them match one device.
        Without offsets, shards count from 0 and each drops other weights.
      head_offset: The same for n, and the shard's first head.
      logits_soft_cap: A positive c, which turns each scaled score s into c * tanh(s / c).
      alibi_slopes: [N]. Adds -slope * |i - j| to the logit of the query at position i and key j.
      sinks: [N]. Each query gets one more logit, whose value is zero. It counts in lse.
      score_mod: A JAX function from the scalars (score, b, n, i, j) to a new score, for batch row
        b, head n, the query at position i and key j. It may capture arrays.
      dropout_rate: The share of the weights to drop after the softmax, from 0 up to but without 1.
      dropout_key: A JAX random key. With (b, n, i, j), it alone decides which weights are dropped.
      precision: As in `jnp.dot`. On a GPU, float32 products use TF32 unless it is "highest". The
        default follows `jax.default_matmul_precision`.
      key_scale: For keys in 8 bits, which stand for themselves times this. A kernel may round that
        product to the queries' dtype. It broadcasts to [..., S, K], and the default is 1.
      value_scale: The same for the values.
      value_size: A static Hv of at most H, if `value` is None. `key` is then a *latent*, as in the
        absorbed form of multi-head latent attention: the values are `key[..., :value_size]`, and
        are read in place. `key_scale` serves both, and the gradient of `key` is the sum of both.
      reproducible: Whether gradients must be the same from run to run, bit for bit.
      batch_invariant: Whether a query's output must have the same bits whatever the other rows and
        queries of the call, here and in `attention_varlen` and `paged_attention`.
      forward_mode: Whether `jax.jvp` is allowed. Gradients cost the same with it.

    Returns:
      The output, [..., T, N, Hv]. With `return_residual`, also lse: float32 [..., T, N], in
      natural logarithms, and differentiable. A query that sees no key has output 0, and lse -inf
      or its sink. Padding may hold anything, NaN included, and so may keys that no query sees.
      Their outputs and gradients are exactly 0. A traced value that would be refused if it were
      known gives NaN in the rows that it affects.

      With `return_max_logits`, the last result is float32 [..., N]: each head's largest visible
      logit, without its sink, or -inf if it has none. It has no gradient.

    Raises:
      TypeError: An argument has the wrong type or dtype.
      ValueError: An argument has a wrong shape or value, or the named implementation cannot serve.

    Examples:
      >>> import jax.numpy as jnp, jflash
      >>> query, key = jnp.ones((2, 128, 8, 64)), jnp.ones((2, 128, 2, 64))
      >>> jflash.attention(query, key, key, is_causal=True).shape
      (2, 128, 8, 64)
      >>> jflash.attention(query, key, None, value_size=48).shape
      (2, 128, 8, 48)
    """
    arguments = dict(locals())  # A copy, as a debugger may change the original.
    options = cast(Options, {name: arguments[name] for name in NAMES})
    call = parse(query, key, value, options)
    return serve(flax_caller.checked(call, options, inspect.currentframe()))
