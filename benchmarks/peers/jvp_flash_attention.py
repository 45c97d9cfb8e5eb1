"""The Triton kernel of jvp-flash-attention, on torch's dual tensors."""

from unittest import mock

from jvp_flash_attention import jvp_attention
from torch.autograd import forward_ad

from benchmarks.attention import Attention
from benchmarks.case import Call, Pass, Unsupported
from benchmarks.peers import in_torch


def build(attention: Attention, which: Pass, tile: int = 0, **options: bool) -> Call:
    """`options` go to `fwd_dual`. A `tile` takes the place of the size that its source fixes."""
    attention.refuse_all_but("causal")
    shape = attention.shape
    if which != "jvp":
        raise Unsupported("it is called only for a jvp")
    if (shape.S, shape.K, shape.Hv) != (shape.T, shape.N, shape.H):
        raise Unsupported("it needs a query, a key and a value of one shape")
    primals, tangents = (
        [in_torch.tensor(x).transpose(1, 2).contiguous() for x in triple]
        for triple in (attention.operands.qkv, attention.tangents)
    )
    tile = tile or jvp_attention.MIN_SEQUENCE_LENGTH

    def run() -> in_torch.Results:
        with mock.patch.object(jvp_attention, "MIN_SEQUENCE_LENGTH", tile), forward_ad.dual_level():
            duals = map(forward_ad.make_dual, primals, tangents)
            out = jvp_attention.JVPAttn.fwd_dual(*duals, causal=attention.causal, **options)
            return [x.detach().transpose(1, 2) for x in forward_ad.unpack_dual(out)]

    return in_torch.call(run)
