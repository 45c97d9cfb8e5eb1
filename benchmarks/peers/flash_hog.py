"""flash-hog: cuDNN's two passes, and kernels in Pallas for the backward pass's own gradient.

Importing it changes the rules of JAX's cuDNN primitives, so it shares no case with that peer.
"""

import contextlib
import functools
import io

from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import pallas
from jax.experimental.pallas import triton

from benchmarks import derivatives
from benchmarks.attention import Attention
from benchmarks.case import Call, Pass
from benchmarks.peers import in_jax


def build(attention: Attention, which: Pass) -> Call:
    attention.refuse_all_but("causal")
    # It needs two names that JAX 0.11 lacks. It imports the first without using it.
    vars(fused_attention_stablehlo).setdefault("_dot_product_attention_bwd_lower", None)
    vars(pallas).setdefault("dot", triton.dot)
    import flash_hog

    attend = functools.partial(flash_hog.dot_product_attention, is_causal=attention.causal)
    product = functools.partial(derivatives.reverse_over_reverse, attend)
    # Each of its rules prints a line when it is traced.
    with contextlib.redirect_stdout(io.StringIO()):
        return in_jax.compiled(product, attention.operands.qkv, attention.tangents)
