"""`jax.nn.dot_product_attention` in XLA, and the peers that have its signature."""

import functools
from collections.abc import Callable

import jax
from jax.typing import ArrayLike

from benchmarks.attention import Attention
from benchmarks.case import Call, Pass
from benchmarks.peers import in_jax


def build(attention: Attention, which: Pass) -> Call:
    function = functools.partial(jax.nn.dot_product_attention, implementation="xla")
    return with_its_signature(function, attention, which)


def with_its_signature(
    function: Callable[..., jax.Array], attention: Attention, which: Pass
) -> Call:
    attention.refuse_all_but("causal", "lengths", "cache_lengths", "key_mask", "bias")
    # A causal mask cannot start in the middle of the keys, so a decoding query sees them all.
    attend = functools.partial(function, is_causal=attention.causal)
    return in_jax.attention_call(attend, attention, which, *arrays(attention))


def arrays(attention: Attention) -> tuple[dict[str, ArrayLike], dict[str, ArrayLike]]:
    """The array arguments by `jax.nn`'s names: those without a gradient, and those with one."""
    traced: dict[str, ArrayLike] = {}
    if attention.lengths is not None:
        traced["query_seq_lengths"] = attention.lengths
        traced["key_value_seq_lengths"] = attention.lengths
    if attention.cache_lengths is not None:
        traced["key_value_seq_lengths"] = attention.cache_lengths
    if attention.key_mask is not None:
        traced["mask"] = attention.key_mask[:, None, None]
    bias = attention.operands.bias
    return traced, {} if bias is None else {"bias": bias}
