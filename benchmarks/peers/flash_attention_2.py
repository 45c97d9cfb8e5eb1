"""FlashAttention-2, as torch's `scaled_dot_product_attention` has it on a GPU."""

from benchmarks.attention import Attention
from benchmarks.case import Call, Pass
from benchmarks.peers import in_torch


def build(attention: Attention, which: Pass) -> Call:
    return in_torch.scaled_dot_product_attention("FLASH_ATTENTION", attention, which)
