"""cuDNN's Python front end, which has kernels of its own beside those of the cuDNN library."""

import os

import cudnn.sdpa.fwd.torch_op  # noqa: F401  It registers the operators.
import numpy as np
import torch

from benchmarks.attention import Attention
from benchmarks.case import Call, Pass, Unsupported
from benchmarks.peers import in_torch


def build(attention: Attention, which: Pass) -> Call:
    """Calls its operators directly. Its hook into torch would take over the other cuDNN peer."""
    served = "causal", "window", "lengths", "cache_lengths", "documents", "sinks", "reproducible"
    attention.refuse_all_but(*served)
    if which == "both" and {"lengths", "sinks"} & set(attention.options):
        raise Unsupported("its backward pass takes no lengths or sinks")
    if which == "both" and attention.shape.H > 256:
        raise Unsupported("on Hopper, its backward pass ends at head size 256")
    # Its own kernels go first, as the library's are another peer. They never split the keys,
    # so for decoding it is left to choose.
    is_decoding = attention.cache_lengths is not None
    os.environ["CUDNN_FRONTEND_ENABLE_FROST_ENGINES"] = "0" if is_decoding else "1"
    scale = attention.shape.H**-0.5
    options = _options(attention)
    is_packed = attention.documents is not None

    def theirs(x: torch.Tensor) -> torch.Tensor:
        return x.flatten(0, 1) if is_packed else x.transpose(1, 2)

    def ours(x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(0, (attention.shape.B, -1)) if is_packed else x.transpose(1, 2)

    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        out, _ = torch.ops.cudnn.sdpa_fwd(*map(theirs, qkv), scale, return_lse=False, **options)
        return ours(out)

    def both(*inputs: torch.Tensor) -> in_torch.Results:
        *qkv, d_out = map(theirs, inputs)
        out, lse = torch.ops.cudnn.sdpa_fwd(*qkv, scale, return_lse=True, **options)
        gradients = torch.ops.cudnn.sdpa_bwd(
            d_out, *qkv, out, lse, scale, is_deterministic=attention.reproducible, **options
        )
        return [ours(x) for x in (out, *gradients)]

    return in_torch.attention_call(attend, attention, which, both=both)


def _options(attention: Attention) -> dict[str, int | torch.Tensor]:
    shape = attention.shape
    options: dict[str, int | torch.Tensor] = {"is_causal": attention.causal}
    if attention.window:
        left, right = attention.window
        options["window_left"] = left + 1  # It counts the query's own position.
        if right:
            options["window_right"] = right
        else:
            options["is_causal"] = True
    if attention.lengths is not None:
        options["seq_len_q"] = options["seq_len_kv"] = in_torch.tensor(attention.lengths)
    if attention.cache_lengths is not None:
        options["seq_len_q"] = in_torch.tensor(np.full(shape.B, shape.T, np.int32))
        options["seq_len_kv"] = in_torch.tensor(attention.cache_lengths)
        options["is_causal"] = options["causal_bottom_right"] = shape.T > 1
    if attention.documents is not None:
        offsets = attention.document_offsets()
        options["cu_seqlens_q"] = options["cu_seqlens_kv"] = in_torch.tensor(offsets)
        options["max_seqlen_q"] = options["max_seqlen_kv"] = int(np.diff(offsets).max())
    if attention.sinks is not None:
        options["sinks"] = in_torch.tensor(attention.sinks)
    return options
