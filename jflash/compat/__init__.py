"""Functions from Triton's `triton.ops`, flash-attn and JAX's TPU kernels, under their own names."""

from jflash.compat import flash_attn, pallas, triton_ops

__all__ = ["flash_attn", "pallas", "triton_ops"]
