"""The plain formula in float32, for the part of attention's results that is checked."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.attention import Attention, bucket
from benchmarks.case import Expected

_STRIP = 1024
#: On longer causal rows the formula would take seconds, so only their last tokens are checked.
_LONGEST = 16384


def plain_formula(attention: Attention) -> Callable[[], list[Expected]]:
    """out, dQ, dK and dV of the last batch row's last group of heads, and that group's dBias.

    A table of biases takes the place of the bias.
    """
    shape = attention.shape
    operands = attention.operands
    # Under a causal mask, only the last queries add to the last keys' gradients.
    first = shape.T - _STRIP if attention.causal and shape.T > _LONGEST else 0
    heads = slice(shape.N - shape.N // shape.K, None)
    of_queries = (slice(-1, None), slice(first, None), heads)
    of_keys = (slice(-1, None), slice(first, None), slice(-1, None))
    # Every batch row adds to the bias's gradient.
    is_learned = attention.bias or attention.learned_buckets
    rows = slice(0 if is_learned else shape.B - 1, None)
    has_table = attention.bucket_biases is not None
    of_bias = (heads,) if has_table else (slice(None), heads)
    any_bias = attention.bucket_biases if has_table else operands.bias
    inputs = (
        np.arange(shape.B, dtype=np.int32)[rows],
        operands.query[rows, first:, heads],
        operands.key[rows, :, -1:],
        operands.value[rows, :, -1:],
        None if any_bias is None else any_bias[of_bias],
        operands.d_out[rows, first:, heads],
    )

    def results(batch_rows: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        *primals, d_out = jax.tree.map(lambda x: x.astype(jnp.float32), arrays)

        def attend(
            query: jax.Array, key: jax.Array, value: jax.Array, bias: jax.Array
        ) -> jax.Array:
            row = jax.checkpoint(lambda each: attend_row(attention, first, bias, *each))
            return jax.lax.map(row, (batch_rows, query, key, value))

        if attention.cache_lengths is not None:
            return [attend(*primals)[-1:]]
        out, pull_back = jax.vjp(attend, *primals)
        d_query, d_key, d_value, d_bias = pull_back(d_out)
        found = [out[-1:], d_query[-1:], d_key[-1:, first:], d_value[-1:, first:]]
        return [*found, d_bias] if is_learned else found

    with jax.default_matmul_precision("highest"):
        lowered = jax.jit(results).lower(*inputs)
    compiled = lowered.compile({"xla_gpu_autotune_level": 0})

    def expected() -> list[Expected]:
        found = [np.array(x) for x in compiled(*inputs)]
        unchecked = np.flatnonzero(~_is_checked(attention)[first:])
        for x in found[:4]:
            x[:, unchecked] = np.nan
        places = [of_queries, of_queries, of_keys, of_keys, of_bias]
        return list(map(Expected, places, found))

    return expected


def attend_row(
    attention: Attention,
    first: int,
    bias: jax.Array | None,
    b: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
) -> jax.Array:
    """The queries from `first` on, of batch row b. They go in strips, to save memory."""
    shape = attention.shape
    sees = attention.mask_function(jnp.asarray)
    n = jnp.arange(shape.N - query.shape[1], shape.N)[:, None, None]
    j = jnp.arange(shape.S)

    @jax.checkpoint
    def strip(tokens: jax.Array) -> jax.Array:
        i = first + tokens[:, None]
        logits = jnp.einsum("tnh,sh->nts", query[tokens], key[:, 0]) * shape.H**-0.5
        if attention.soft_cap:
            logits = attention.soft_cap * jnp.tanh(logits / attention.soft_cap)
        if bias is not None:
            logits += bias[0][:, first + tokens] if attention.bias else bias[:, bucket(i, j)]
        if attention.slopes is not None:
            logits -= jnp.asarray(attention.slopes)[n] * abs(i - j)
        seen = sees(b, n, i, j)
        logits = jnp.where(seen, logits, -1e30)
        weights = jnp.where(seen, jax.nn.softmax(logits), 0)
        if attention.sinks is not None:
            lse = jax.nn.logsumexp(logits, -1, keepdims=True)
            weights *= jax.nn.sigmoid(lse - jnp.asarray(attention.sinks)[n])
        return jnp.einsum("nts,sh->tnh", weights, value[:, 0])

    height = len(query) if len(query) < _STRIP else math.gcd(_STRIP, len(query))
    strips = jax.lax.map(strip, jnp.arange(len(query)).reshape(-1, height))
    return strips.reshape(*query.shape[:2], shape.Hv)


def _is_checked(attention: Attention) -> np.ndarray:
    """Which of the last batch row's tokens are compared. Peers leave anything in padding."""
    tokens = np.arange(attention.shape.T)
    if attention.cache_lengths is not None:
        # Not all peers can hide from a query the ones after it.
        return tokens == tokens[-1]
    is_checked = np.ones_like(tokens, bool)
    if attention.lengths is not None:
        is_checked &= tokens < attention.lengths[-1]
    if attention.documents is not None:
        is_checked &= attention.documents[-1] >= 0
    return is_checked
