"""The layer for Haiku."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np

from jflash import _checks, _masks
from jflash._api.attention import attention
from jflash._api.options import Floats, MaskLike
from jflash._cache.kv_cache import KVCache
from jflash._checks import Integers
from jflash.nn import _options, _paged, _rotary
from jflash.nn._cache import Cache, with_defaults
from jflash.nn._options import FLAX_HAS, Keywords
from jflash.nn._signatures import HaikuCall, HaikuCallOptions, HaikuOptions, Rotary

with _options.needing("dm-haiku", "haiku"):
    import haiku as hk


class MultiHeadAttention(hk.MultiHeadAttention):
    """`hk.MultiHeadAttention` on jflash, with the same arguments and parameters.

    It also takes the options of `jflash.attention` by keyword, here or in a call. Two masks join by
    "and", and any other option of a call replaces the layer's. None is no option. Dropout's key is
    `hk.next_rng_key()` unless a `dropout_key` is given.

    A call with `cache=`, a `jflash.KVCache` that has been extended, uses that in place of the
    layer's own, and returns the output and the new cache. `layer=` is this layer's number in it.
    The input is then [tokens, features] or [sequences, T, features], and causal as with `decode`.

    Args:
      num_kv_heads: How many heads the keys and values have. It divides `num_heads`, its default.
      decode: Whether to keep a cache of keys and values, under `hk.transform_with_state`. `init`
        makes it as long as its input. A call may then bring any number of tokens, which are causal
        unless `is_causal=False` or the mask is `Causal() | ...`. Segment ids, layouts, masks and a
        bias may cover the whole cache. A call with lengths gives each row its own position there.
      attention_fn: Gets the projections, the options and any `input_positions`. It should end in
        `jflash.attention`.
      rotary: A function from queries or keys [..., T, heads, H] and positions [..., T] to the
        rotated array. It runs before the cache is written. The positions are `input_positions`, or
        else follow the cache, with the drafts of a `masks.Tree` at their depths.
    """

    def __init__(
        self,
        num_heads: int,
        key_size: int,
        w_init_scale: float | None = None,
        *,
        w_init: hk.initializers.Initializer | None = None,
        with_bias: bool = True,
        b_init: hk.initializers.Initializer | None = None,
        value_size: int | None = None,
        model_size: int | None = None,
        name: str | None = None,
        num_kv_heads: int | None = None,
        decode: bool = False,
        attention_fn: Callable[..., Any] = attention,
        rotary: Rotary | None = None,
        **options: Unpack[HaikuOptions],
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
        self.decode = _checks.flag("decode", decode)
        self.attention_fn = attention_fn
        self.rotary = rotary
        self._options = _options.given(options, also=FLAX_HAS)

    @overload
    def __call__(
        self,
        query: jax.Array | np.ndarray,
        key: jax.Array | np.ndarray,
        value: jax.Array | np.ndarray,
        mask: MaskLike | None = ...,
        *,
        cache: None = ...,
        **keywords: Unpack[HaikuCall],
    ) -> jax.Array: ...

    @overload
    def __call__(
        self,
        query: jax.Array | np.ndarray,
        key: jax.Array | np.ndarray,
        value: jax.Array | np.ndarray,
        mask: MaskLike | None = ...,
        *,
        cache: KVCache,
        **keywords: Unpack[HaikuCall],
    ) -> tuple[jax.Array, KVCache]: ...

    def __call__(
        self,
        query: jax.Array | np.ndarray,
        key: jax.Array | np.ndarray,
        value: jax.Array | np.ndarray,
        mask: MaskLike | None = None,
        *,
        deterministic: bool = False,
        input_positions: Floats | None = None,
        cache: KVCache | None = None,
        layer: Integers | None = None,
        **keywords: Unpack[HaikuCallOptions],
    ) -> jax.Array | tuple[jax.Array, KVCache]:
        """Takes Haiku's arguments, and then options. `deterministic=True` turns dropout off."""
        batch = jnp.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))
        function, bound = _options.peeled(self.attention_fn, also=FLAX_HAS)
        _paged.check(cache, layer, function is attention)
        later = _options.given({**keywords, "mask": mask}, also=FLAX_HAS)
        for each in (bound, self._options, later):
            _check_rank(each.get("mask"), batch)
        options = _options.joined(bound, self._options, later)
        is_additive = options.pop(_options.IS_ADDITIVE, None)
        if _checks.flag("deterministic", deterministic):
            options.pop("dropout_rate", None)
        if options.get("dropout_rate") and "dropout_key" not in options:
            options["dropout_key"] = hk.next_rng_key()

        def project(name: str, x: Any, size: int) -> jax.Array:
            x = self._linear_projection(x, size, name)
            heads = _heads(self, name)
            if x.shape[-2] != heads:
                raise ValueError(
                    f"_linear_projection must give the {name} {heads} heads, as num_heads and "
                    f"num_kv_heads say, got shape {x.shape}"
                )
            return x if x.shape[:-3] == batch else jnp.broadcast_to(x, batch + x.shape[-3:])

        with _policy_of_haikus_layer(self) as cast_to_output:
            q, k, v = _options.in_one_dtype(
                project("query", query, self.key_size),
                project("key", key, self.key_size),
                project("value", value, self.value_size),
            )
            decode = self.decode and cache is None
            if self.rotary is not None:
                start = _cache_index() if decode else cache
                q, k = _rotary.rotated(self.rotary, q, k, input_positions, start, options)
                input_positions = None
            if decode:
                k, v, options = _through_cache(q, k, v, options)
            if cache is None:
                mixed = function(q, k, v, **options, **_options.positions(input_positions))
            else:
                mixed, cache = _paged.step(cache, layer, (q, k, v), options)
            mixed = mixed.reshape(*mixed.shape[:-2], mixed.shape[-2] * mixed.shape[-1])
            out = cast_to_output(_linear(self, self.model_size)(mixed))
        out = _options.unless_additive(out, is_additive)
        return out if cache is None else (out, cache)

    @hk.transparent
    def _linear_projection(self, x: Any, head_size: int, name: str | None = None) -> jax.Array:
        """Haiku's, with `num_kv_heads` heads for the key and the value."""
        heads = _heads(self, name)
        return _linear(self, heads * head_size, name)(x).reshape(*x.shape[:-1], heads, head_size)


def _heads(layer: MultiHeadAttention, name: str | None) -> int:
    return layer.num_kv_heads if name in ("key", "value") else layer.num_heads


def _linear(layer: MultiHeadAttention, size: int, name: str | None = None) -> hk.Linear:
    return hk.Linear(size, layer.with_bias, layer.w_init, layer.b_init, name)


def _check_rank(mask: Any, batch: tuple[int, ...]) -> None:
    """Haiku wants all axes. Fewer are taken here, unless one of them could be the batch's."""
    arrays = _masks.arrays_in(_masks.as_mask("mask", mask)) if batch and mask is not None else ()
    for shape in (x.shape for x in arrays):
        has_leading_axis = any(size != 1 for size in shape[:-2])
        may_be_of_keys = shape[:-1] == batch and batch != (1,)
        if len(shape) < len(batch) + 3 and (has_leading_axis or may_be_of_keys):
            raise ValueError(
                f"mask must have {len(batch) + 3} axes, [..., heads, queries, keys], where any may "
                f"have size 1, got shape {shape}. Give [batch, queries, keys] as mask[:, None]"
            )


@contextlib.contextmanager
def _policy_of_haikus_layer(layer: MultiHeadAttention) -> Iterator[Callable[[Any], Any]]:
    """Applies one that was set for the layer that this replaces, and yields its cast of the output.

    Haiku looks policies up by exact class.
    """
    policies = hk.mixed_precision
    policy = policies.get_policy(hk.MultiHeadAttention)
    if policy is None or type(layer) is not MultiHeadAttention or policies.get_policy(type(layer)):
        yield lambda x: x
        return
    inner = policies.get_policy(hk.Linear) or policy.with_output_dtype(policy.compute_dtype)
    with policies.push_policy(hk.Linear, inner):
        yield policy.cast_to_output


def _cache_index() -> jax.Array | int:
    return 0 if hk.running_init() else hk.get_state("cache_index")


def _through_cache(
    query: jax.Array, key: jax.Array, value: jax.Array, options: Keywords
) -> tuple[jax.Array, jax.Array, Keywords]:
    if hk.running_init():
        for name, empty in Cache.like(key, value)._asdict().items():
            hk.set_state(name, empty)
        return key, value, with_defaults(options)
    cache, options = Cache(*map(hk.get_state, Cache._fields)).step(query, key, value, options)
    for name, x in cache._asdict().items():
        hk.set_state(name, x)
    return cache.cached_key, cache.cached_value, options
