"""`attention`: from the user's arguments to a Problem, and back."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jflash._api import flax_caller
from jflash._api.call import Call, parse
from jflash._checks import flag
from jflash._dispatch.autodiff import Passes, attend
from jflash._dispatch.choose import Deferred, Request, abstract, backend_for, check_implementation
from jflash._jax.debugging import checked, unchecked
from jflash._jax.numbers import accumulator_dtype, as_int32
from jflash._jax.sharding import vary_alike, with_batch_axes
from jflash._masks import Mask
from jflash._problem.problem import Problem
from jflash._static import StaticFloat

WindowSize = ArrayLike | tuple[ArrayLike | None, ArrayLike | None]


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = ...,
    mask: ArrayLike | Mask | None = ...,
    *,
    return_residual: Literal[False] = ...,
    **options: Any,
) -> jax.Array: ...


@overload
def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = ...,
    mask: ArrayLike | Mask | None = ...,
    *,
    return_residual: Literal[True],
    **options: Any,
) -> tuple[jax.Array, jax.Array]: ...


def attention(  # type: ignore[misc]  # The overloads abbreviate the options.
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | Mask | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    local_window_size: WindowSize | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    query_offset: ArrayLike = 0,
    batch_offset: ArrayLike | None = None,
    head_offset: ArrayLike | None = None,
    logits_soft_cap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    score_mod: Callable[..., ArrayLike] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    precision: lax.PrecisionLike = None,
    reproducible: bool = False,
    forward_mode: bool = False,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Exact attention, softmax(scale * Q K^T) V, in memory linear in the lengths.

    A drop-in for `jax.nn.dot_product_attention`. It works under `jax.jit`, `jax.grad`,
    `jax.vmap` and `jax.checkpoint`, and on arrays that are sharded by batch or by head.

    A logit is made in this order: scale, soft cap, bias and ALiBi, `score_mod`, mask. The bias, the
    slopes, the sinks and all that `score_mod` captures get gradients.

    Args:
      query: [..., T, N, H], of any floating-point dtype, with any number of batch axes.
      key: [..., S, K, H]. K divides N, and query head n uses key/value head n // (N / K).
      value: [..., S, K, Hv].
      bias: Floats that broadcast to [..., N, T, S], added to the logits. -inf hides a key.
      mask: One of `jflash.masks`, or booleans that broadcast to [..., N, T, S]. A query sees a
        key only if this and every other masking argument let it.
      scale: Multiplies the logits. It may be traced and differentiated. The default is H ** -0.5.
      is_causal: Whether the query at position i sees only the keys j <= i.
      local_window_size: (left, right), or one int for both: the query at position i sees only
        the keys from i - left to i + right. None leaves a side unbounded.
      query_seq_lengths: An int for each batch row. Later queries are padding.
      key_value_seq_lengths: An int for each batch row. Later keys and values are padding.
      implementation: "hopper", "triton", "xla", or None for the fastest that can serve.
      return_residual: Whether to return the logits' log-sum-exp too.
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
      reproducible: Whether gradients must be the same from run to run, bit for bit.
      forward_mode: Whether `jax.jvp` is allowed.

    Returns:
      The output, [..., T, N, Hv]. With `return_residual`, also lse: float32 [..., T, N], in
      natural logarithms, and differentiable. A query that sees no key has output 0, and lse -inf
      or its sink. Padding may hold anything, NaN included, and so may keys that no query sees.
      Their outputs and gradients are exactly 0. A traced value that would be refused if it were
      known gives NaN in the rows that it affects.

    Raises:
      ValueError, TypeError: An argument is wrong, or the named implementation cannot serve.

    Example:
      >>> import jax.numpy as jnp, jflash
      >>> query, key = jnp.ones((2, 128, 8, 64)), jnp.ones((2, 128, 2, 64))
      >>> jflash.attention(query, key, key, is_causal=True).shape
      (2, 128, 8, 64)
    """
    options: dict[str, Any] = {
        "bias": bias,
        "mask": mask,
        "scale": scale,
        "is_causal": is_causal,
        "local_window_size": local_window_size,
        "query_seq_lengths": query_seq_lengths,
        "key_value_seq_lengths": key_value_seq_lengths,
        "segment_ids": segment_ids,
        "query_offset": query_offset,
        "batch_offset": batch_offset,
        "head_offset": head_offset,
        "logits_soft_cap": logits_soft_cap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "score_mod": score_mod,
        "dropout_rate": dropout_rate,
        "dropout_key": dropout_key,
        "precision": precision,
        "reproducible": reproducible,
        "forward_mode": forward_mode,
    }
    call = flax_caller.checked(parse(query, key, value, **options), options, inspect.currentframe())
    return serve(call, implementation, return_residual)


def bind(*args: Any, **options: Any) -> tuple[dict[str, Any], Any, Any]:
    """`attention`'s arguments for `parse`, then its `implementation` and its `return_residual`."""
    bound = inspect.signature(attention).bind(*args, **options)
    bound.apply_defaults()
    arguments = bound.arguments
    return arguments, arguments.pop("implementation"), arguments.pop("return_residual")


def serve(
    call: Call,
    implementation: str | None,
    return_residual: bool,
    passes: Callable[[Deferred], Passes] = Passes,
) -> Any:
    """Runs a call for a public function."""
    return_residual = flag("return_residual", return_residual)
    check_implementation(implementation)
    if call.symbolic_size:  # It has only types, and those are the same for all passes.
        passes = Passes
    with unchecked():
        out, lse = _run(call, passes(Deferred(backend_for)), implementation, return_residual)
    out = checked(out, "jflash's attention")
    return (out, lse) if return_residual else out


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _run(call: Call, passes: Passes, implementation: str | None, return_residual: bool) -> Any:
    problem = as_problem(call)
    request = Request(implementation, abstract(problem))
    choice = dataclasses.replace(passes.choice, request=request, refusal=call.symbolic_size)
    out, lse, *_ = attend(dataclasses.replace(passes, choice=choice), problem, call.forward_mode)
    return out, lse.swapaxes(-1, -2).astype(jnp.float32) if return_residual else None


def as_problem(call: Call) -> Problem:
    batch, N = call.query.shape[:-3], call.sizes.N
    ones = (1,) * len(batch)
    terms = dataclasses.replace(call.terms, dropout=(x := call.terms.dropout) and x.with_words())
    parts: Any = {"visibility": call.visibility, "terms": terms, "spoiled": call.spoiled}
    parts = {name: x and with_batch_axes(x, len(batch)) for name, x in parts.items()}
    call = vary_alike(dataclasses.replace(call, **parts))
    query, *factors = _with_positive_scale(call)
    scale, stretch = jax.tree.map(lambda x: x.reshape(ones), factors)
    first_row, first_head = map(as_int32, call.first_ids)
    return Problem(
        query,
        call.key,
        call.value,
        scale,
        call.visibility,
        batch_ids=jnp.arange(math.prod(batch), dtype=jnp.int32).reshape(batch) + first_row,
        head_ids=jnp.arange(N, dtype=jnp.int32).reshape(*ones, N) + first_head,
        terms=dataclasses.replace(call.terms, stretch=stretch),
        spoiled=call.spoiled,
        precision=call.precision,
        reproducible=call.reproducible,
    )


def _with_positive_scale(call: Call) -> tuple[jax.Array, Any, jax.Array | None]:
    """The queries with the scale's sign, which is exact, its magnitude, and `Terms.stretch`."""
    query, scale, wide = call.query, call.scale, accumulator_dtype(call.query.dtype)
    if isinstance(scale, float):
        if abs(scale) < np.finfo(wide).tiny:
            return query * 0, StaticFloat(1), None
        return query if scale > 0 else -query, StaticFloat(abs(scale)), None
    fixed = lax.stop_gradient(scale).astype(wide)
    magnitude = jnp.where(fixed == 0, 1, jnp.abs(fixed))
    # Equal to 0, but with the derivative that carries the scale's gradient.
    change, stretch = (scale.astype(wide) - fixed) / magnitude, None
    if query.dtype == jnp.float16:
        change, stretch = change * (fixed == 0).astype(wide), 1 + change * jnp.sign(fixed)
    sign = jnp.sign(fixed) + change
    # NaN in an idle query must not reach that gradient, which sums over all queries.
    is_finite = jnp.isfinite(query)
    signed = (jnp.where(is_finite, query, 0).astype(wide) * sign).astype(query.dtype)
    signed = jnp.where(is_finite, signed, query * jnp.sign(fixed).astype(query.dtype))
    return signed, magnitude, stretch
