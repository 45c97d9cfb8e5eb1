"""torch's FlexAttention, under `torch.compile`'s default mode."""

import functools
import os
from collections.abc import Callable

# The cases' processes fill the cores already.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from benchmarks.attention import Attention
from benchmarks.case import Call, Pass
from benchmarks.peers import in_torch

_BLOCK = 128
_MASKS = ("causal", "window", "global_tokens", "documents", "layout", "grid")


def build(attention: Attention, which: Pass) -> Call:
    attention = attention.with_layout()
    attention.refuse_all_but(*_MASKS, "soft_cap", "slopes")
    attend = functools.partial(
        torch.compile(flex_attention, dynamic=False),
        score_mod=score_mod(attention),
        block_mask=block_mask(attention),
        enable_gqa=attention.shape.K < attention.shape.N,
    )
    return in_torch.attention_call(attend, attention, which, heads_first=True)


def score_mod(attention: Attention) -> Callable[..., torch.Tensor] | None:
    cap = attention.soft_cap
    slopes = None if attention.slopes is None else in_torch.tensor(attention.slopes)

    def modify(
        score: torch.Tensor, b: torch.Tensor, n: torch.Tensor, i: torch.Tensor, j: torch.Tensor
    ) -> torch.Tensor:
        if cap:
            score = cap * torch.tanh(score / cap)
        return score if slopes is None else score - slopes[n] * abs(i - j)

    return modify if cap or slopes is not None else None


def block_mask(attention: Attention) -> BlockMask | None:
    """What `create_block_mask` gives, made a row of blocks at a time: that takes gigabytes."""
    if not set(_MASKS) & set(attention.options):
        return None
    shape = attention.shape
    sees = attention.mask_function(in_torch.tensor)
    rows = 1 if attention.documents is None else shape.B
    heads = shape.N if attention.layout and attention.layout.blocks.ndim == 3 else 1
    b, n, i, j = (in_torch.tensor(x).long() for x in np.ogrid[:rows, :heads, : shape.T, : shape.S])
    strips = []
    for queries in i.split(_BLOCK, dim=2):
        seen = torch.broadcast_to(sees(b, n, queries, j), (rows, heads, _BLOCK, shape.S))
        strips.append(seen.unflatten(3, (-1, _BLOCK)).sum((2, 4)))
    counts = torch.stack(strips, 2)
    is_full = counts == _BLOCK**2
    return BlockMask.from_kv_blocks(
        *in_torch.listed((counts > 0) & ~is_full),
        *in_torch.listed(is_full),
        BLOCK_SIZE=_BLOCK,
        mask_mod=sees,
    )
