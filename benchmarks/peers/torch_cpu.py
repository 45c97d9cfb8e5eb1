"""torch's fused kernel for CPUs, which is its flash back end there."""

from benchmarks.peers.flash_attention_2 import build

__all__ = ["build"]
