"""flash-attn's block-sparse attention (v1), and the post-process of its backward pass.

Examples:
  >>> import jax.numpy as jnp, numpy as np
  >>> from jflash.compat import flash_attn
  >>> qkv, blockmask = jnp.ones((300, 3, 2, 64), jnp.float16), np.ones((16, 1), int)
  >>> cu_seqlens = jnp.array([0, 100, 300])
  >>> flash_attn.flash_blocksparse_attn_func(qkv, cu_seqlens, blockmask, 0.0, 200).shape
  (300, 2, 64)
"""

from jflash.compat._blockmask import convert_blockmask
from jflash.compat._flash_blocksparse import flash_blocksparse_attn_func
from jflash.compat._postprocess import bwd_postprocess, can_implement

__all__ = ["bwd_postprocess", "can_implement", "convert_blockmask", "flash_blocksparse_attn_func"]
