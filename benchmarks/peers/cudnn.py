"""The cuDNN library's attention, through `jax.nn`, or through torch where that refuses a case."""

import functools

import jax

from benchmarks import machine
from benchmarks.attention import Attention
from benchmarks.case import Call, Pass, Unsupported
from benchmarks.peers import jax_nn


def build(attention: Attention, which: Pass) -> Call:
    shape = attention.shape
    has_odd_length = attention.cache_lengths is None and (shape.T % 2 or shape.S % 2)
    if not (attention.dropout or has_odd_length or shape.Hv != shape.H):
        function = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
        return jax_nn.with_its_signature(function, attention, which)
    if machine.missing(["torch"]):
        raise Unsupported("jax.nn refuses this case, and torch is not installed")
    from benchmarks.peers import in_torch

    return in_torch.scaled_dot_product_attention("CUDNN_ATTENTION", attention, which)
