"""FlashAttention-3, through its wheel for JAX."""

import functools

import flash_attn3_jax
import jax
import numpy as np

from benchmarks.attention import Attention
from benchmarks.case import Call, Pass, Unsupported
from benchmarks.peers import in_jax


def build(attention: Attention, which: Pass) -> Call:
    attention.refuse_all_but("causal", "cache_lengths")
    if not 64 < attention.shape.H <= 128:
        raise Unsupported("its wheel has only the kernels for head size 128")
    lengths = attention.cache_lengths
    if lengths is None:
        attend = functools.partial(flash_attn3_jax.flash_mha, is_causal=attention.causal)
        return in_jax.attention_call(attend, attention, which)
    splits = _splits(attention.shape.K, lengths)
    decode = functools.partial(
        flash_attn3_jax.flash_mha_with_kvcache, is_causal=True, num_splits=splits
    )
    return in_jax.attention_call(decode, attention, which, {"cache_seqlens": lengths})


def _splits(key_heads: int, lengths: np.ndarray) -> int:
    """It does not choose. A split of the longest row gets about one multiprocessor's share."""
    longest_rows = key_heads * int(lengths.sum()) / int(lengths.max())
    return max(int(jax.devices()[0].core_count / longest_rows), 1)
