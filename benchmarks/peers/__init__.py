"""The libraries that jflash is timed beside, one to a file.

A peer of attention is a module with `build(attention, which) -> Call`. It imports its library at
the top, and is itself imported only by the process that runs it.
"""

import importlib
from typing import NamedTuple

from benchmarks.attention import Attention
from benchmarks.case import Call, Contender, Pass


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
    "tokamax": Peer("tokamax", ("tokamax",)),
    "FlexAttention": Peer("flex_attention", ("torch",)),
    "jax.nn": Peer("jax_nn"),
    "torch": Peer("torch_cpu", ("torch",)),
}


def contender(name: str, attention: Attention, **settings: str) -> Contender:
    """The peer of this name. `settings` go to its `build`."""
    peer = PEERS[name]

    def build(which: Pass) -> Call:
        module = importlib.import_module(f"{__name__}.{peer.module}")
        return module.build(attention, which, **settings)

    return Contender(build, "peer", peer.packages)
