"""Flax's rotary `attention_fn` for nnx, of which jflash's layer keeps only the rotation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jflash import _checks
from jflash.nn import _flax


def split(function: Callable[..., Any]) -> tuple[Any, Any]:
    """The function to attend by, and the `nnx.RoPE` or None. Older Flax has no such function."""
    rotary = getattr(nnx, "dot_product_attention_with_rope", None)
    if not isinstance(function, functools.partial) or function.func is not rotary:
        return function, None
    keywords = dict(function.keywords)
    if "rope" not in keywords:
        raise TypeError("attention_fn needs a rope: bind one with functools.partial")
    rope = keywords.pop("rope")
    return functools.partial(_flax.attention_fn, **keywords), rope


def rotated(rope: Any, x: jax.Array, start: Any, positions: Any) -> jax.Array:
    """[..., T, heads, H] at `positions`, or else from `start` on."""
    batch = x.shape[:-3]
    T = x.shape[-3]
    if positions is None:
        start = jnp.asarray(start)
        start = start.reshape(*batch, 1) if start.ndim else start
        positions = start + jnp.arange(T).reshape(*[1] * (start.ndim - 1), T)
    if np.shape(positions)[-1:] != (T,):
        raise ValueError(f"input_positions must be [..., {T}], got shape {np.shape(positions)}")
    _checks.check_broadcasts("input_positions", np.shape(positions), batch, (T,))
    # Flax's takes one row of positions.
    of_row = jax.vmap(rope, (1, None), 1)
    return jnp.vectorize(of_row, signature="(t,n,h),(t)->(t,n,h)")(x, positions).astype(x.dtype)
