"""For `flax.linen`: `attention_fn` for Flax's own layer, and a layer with all of jflash's options.

Examples:
  >>> import jax, jflash
  >>> layer = jflash.nn.linen.MultiHeadAttention(num_heads=4, num_kv_heads=2, is_causal=True)
  >>> x, ids = jax.numpy.ones((1, 6, 32)), jax.numpy.array([[0, 0, 0, 1, 1, -1]])
  >>> layer.apply(layer.init(jax.random.key(0), x), x, segment_ids=ids).shape
  (1, 6, 32)
"""

from jflash.nn._flax import attention_fn
from jflash.nn._linen import MultiHeadAttention

__all__ = ["MultiHeadAttention", "attention_fn"]
