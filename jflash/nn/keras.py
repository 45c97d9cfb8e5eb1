"""For Keras 3 on JAX: a layer with the weights of Keras's `MultiHeadAttention`, and the options.

Importing this module lets `keras.saving.load_model` open the models that hold the layer.

Examples:
  >>> import jflash, numpy as np
  >>> layer = jflash.nn.keras.MultiHeadAttention(4, 8, dropout=0.1, logits_soft_cap=50.0)
  >>> x = np.ones((1, 6, 32), np.float32)
  >>> layer(x, x, use_causal_mask=True, training=True).shape
  (1, 6, 32)
"""

from jflash.nn._keras import MultiHeadAttention

__all__ = ["MultiHeadAttention"]
