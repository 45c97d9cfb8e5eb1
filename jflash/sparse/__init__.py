"""Block-sparse matrices and their operations, differentiable and under `jax.jit`.

Examples:
  >>> import jax.numpy as jnp
  >>> from jflash import sparse
  >>> weights = sparse.BSR.fromdense(jnp.eye(64), 16)
  >>> weights.nnz, sparse.bsr_dense_mm(weights, jnp.ones((8, 64, 10))).shape
  (4, (8, 64, 10))
"""

from jflash.sparse._attention import scaled_dot_product_attention
from jflash.sparse._bsr import BSR
from jflash.sparse._operations import bsr_dense_mm, bsr_softmax, sampled_addmm

__all__ = ["BSR", "bsr_dense_mm", "bsr_softmax", "sampled_addmm", "scaled_dot_product_attention"]
