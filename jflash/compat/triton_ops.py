"""Triton 2.1's `triton.ops.attention` and `triton.ops.blocksparse`.

A layout is [H, R, C]: for each head, which square blocks are stored. A packed array is
[Z, nnz, block, block], with the blocks of all heads in the order of head, row and column.

Examples:
  >>> import jax.numpy as jnp, numpy as np
  >>> from jflash.compat import triton_ops
  >>> layout, q = np.tril(np.ones((2, 4, 4), int)), jnp.ones((3, 2, 64, 32))
  >>> scores = triton_ops.matmul(layout, 16, "sdd", trans_b=True)(q, q)
  >>> weights = triton_ops.softmax(layout, 16)(scores, scale=32**-0.5, is_causal=True)
  >>> weights.shape, triton_ops.matmul(layout, 16, "dsd")(weights, q).shape
  ((3, 20, 16, 16), (3, 2, 64, 32))
"""

from jflash.compat._blocksparse import matmul, pack, softmax, unpack
from jflash.compat._dense import attention

__all__ = ["attention", "matmul", "pack", "softmax", "unpack"]
