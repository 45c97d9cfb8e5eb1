"""The plain formula in float32 on each query's selected keys, which it gathers."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.attention import Attention
from benchmarks.case import Expected

_STRIP = 128
#: Of longer rows, only so many last queries are checked.
_LONGEST = 32768


def gathered_formula(attention: Attention) -> Callable[[], list[Expected]]:
    """out, dQ, dK and dV of the last batch row's last group of heads. A latent has no dV."""
    attention.refuse_all_but("selection", "causal", "is_latent")
    shape = attention.shape
    operands = attention.operands
    first = max(shape.T - _LONGEST, 0)
    # No query selects a later block, so only the last queries add to the last keys' gradients.
    first_key = first + shape.S - shape.T if first else 0
    heads = slice(shape.N - shape.N // shape.K, None)
    of_queries = (slice(-1, None), slice(first, None), heads)
    of_keys = (slice(-1, None), slice(first_key, None), slice(-1, None))
    inputs = (
        attention.indices[-1, -1],
        operands.query[-1, first:, heads],
        operands.key[-1, :, -1],
        None if operands.value is None else operands.value[-1, :, -1],
        operands.d_out[-1, first:, heads],
    )

    def results(indices: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        *primals, d_out = jax.tree.map(lambda x: x.astype(jnp.float32), arrays)
        out, pull_back = jax.vjp(lambda *qkv: _attend(attention, first, indices, *qkv), *primals)
        d_query, *d_keys = jax.tree.leaves(pull_back(d_out))
        return [out[None], d_query[None], *(x[None, first_key:, None] for x in d_keys)]

    with jax.default_matmul_precision("highest"):
        lowered = jax.jit(results).lower(*inputs)
    compiled = lowered.compile({"xla_gpu_autotune_level": 0})

    def expected() -> list[Expected]:
        places = [of_queries, of_queries, of_keys, of_keys]
        return list(map(Expected, places, map(np.array, compiled(*inputs))))

    return expected


def _attend(
    attention: Attention,
    first: int,
    indices: jax.Array,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array | None,
) -> jax.Array:
    """The queries from `first` on. They go in strips, to save memory."""
    shape = attention.shape
    selection = attention.selection
    assert selection

    @jax.checkpoint
    def strip(each: tuple[jax.Array, jax.Array]) -> jax.Array:
        i, queries = each
        starts = indices[i // selection.height, :, None] * selection.width
        j = (starts + jnp.arange(selection.width)).reshape(len(i), -1)
        seen = (j >= 0) & (j <= i[:, None]) if attention.causal else j >= 0
        keys = key[j]
        values = keys[..., : shape.Hv] if value is None else value[j]
        logits = jnp.einsum("tnh,tsh->tns", queries, keys) * shape.H**-0.5
        weights = jax.nn.softmax(jnp.where(seen[:, None], logits, -jnp.inf))
        return jnp.einsum("tns,tsh->tnh", weights, values)

    height = math.gcd(_STRIP, len(query))
    tokens = jnp.arange(first, shape.T).reshape(-1, height)
    strips = jax.lax.map(strip, (tokens, query.reshape(*tokens.shape, *query.shape[1:])))
    return jax.lax.collapse(strips, 0, 2)
