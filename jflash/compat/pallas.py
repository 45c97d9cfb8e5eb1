"""The ragged paged attention of `jax.experimental.pallas.ops.tpu`, for any device.

Examples:
  >>> import jax.numpy as jnp
  >>> from jflash.compat.pallas import ragged_paged_attention
  >>> q, kv_pages = jnp.ones((12, 8, 64)), jnp.ones((10, 16, 4, 64))
  >>> kv_lens, page_indices = jnp.array([40, 9, 0]), jnp.array([[7, 2, 5], [3, 0, 0], [0, 0, 0]])
  >>> cu_q_lens, num_seqs = jnp.array([0, 1, 10, 0]), jnp.array([2])
  >>> ragged_paged_attention(q, kv_pages, kv_lens, page_indices, cu_q_lens, num_seqs).shape
  (12, 8, 64)
"""

from jflash.compat._ragged_paged import ragged_paged_attention

__all__ = ["ragged_paged_attention"]
