"""FlashInfer's kernels for paged caches, in torch. Their plans are made outside the timing."""

import functools
from collections.abc import Callable

import flashinfer
import numpy as np
import torch

from benchmarks.case import Call
from benchmarks.paged import SCALE, Paged, offsets
from benchmarks.peers import in_torch

_Run = Callable[..., torch.Tensor]
_ALL = slice(None)


def decode(paged: Paged) -> Call:
    run = _planned_decode(paged, _ALL)
    return in_torch.paged_call(lambda query, *cache: run(query, cache), paged)


def prefill(paged: Paged) -> Call:
    run = _planned_prefill(paged, _ALL)
    return in_torch.paged_call(lambda query, *cache: run(query, cache), paged)


def prefill_then_decode(paged: Paged) -> Call:
    """A launch for the chunks, which come first, and one for the sequences with one query."""
    chunks = int((paged.queries > 1).sum())
    assert (paged.queries[chunks:] == 1).all()
    cut = int(paged.query_offsets[chunks])
    run_chunks = _planned_prefill(paged, slice(chunks))
    run_others = _planned_decode(paged, slice(chunks, None))

    def attend(query: torch.Tensor, *cache: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(query)
        run_chunks(query[:cut], cache, out=out[:cut])
        run_others(query[cut:], cache, out=out[cut:])
        return out

    return in_torch.paged_call(attend, paged)


def batch_attention(paged: Paged) -> Call:
    wrapper = flashinfer.BatchAttention("NHD")
    page_offsets, pages, _ = _page_lists(paged, _ALL)
    wrapper.plan(
        in_torch.tensor(paged.query_offsets),
        page_offsets,
        pages,
        in_torch.tensor(paged.lengths),
        *(paged.N, paged.K, paged.H, paged.H, paged.page),
        causal=True,
        **_types(paged),
    )
    run = functools.partial(wrapper.run, **_scales(paged))
    return in_torch.paged_call(lambda query, *cache: run(query, cache)[0], paged)


def xqa(paged: Paged) -> Call:
    scale = SCALE if paged.has_scales else 1.0
    run = functools.partial(
        flashinfer.decode.xqa_batch_decode_with_kv_cache,
        workspace_buffer=_workspace(),
        block_tables=in_torch.tensor(paged.table),
        seq_lens=in_torch.tensor(paged.lengths),
        max_seq_len=int(paged.lengths.max()),
        bmm1_scale=scale * paged.H**-0.5,
        bmm2_scale=scale,
        kv_layout="NHD",
    )
    return in_torch.paged_call(lambda query, *cache: run(query, cache), paged)


def mla(paged: Paged) -> Call:
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_workspace(), backend="fa3")
    page_offsets, pages, _ = _page_lists(paged, _ALL)
    metadata = flashinfer.mla.MLAPlanMetadata.csr(
        in_torch.tensor(paged.query_offsets), page_offsets, pages, in_torch.tensor(paged.lengths)
    )
    wrapper.plan(
        metadata=metadata,
        num_heads=paged.N,
        head_dim_ckv=paged.Hv,
        head_dim_kpe=paged.H - paged.Hv,
        page_size=paged.page,
        causal=True,
        sm_scale=paged.softmax_scale,
        scale_mode="kv-per-tensor" if paged.has_scales else "default",
        **_types(paged),
    )
    scales = {"ckv_scale": SCALE, "kpe_scale": SCALE} if paged.has_scales else {}

    def attend(query: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
        return wrapper.run(query=query, kv_cache=pool.squeeze(2), **scales)

    return in_torch.latent_call(attend, paged)


def _planned_decode(paged: Paged, sequences: slice) -> _Run:
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        _workspace(), "NHD", use_tensor_cores=True, backend="fa2"
    )
    sizes = paged.N, paged.K, paged.H, paged.page
    wrapper.plan(*_page_lists(paged, sequences), *sizes, **_types(paged))
    return functools.partial(wrapper.run, **_scales(paged))


def _planned_prefill(paged: Paged, sequences: slice) -> _Run:
    assert not paged.has_scales, "its fa3 kernels take fp8 keys only with fp8 queries"
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(), "NHD", backend="fa3")
    wrapper.plan(
        in_torch.tensor(offsets(paged.queries[sequences])),
        *_page_lists(paged, sequences),
        *(paged.N, paged.K, paged.H, paged.page),
        causal=True,
        **_types(paged),
    )
    return wrapper.run


def _page_lists(paged: Paged, sequences: slice) -> list[torch.Tensor]:
    """Where each sequence's pages start in one list, that list, and its last page's tokens."""
    table, counts = paged.table[sequences], paged.page_counts[sequences]
    pages = table[np.arange(table.shape[1]) < counts[:, None]]
    in_last_page = (paged.lengths[sequences] - 1) % paged.page + 1
    return [in_torch.tensor(x) for x in (offsets(counts), pages, in_last_page)]


def _types(paged: Paged) -> dict[str, torch.dtype]:
    return {"q_data_type": torch.bfloat16, "kv_data_type": getattr(torch, paged.storage)}


def _scales(paged: Paged) -> dict[str, float]:
    return {"k_scale": SCALE, "v_scale": SCALE} if paged.has_scales else {}


def _workspace() -> torch.Tensor:
    """XQA's semaphores must start at zero."""
    return torch.zeros(2**27, dtype=torch.uint8, device="cuda")
