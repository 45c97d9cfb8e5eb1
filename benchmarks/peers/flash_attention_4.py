"""FlashAttention-4, in torch, with its default configurations."""

import dataclasses
import functools
import os

# Its kernels do not depend on the lengths, so the cases' processes can share them on disk.
os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")

import numpy as np
import torch
from cutlass import Float32, cute
from flash_attn.cute import flash_attn_func, flash_attn_varlen_func
from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch
from flash_attn.cute.interface import _flash_attn_bwd
from flash_attn.cute.utils import scalar_to_ssa

from benchmarks.attention import Attention
from benchmarks.case import Call, Pass, Unsupported
from benchmarks.paged import Paged
from benchmarks.peers import in_torch

_SERVED = (
    *("causal", "window", "lengths", "cache_lengths", "documents", "layout"),
    *("soft_cap", "slopes", "sinks", "reproducible"),
)


def build(attention: Attention, which: Pass) -> Call:
    attention.refuse_all_but(*_SERVED)
    if which == "backward":
        return _backward_alone(attention)
    function = functools.partial(
        _for_its_masks(attention),
        causal=attention.causal or attention.cache_lengths is not None,
        window_size=attention.window or (None, None),
        softcap=float(attention.soft_cap),
        deterministic=attention.reproducible,
    )
    if attention.slopes is not None:
        if not attention.causal:
            raise Unsupported("its score_mod here is written for causal masks")
        tables = [in_torch.tensor(attention.slopes)]
        function = functools.partial(
            function, score_mod=_alibi, score_mod_bwd=_alibi_backward, aux_tensors=tables
        )

    def attend(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        qkv = [query, key, value]
        if attention.documents is not None:
            qkv = [x.flatten(0, 1) for x in qkv]
        out, _ = function(*qkv, learnable_sink=sinks)
        return out.view(*query.shape[:3], -1)

    learned = [] if attention.sinks is None else [in_torch.tensor(attention.sinks)]
    return in_torch.attention_call(attend, attention, which, learned=learned)


def build_paged(paged: Paged) -> Call:
    """It packs groups of heads by default. Its kernel for Hopper cannot split the keys."""
    function = functools.partial(
        flash_attn_varlen_func,
        page_table=in_torch.tensor(paged.table),
        seqused_k=in_torch.tensor(paged.lengths),
        max_seqlen_q=int(paged.queries.max()),
        max_seqlen_k=int(paged.lengths.max()),
        num_splits=0,
    )
    if paged.is_decoding:
        # Rows of one query need neither a mask nor its scheduler for unequal lengths.
        return in_torch.paged_call(lambda q, k, v: function(q[:, None], k, v)[0][:, 0], paged)
    offsets = in_torch.tensor(paged.query_offsets)
    return in_torch.paged_call(
        lambda q, k, v: function(q, k, v, cu_seqlens_q=offsets, causal=True)[0], paged
    )


def _backward_alone(attention: Attention) -> Call:
    """Calls what its autograd function calls."""
    attention.refuse_all_but("causal")
    *qkv, d_out = map(in_torch.tensor, attention.operands.qkv_and_d_out)
    out, lse = flash_attn_func(*qkv, causal=attention.causal, return_lse=True)

    def gradients() -> in_torch.Results:
        return _flash_attn_bwd(*qkv, out, d_out, lse, causal=attention.causal)[:3]

    def with_out(call: Call) -> Call:
        results = call.results or call.run
        return dataclasses.replace(call, results=lambda: [out, *results()])

    call = in_torch.call(gradients)
    capture = call.capture
    assert capture is not None
    return dataclasses.replace(with_out(call), capture=lambda: with_out(capture()))


def _for_its_masks(attention: Attention) -> functools.partial[in_torch.Results]:
    """The function that takes these masks, with their arrays bound. None of that is timed."""
    if attention.layout:
        attention.refuse_all_but("layout")
        blocks, size = attention.layout
        return functools.partial(
            flash_attn_func,
            block_sparse_tensors=_full_blocks(blocks, size),
            block_sparse_tensors_bwd=_full_blocks(blocks.mT, size),
        )
    if attention.documents is not None:
        offsets = attention.document_offsets()
        longest = int(np.diff(offsets).max())
        return functools.partial(
            flash_attn_varlen_func,
            cu_seqlens_q=in_torch.tensor(offsets),
            cu_seqlens_k=in_torch.tensor(offsets),
            max_seqlen_q=longest,
            max_seqlen_k=longest,
        )
    if attention.lengths is not None:
        lengths = in_torch.tensor(attention.lengths)
        return functools.partial(flash_attn_varlen_func, seqused_q=lengths, seqused_k=lengths)
    # Zero splits let it choose how many. On Hopper it never splits the keys.
    if attention.cache_lengths is not None:
        lengths = in_torch.tensor(attention.cache_lengths)
        return functools.partial(flash_attn_varlen_func, seqused_k=lengths, num_splits=0)
    return functools.partial(flash_attn_func, num_splits=0)


def _full_blocks(blocks: np.ndarray, size: int) -> BlockSparseTensorsTorch:
    """Lists each row's blocks, none of which needs a mask."""
    blocks = blocks.reshape(1, -1, *blocks.shape[-2:])
    counts, columns = in_torch.listed(in_torch.tensor(blocks))
    return BlockSparseTensorsTorch(
        mask_block_cnt=torch.zeros_like(counts),
        mask_block_idx=torch.zeros_like(columns),
        full_block_cnt=counts,
        full_block_idx=columns,
        block_size=(size, size),
    )


@cute.jit
def _alibi(
    scores: cute.TensorSSA,
    b: cute.TensorSSA,
    n: cute.TensorSSA,
    q_idx: cute.TensorSSA,
    kv_idx: cute.TensorSSA,
    seqlen_info: object,
    aux_tensors: list[cute.Tensor],
) -> cute.TensorSSA:
    slope = scalar_to_ssa(aux_tensors[0][n[0]], Float32)
    return scores - slope * (q_idx - kv_idx).to(Float32)


@cute.jit
def _alibi_backward(
    d_logits: cute.TensorSSA,
    scores: cute.TensorSSA,
    b: cute.TensorSSA,
    n: cute.TensorSSA,
    q_idx: cute.TensorSSA,
    kv_idx: cute.TensorSSA,
    seqlen_info: object,
    aux_tensors: list[cute.Tensor],
) -> cute.TensorSSA:
    return d_logits
