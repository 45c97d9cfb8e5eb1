"""Flax's rotary embeddings for nnx, as a layer's `rotary` function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jflash.nn import _flax
from jflash.nn._signatures import Rotary


def split(function: Callable[..., Any], rotary: Any) -> tuple[Any, Rotary | None]:
    """A layer's function to attend by, and that to rotate by. Older Flax has no RoPE."""
    with_rope = getattr(nnx, "dot_product_attention_with_rope", None)
    if not isinstance(function, functools.partial) or function.func is not with_rope:
        is_flaxs = isinstance(rotary, getattr(nnx, "RoPE", ()))
        return function, functools.partial(_rotated, rotary) if is_flaxs else rotary
    keywords = dict(function.keywords)
    if "rope" not in keywords:
        raise TypeError("attention_fn needs a rope: bind one with functools.partial")
    if rotary is not None:
        raise ValueError("rotary cannot be given with an attention_fn that rotates too")
    rope = keywords.pop("rope")
    return functools.partial(_flax.attention_fn, **keywords), functools.partial(_rotated, rope)


def _rotated(rope: Any, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Flax's takes one head, and one row of positions."""
    of_row = jax.vmap(rope, (1, None), 1)
    return jnp.vectorize(of_row, signature="(t,n,h),(t)->(t,n,h)")(x, positions)
