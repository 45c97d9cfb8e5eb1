"""tokamax, with its default configurations."""

import functools

import tokamax
from absl import flags

from benchmarks.attention import Attention
from benchmarks.case import Call, Pass
from benchmarks.peers import jax_nn

# It reads its settings from flags, which absl refuses to give before it has parsed some.
flags.FLAGS(["benchmarks"])


def build(attention: Attention, which: Pass, implementation: str = "mosaic") -> Call:
    function = functools.partial(tokamax.dot_product_attention, implementation=implementation)
    return jax_nn.with_its_signature(function, attention, which)
