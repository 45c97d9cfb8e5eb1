"""For `flax.nnx`: `attention_fn` for Flax's own layer, and a layer with all of jflash's options.

Examples:
  >>> import jax, jflash
  >>> from flax import nnx
  >>> layer = jflash.nn.nnx.MultiHeadAttention(4, 32, is_causal=True, rngs=nnx.Rngs(0))
  >>> x, ids = jax.numpy.ones((1, 6, 32)), jax.numpy.array([[0, 0, 0, 1, 1, -1]])
  >>> layer(x, segment_ids=ids, decode=False).shape
  (1, 6, 32)
"""

from jflash.nn._flax import attention_fn
from jflash.nn._nnx import MultiHeadAttention

__all__ = ["MultiHeadAttention", "attention_fn"]
