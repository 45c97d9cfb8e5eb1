"""The layer for Haiku."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jflash import _checks
from jflash._attention import attention
from jflash.nn import _options
from jflash.nn._cache import Cache
from jflash.nn._options import FLAX_HAS, Options

with _options.needing("dm-haiku", "haiku"):
    import haiku as hk


class MultiHeadAttention(hk.MultiHeadAttention):
    """`hk.MultiHeadAttention` on jflash, with the same arguments and parameters.

    It also takes the options of `jflash.attention` by keyword, here or in a call. Two masks join by
    "and", and any other option of a call replaces the layer's. None is no option. Dropout's key is
    `hk.next_rng_key()` unless a `dropout_key` is given.

    Args:
      num_kv_heads: How many heads the keys and values have. It divides `num_heads`, its default.
      decode: Whether to keep a cache of keys and values, under `hk.transform_with_state`. `init`
        makes it as long as its input. A call may then bring any number of tokens, which are causal
        unless `is_causal=False`. Segment ids, layouts, masks and a bias may cover the whole cache.
      attention_fn: Gets the projections, the options and any `input_positions`. To add rotary
        embeddings, give a function that ends in `jflash.attention`.
    """

    def __init__(
        self,
        num_heads: int,
        key_size: int,
        w_init_scale: float | None = None,
        *,
        w_init: Any = None,
        with_bias: bool = True,
        b_init: Any = None,
        value_size: int | None = None,
        model_size: int | None = None,
        name: str | None = None,
        num_kv_heads: int | None = None,
        decode: bool = False,
        attention_fn: Callable[..., Any] = attention,
        **options: Any,
    ) -> None:
        super().__init__(
            num_heads,
            key_size,
            w_init_scale,
            w_init=w_init,
            with_bias=with_bias,
            b_init=b_init,
            value_size=value_size,
            model_size=model_size,
            name=name,
        )
        self.num_kv_heads = _options.key_value_heads(num_heads, num_kv_heads)
        self.decode, self.attention_fn = _checks.flag("decode", decode), attention_fn
        self._options = _options.given(options, also=FLAX_HAS)

    def __call__(
        self,
        query: Any,
        key: Any,
        value: Any,
        mask: Any = None,
        *,
        deterministic: bool = False,
        input_positions: jax.Array | None = None,
        **options: Any,
    ) -> jax.Array:
        """Takes Haiku's arguments, and then options. `deterministic=True` turns dropout off."""
        later = _options.given(options | {"mask": mask}, also=FLAX_HAS)
        options = _options.joined(self._options, later)
        if _checks.flag("deterministic", deterministic):
            options.pop("dropout_rate", None)
        if options.get("dropout_rate") and "dropout_key" not in options:
            options["dropout_key"] = hk.next_rng_key()

        linear = functools.partial(
            hk.Linear, w_init=self.w_init, with_bias=self.with_bias, b_init=self.b_init
        )
        batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))

        def project(name: str, x: Any, heads: int, size: int) -> jax.Array:
            x = linear(heads * size, name=name)(x)
            if x.shape[:-2] != batch:
                x = jnp.broadcast_to(x, batch + x.shape[-2:])
            return x.reshape(*x.shape[:-1], heads, size)

        query, key, value = _options.in_one_dtype(
            project("query", query, self.num_heads, self.key_size),
            project("key", key, self.num_kv_heads, self.key_size),
            project("value", value, self.num_kv_heads, self.value_size),
        )
        if self.decode:
            query, key, value, options = _through_cache(query, key, value, options)
        mixed = self.attention_fn(
            query, key, value, **options, **_options.positions(input_positions)
        )
        mixed = mixed.reshape(*mixed.shape[:-2], self.num_heads * self.value_size)
        return linear(self.model_size)(mixed)


def _through_cache(
    query: jax.Array, key: jax.Array, value: jax.Array, options: Options
) -> tuple[jax.Array, jax.Array, jax.Array, Options]:
    if hk.running_init():
        for name, empty in Cache.like(key, value)._asdict().items():
            hk.set_state(name, empty)
        return query, key, value, options
    cache, query, options = Cache(*map(hk.get_state, Cache._fields)).step(
        query, key, value, options
    )
    for name, x in cache._asdict().items():
        hk.set_state(name, x)
    return query, cache.cached_key, cache.cached_value, options
