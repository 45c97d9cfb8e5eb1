"""The selection of Native Sparse Attention in fla-core, which tunes itself at its first call."""

import torch

from benchmarks.attention import Attention
from benchmarks.case import Call, Pass, Unsupported
from benchmarks.peers import in_torch


def build(attention: Attention, which: Pass) -> Call:
    """Calls its autograd function. `parallel_nsa` would also pool the keys and the values."""
    attention.refuse_all_but("causal", "selection")
    shape = attention.shape
    selection = attention.selection
    if not (attention.causal and selection and selection.height == 1):
        raise Unsupported("it takes only causal blocks for each query")
    if shape.N < 16 * shape.K:
        raise Unsupported("it needs 16 query heads for each key head")
    # Its import starts Triton's driver, and takes a failure to mean that there is no GPU.
    in_torch.repair_triton_cache()
    from fla.ops.nsa.parallel import ParallelNSAFunction

    indices = in_torch.tensor(attention.indices).transpose(1, 2).contiguous()

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        sizes = selection.count, selection.width
        return ParallelNSAFunction.apply(*qkv, indices, *sizes, shape.H**-0.5, None)

    return in_torch.attention_call(attend, attention, which)
