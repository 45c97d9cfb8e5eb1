"""jflash as a contender."""

import functools
import operator
from collections.abc import Callable

import jax
import numpy as np

import jflash
from benchmarks.attention import Attention, bucket
from benchmarks.case import Call, Contender, Pass, Role
from benchmarks.peers import in_jax, jax_nn
from jflash import masks


def contender(
    attention: Attention, implementation: str | None = None, role: Role = "jflash"
) -> Contender:
    return Contender(functools.partial(_build, attention, implementation), role)


def variant(attention: Attention, attend: Callable[..., jax.Array], data: np.ndarray) -> Contender:
    """The same attention, said in another way. `attend` takes q, k, v and the traced `data`."""

    def build(which: Pass) -> Call:
        return in_jax.attention_call(attend, attention, which, {"data": data})

    return Contender(build, "variant")


def _build(attention: Attention, implementation: str | None, which: Pass) -> Call:
    """Every array is traced, so the times include making the schedule."""
    traced, learned = jax_nn.arrays(attention)
    if attention.documents is not None:
        traced["segment_ids"] = attention.documents
    if attention.global_tokens:
        traced["is_global"] = np.arange(attention.shape.T) < attention.global_tokens
    if attention.layout:
        traced["blocks"] = attention.layout.blocks
    if attention.selection:
        traced["indices"] = attention.indices
    if attention.dropout:
        traced["dropout_key"] = jax.random.key(0)
    if attention.slopes is not None:
        (learned if attention.learned_slopes else traced)["alibi_slopes"] = attention.slopes
    if attention.bucket_biases is not None:
        (learned if attention.learned_buckets else traced)["table"] = attention.bucket_biases
    if attention.sinks is not None:
        learned["sinks"] = attention.sinks
    attend = functools.partial(_attend, attention, implementation)
    return in_jax.attention_call(attend, attention, which, traced, learned)


def _attend(
    attention: Attention, implementation: str | None, *qkv: jax.Array, **arrays: jax.Array
) -> jax.Array:
    function: Callable[..., jax.Array] = functools.partial(
        jflash.attention,
        is_causal=attention.causal,
        local_window_size=attention.window,
        logits_soft_cap=attention.soft_cap or None,
        dropout_rate=attention.dropout,
        reproducible=attention.reproducible,
        value_size=attention.shape.Hv if attention.is_latent else None,
        implementation=implementation,
    )
    if attention.cache_lengths is not None:
        offset = arrays["key_value_seq_lengths"] - attention.shape.T
        function = functools.partial(function, is_causal=True, query_offset=offset)
    if attention.bucket_biases is not None:
        table = arrays.pop("table")
        function = functools.partial(
            function, score_mod=lambda score, b, n, i, j: score + table[n, bucket(i, j)]
        )
    objects = []
    if attention.window and attention.global_tokens:
        is_global = arrays.pop("is_global")
        objects.append(masks.Window(*attention.window) | is_global | is_global[:, None])
        function = functools.partial(function, local_window_size=None)
    if attention.layout:
        objects.append(masks.Blocks(arrays.pop("blocks"), attention.layout.size))
    if attention.grid:
        objects.append(masks.Neighborhood(*attention.grid))
    if selection := attention.selection:
        objects.append(masks.Selected(arrays.pop("indices"), (selection.height, selection.width)))
    if objects:
        assert attention.key_mask is None, "it would take the place of these masks"
        function = functools.partial(function, mask=functools.reduce(operator.and_, objects))
    return function(*qkv, **arrays)
