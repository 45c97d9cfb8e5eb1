"""torch's Triton kernels for BSR tensors, with their default settings."""

import jax
import torch
from torch.sparse import _triton_ops

from benchmarks.case import Call
from benchmarks.peers import in_torch
from jflash.sparse import BSR


def build(name: str, bsr: BSR, *dense: jax.Array) -> Call:
    """The function of this name. Of a sparse result it gives the blocks."""
    indptr, indices, data = map(in_torch.tensor, (bsr.indptr, bsr.indices, bsr.data))
    matrix = torch.sparse_bsr_tensor(indptr, indices, data, bsr.shape, check_invariants=True)
    operands = [matrix, *map(in_torch.tensor, dense)]

    def run() -> in_torch.Results:
        result = getattr(_triton_ops, name)(*operands)
        return [result.values() if result.layout == torch.sparse_bsr else result]

    return in_torch.call(run)
