"""Rotary embeddings. They come before the cache, so that a step rotates only its own tokens."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflash import _checks
from jflash._cache import trees
from jflash._cache.kv_cache import KVCache
from jflash.nn._options import Keywords
from jflash.nn._signatures import Rotary


def rotated(
    rotary: Rotary,
    query: jax.Array,
    key: jax.Array,
    input_positions: Any,
    start: KVCache | jax.Array | int | None,
    options: Keywords,
) -> tuple[jax.Array, jax.Array]:
    """`start` is a `KVCache`, the index of the layer's own cache, or None without a cache."""
    if not callable(rotary):
        raise TypeError(f"rotary must be a function of (x, positions), got {_checks.brief(rotary)}")
    mask = options.get("mask")
    if input_positions is not None:
        of_queries = of_keys = _checks.array_of(
            "input_positions", input_positions, "an array of numbers", jnp.integer, jnp.floating
        )
    elif isinstance(start, KVCache):
        of_queries = of_keys = start.positions(query.shape[:-2], mask)
    elif start is not None:
        of_queries = of_keys = _from(start, query, mask)
    elif trees.parents_in(mask) is not None and query.shape[-3] != key.shape[-3]:
        raise ValueError("without a cache, rotary needs a query for each key of a tree of drafts")
    else:
        of_queries = _from(options.get("query_offset", 0), query, mask)
        of_keys = _from(0, key, mask)
    return _at(rotary, query, of_queries), _at(rotary, key, of_keys)


def _from(start: Any, x: jax.Array, mask: object) -> jax.Array:
    batch = x.shape[:-3]
    start = jnp.asarray(start)
    if start.shape != (*batch, 1):
        _checks.check_per_row("query_offset or cache_index", start, batch)
    start = start.reshape(*batch, 1) if start.ndim else start
    return start + trees.depths(mask, batch, x.shape[-3])


def _at(rotary: Rotary, x: jax.Array, positions: Any) -> jax.Array:
    *batch, T, _, _ = x.shape
    if np.shape(positions)[-1:] != (T,):
        raise ValueError(f"input_positions must be [..., {T}], got shape {np.shape(positions)}")
    _checks.check_broadcasts("input_positions", np.shape(positions), tuple(batch), (T,))
    positions = positions if batch else positions.reshape(T)
    result = rotary(x, jnp.broadcast_to(positions, (*batch, T)))
    if np.shape(result) != x.shape:
        raise ValueError(f"rotary must keep its input's shape, {x.shape}, got {np.shape(result)}")
    return result.astype(x.dtype)
