"""FFPA's kernels in the CuTe DSL, which are its fastest on Hopper."""

# It registers the operators.
import ffpa_attn.cute  # noqa: F401
import torch

from benchmarks.attention import Attention
from benchmarks.case import Call, Pass
from benchmarks.peers import in_torch


def build(attention: Attention, which: Pass) -> Call:
    """Calls its operators, which take our layout. `ffpa_attn_func` would copy every result."""
    attention.refuse_all_but("causal")
    options = {"softmax_scale": attention.shape.H**-0.5, "causal": int(attention.causal)}

    def forward(*qkv: torch.Tensor) -> in_torch.Results:
        return torch.ops.ffpa_attn._fwd_cute(*qkv, return_lse=1, **options)

    def both(*inputs: torch.Tensor) -> in_torch.Results:
        *qkv, d_out = inputs
        out, lse = forward(*qkv)
        # Code 0 stores dK and dV in the inputs' type.
        gradients = torch.ops.ffpa_attn._bwd_cute(
            d_out, *qkv, out, lse, grad_kv_storage_dtype_code=0, **options
        )
        return [out, *gradients]

    return in_torch.attention_call(lambda *qkv: forward(*qkv)[0], attention, which, both=both)
