"""What Keras and Equinox give a query that their masks leave with no key: the mean of the values.

Keras's masks make such a query of every padded token, and later layers may read its output. So a
model keeps its predictions only if jflash's layer gives the same.
"""

import jax
import jax.numpy as jnp

from jflash._api.attention import attention
from jflash._jax.debugging import checked, unchecked
from jflash.nn._options import Keywords

#: These say how attention is computed, and not what it is.
_OF_KERNELS = {"implementation", "precision", "reproducible", "batch_invariant", "forward_mode"}


def are_neutral(options: Keywords) -> bool:
    """Whether a call with these options is still one that the framework's own layer can make."""
    return all(name in _OF_KERNELS or x is False for name, x in options.items())


def attention_or_mean(
    query: jax.Array, key: jax.Array, value: jax.Array, options: Keywords
) -> jax.Array:
    """`attention`, for as many key/value heads as query heads."""
    with unchecked():  # An empty row's lse would trip `jax.debug_infs`.
        out, lse = attention(query, key, value, return_residual=True, **options)
        if value.size:
            out = jnp.where(jnp.isneginf(lse)[..., None], value.mean(-3, keepdims=True), out)
    return checked(out, "jflash's attention")
