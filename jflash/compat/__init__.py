"""Functions from Triton's `triton.ops` and from flash-attn, under their own names."""

from jflash.compat import flash_attn, triton_ops

__all__ = ["flash_attn", "triton_ops"]
