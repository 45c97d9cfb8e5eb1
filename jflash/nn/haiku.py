"""For Haiku: a layer with the parameters of `hk.MultiHeadAttention`, and all of jflash's options.

Examples:
  >>> import haiku as hk, jax, jflash
  >>> @hk.transform
  ... def model(x):
  ...     w_init = hk.initializers.VarianceScaling()
  ...     return jflash.nn.haiku.MultiHeadAttention(4, 8, w_init=w_init, is_causal=True)(x, x, x)
  >>> x = jax.numpy.ones((1, 6, 32))
  >>> model.apply(model.init(jax.random.key(0), x), None, x).shape
  (1, 6, 32)
"""

from jflash.nn._haiku import MultiHeadAttention

__all__ = ["MultiHeadAttention"]
