"""Makes a device's results from those of the work that it was given."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jflash._api.call import Call

Move = Callable[[jax.Array], jax.Array]


def finished(
    results: Any,
    call: Call,
    axis_name: Hashable,
    of_tokens: Move = lambda x: x,
    of_heads: Move = lambda x: x,
) -> Any:
    """What `serve` returned for this call, with the largest logits of all devices.

    `of_tokens` brings the output and lse to the device that holds their queries, and `of_heads`
    gives the largest logits an entry for every head.
    """
    if not call.return_max_logits:
        return jax.tree.map(of_tokens, results)
    *by_token, largest = results
    largest = of_heads(lax.stop_gradient(largest))
    # An all-reduce may pass over NaN.
    is_nan = jnp.isnan(largest)
    both = jnp.stack([jnp.where(is_nan, 0, largest), is_nan.astype(largest.dtype)])
    largest, any_nan = lax.pmax(both, axis_name)
    return *map(of_tokens, by_token), jnp.where(any_nan > 0, jnp.nan, largest)
