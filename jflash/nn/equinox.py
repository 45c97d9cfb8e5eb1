"""For Equinox: a layer with the leaves of `eqx.nn.MultiheadAttention`, and jflash's options.

Examples:
  >>> import jax, jflash
  >>> layer = jflash.nn.equinox.MultiheadAttention(4, 32, is_causal=True, key=jax.random.key(0))
  >>> x = jax.numpy.ones((6, 32))
  >>> layer(x, x, x, segment_ids=jax.numpy.array([0, 0, 0, 1, 1, -1])).shape
  (6, 32)
"""

from jflash.nn._equinox import MultiheadAttention

__all__ = ["MultiheadAttention"]
