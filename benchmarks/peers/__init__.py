"""The libraries that jflash is timed beside, one to a file.

A peer of attention is a module with `build(attention, which) -> Call`. It imports its library at
the top, and is itself imported only by the process that runs it. A peer on paged caches is a
function of such a module, from a `Paged` to a `Call`.
"""

import importlib
from typing import NamedTuple

from benchmarks.attention import Attention
from benchmarks.case import Call, Contender, Pass
from benchmarks.paged import Paged


class Peer(NamedTuple):
    """A module of this package, and the distributions that it needs."""

    module: str
    packages: tuple[str, ...] = ()


PEERS = {
    "FlashAttention-4": Peer("flash_attention_4", ("flash-attn-4", "torch")),
    "FlashAttention-3": Peer("flash_attention_3", ("flash-attn3-jax",)),
    "FlashAttention-2": Peer("flash_attention_2", ("torch",)),
    "cuDNN": Peer("cudnn"),
    "cuDNN front end": Peer("cudnn_frontend", ("nvidia-cudnn-frontend", "torch")),
    "FFPA": Peer("ffpa", ("ffpa-attn", "nvidia-cutlass-dsl", "torch")),
    "tokamax": Peer("tokamax", ("tokamax",)),
    "FlexAttention": Peer("flex_attention", ("torch",)),
    "fla-core": Peer("fla", ("fla-core", "torch")),
    "jvp-flash-attention": Peer("jvp_flash_attention", ("jvp-flash-attention", "torch")),
    "flash-hog": Peer("flash_hog", ("flash-hog",)),
    "jax.nn": Peer("jax_nn"),
    "torch": Peer("torch_cpu", ("torch",)),
}

_FLASHINFER = Peer("flashinfer", ("flashinfer-python", "torch"))
#: Each one's module, and its function there.
PAGED_PEERS = {
    "FlashInfer decode": (_FLASHINFER, "decode"),
    "FlashInfer XQA": (_FLASHINFER, "xqa"),
    "FlashInfer prefill": (_FLASHINFER, "prefill"),
    "FlashInfer prefill + decode": (_FLASHINFER, "prefill_then_decode"),
    "FlashInfer BatchAttention": (_FLASHINFER, "batch_attention"),
    "FlashInfer MLA": (_FLASHINFER, "mla"),
    "FlashAttention-4": (PEERS["FlashAttention-4"], "build_paged"),
}


def contender(name: str, attention: Attention, **settings: object) -> Contender:
    """The peer of this name. `settings` go to its `build`."""
    peer = PEERS[name]

    def build(which: Pass) -> Call:
        module = importlib.import_module(f"{__name__}.{peer.module}")
        return module.build(attention, which, **settings)

    return Contender(build, "peer", peer.packages)


def paged_contender(name: str, paged: Paged) -> Contender:
    peer, function = PAGED_PEERS[name]

    def build(which: Pass) -> Call:
        return getattr(importlib.import_module(f"{__name__}.{peer.module}"), function)(paged)

    return Contender(build, "peer", peer.packages)
