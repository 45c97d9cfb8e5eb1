"""The layer for `flax.linen`."""

import functools
from collections.abc import Callable
from typing import Any, Unpack, overload

import jax
from jax.typing import ArrayLike

from jflash._api.flax_caller import needed_for_dropout
from jflash._api.options import Floats, Implementation, MaskLike, ScoreMod, WindowSize
from jflash._cache.kv_cache import KVCache
from jflash._checks import Integers
from jflash.nn import _flax, _options, _paged, _rotary
from jflash.nn._cache import Cache, with_defaults
from jflash.nn._options import Keywords
from jflash.nn._signatures import LinenCall, LinenCallOptions, Rotary

with _options.needing("flax", "flax"):
    import flax.linen as nn


class MultiHeadAttention(nn.MultiHeadAttention):
    """`flax.linen.MultiHeadAttention` on jflash, with the same arguments, parameters and cache.

    It also takes the options of `jflash.attention` by keyword, here or in a call. Two masks join by
    "and", and any other option of a call replaces the layer's. None is no option.

    With `decode=True` a call may bring any number of tokens, which are causal unless
    `is_causal=False` or the mask is `Causal() | ...`. Segment ids, layouts, masks and a bias may
    then cover the whole cache. A call with lengths gives each row its own position in the cache.

    A call with `cache=`, a `jflash.KVCache` that has been extended, uses that in place of the
    layer's own, and returns the output and the new cache. `layer=` is this layer's number in it.
    The input is then [tokens, features] or [sequences, T, features], and causal by the same rule.

    Attributes:
      num_kv_heads: How many heads the keys and values have. It divides `num_heads`, its default.
      attention_fn: Gets the projections, Flax's arguments, the options and any `input_positions`.
        It should end in `jflash.nn.linen.attention_fn`.
      rotary: A function from queries or keys [..., T, heads, H] and positions [..., T] to the
        rotated array. It runs before the cache is written. The positions are `input_positions`, or
        else follow the cache, with the drafts of a `masks.Tree` at their depths.
    """

    attention_fn: Callable[..., jax.Array] = _flax.attention_fn
    num_kv_heads: int | None = None
    bias: Floats | None = None
    mask: MaskLike | None = None
    scale: ArrayLike | None = None
    is_causal: bool | None = None
    local_window_size: WindowSize | None = None
    query_seq_lengths: Integers | None = None
    key_value_seq_lengths: Integers | None = None
    implementation: Implementation | None = None
    segment_ids: Integers | None = None
    query_offset: Integers | None = None
    batch_offset: ArrayLike | None = None
    head_offset: ArrayLike | None = None
    logits_soft_cap: float | None = None
    alibi_slopes: Floats | None = None
    sinks: Floats | None = None
    score_mod: ScoreMod | None = None
    reproducible: bool | None = None
    forward_mode: bool | None = None
    batch_invariant: bool | None = None
    rotary: Rotary | None = None

    @overload
    def __call__(
        self,
        inputs_q: ArrayLike,
        inputs_k: ArrayLike | None = ...,
        inputs_v: ArrayLike | None = ...,
        *,
        cache: None = ...,
        **keywords: Unpack[LinenCall],
    ) -> jax.Array: ...

    @overload
    def __call__(
        self,
        inputs_q: ArrayLike,
        inputs_k: ArrayLike | None = ...,
        inputs_v: ArrayLike | None = ...,
        *,
        cache: KVCache,
        **keywords: Unpack[LinenCall],
    ) -> tuple[jax.Array, KVCache]: ...

    @nn.compact
    def __call__(
        self,
        inputs_q: ArrayLike,
        inputs_k: ArrayLike | None = None,
        inputs_v: ArrayLike | None = None,
        *,
        inputs_kv: ArrayLike | None = None,
        mask: MaskLike | None = None,
        deterministic: bool | None = None,
        dropout_rng: jax.Array | None = None,
        sow_weights: bool = False,
        input_positions: Floats | None = None,
        cache: KVCache | None = None,
        layer: Integers | None = None,
        **keywords: Unpack[LinenCallOptions],
    ) -> jax.Array | tuple[jax.Array, KVCache]:
        """Takes Flax's arguments, and then options. `mask` may be one of `jflash.masks` too."""
        function, bound = _flax.unbound(self.attention_fn)
        _paged.check(cache, layer, isinstance(function, _flax.AttentionFn))
        own = _options.given({name: getattr(self, name) for name in _options.NAMES})
        options = _options.joined(bound, own, _options.given({**keywords, "mask": mask}))
        is_additive = options.pop(_options.IS_ADDITIVE, None)
        if inputs_kv is not None:
            if inputs_k is not None or inputs_v is not None:
                raise ValueError("inputs_kv cannot be given with inputs_k or inputs_v")
            inputs_k = inputs_kv
        inputs = _flax.three_inputs(inputs_q, inputs_k, inputs_v)
        query, key, value = _project(self, *inputs)
        decode = self.decode and cache is None
        if self.rotary is not None:
            start = self.get_variable("cache", "cache_index", 0) if decode else cache
            query, key = _rotary.rotated(self.rotary, query, key, input_positions, start, options)
            input_positions = None
        if decode:
            key, value, options = _through_cache(self, query, key, value, options)
        passed = _taken_by(function, self, _flax_keywords(self, deterministic, dropout_rng))
        passed |= {"module": self} if sow_weights else {}
        if cache is None:
            passed |= _flax.keywords_for(function, options, input_positions)
            mixed = function(query, key, value, **passed)
        else:
            options = _flax.for_pages(function, options, passed)
            projections = _options.in_one_dtype(query, key, value, dtype=self.dtype)
            mixed, cache = _paged.step(cache, layer, projections, options)
        out = _dense(self)(
            self.out_features or inputs[0].shape[-1],
            axis=(-2, -1),
            kernel_init=self.out_kernel_init or self.kernel_init,
            bias_init=self.out_bias_init or self.bias_init,
            dot_general=self.out_dot_general,
            dot_general_cls=self.out_dot_general_cls,
            name="out",
        )(mixed)
        out = _options.unless_additive(out, is_additive)
        return out if cache is None else (out, cache)


def _dense(layer: MultiHeadAttention) -> Callable[..., nn.DenseGeneral]:
    shared = "dtype", "param_dtype", "kernel_init", "bias_init", "use_bias", "precision"
    return functools.partial(nn.DenseGeneral, **{name: getattr(layer, name) for name in shared})


def _project(layer: MultiHeadAttention, *inputs: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    N = layer.num_heads
    width = layer.qkv_features or inputs[0].shape[-1]
    if width % N:
        raise ValueError(f"num_heads must divide qkv_features, {width}, got {N}")
    K = _options.key_value_heads(N, layer.num_kv_heads)
    product = {"dot_general": layer.qkv_dot_general, "dot_general_cls": layer.qkv_dot_general_cls}
    query, key, value = (
        _dense(layer)((heads, width // N), **product, name=name)(x)
        for name, heads, x in zip(("query", "key", "value"), (N, K, K), inputs, strict=True)
    )
    if layer.normalize_qk:
        norm = functools.partial(
            nn.LayerNorm, use_bias=False, dtype=layer.dtype, param_dtype=layer.param_dtype
        )
        query, key = norm(name="query_ln")(query), norm(name="key_ln")(key)
    return query, key, value


def _through_cache(
    layer: MultiHeadAttention, query: jax.Array, key: jax.Array, value: jax.Array, options: Keywords
) -> tuple[jax.Array, jax.Array, Keywords]:
    """A call that finds no cache makes one of its own length, which `init` leaves empty."""
    if not layer.has_variable("cache", "cached_key"):
        for name, empty in Cache.like(key, value)._asdict().items():
            layer.variable("cache", name, lambda x: x, empty)
        if layer.is_initializing():
            return key, value, with_defaults(options)
    held = Cache(*(layer.get_variable("cache", name) for name in Cache._fields))
    cache, options = held.step(query, key, value, options)
    for name, x in cache._asdict().items():
        layer.put_variable("cache", name, x)
    return cache.cached_key, cache.cached_value, options


def _taken_by(
    function: Callable[..., Any], layer: MultiHeadAttention, keywords: Keywords
) -> Keywords:
    needed = needed_for_dropout(layer, keywords["deterministic"])
    _flax.check_takes(function, needed, "the layer's dropout")
    if keywords["deterministic"] and not _flax.takes(function, "deterministic"):
        keywords = keywords | {"dropout_rate": 0.0}
    return {name: x for name, x in keywords.items() if _flax.takes(function, name)}


def _flax_keywords(
    layer: MultiHeadAttention, deterministic: bool | None, dropout_rng: jax.Array | None
) -> Keywords:
    """What Flax's layer gives its `attention_fn`, if that takes it."""
    if layer.dropout_rate:
        deterministic = nn.merge_param("deterministic", layer.deterministic, deterministic)
    else:
        deterministic = True
    if dropout_rng is None and not deterministic:
        dropout_rng = layer.make_rng("dropout")
    fields = "dropout_rate", "broadcast_dropout", "dtype", "precision", "force_fp32_for_softmax"
    keywords = {name: getattr(layer, name) for name in fields}
    keywords |= {"deterministic": deterministic, "dropout_rng": dropout_rng}
    for name in ("qk_attn_weights_einsum", "attn_weights_value_einsum"):
        make = getattr(layer, f"{name}_cls")
        keywords[name] = make and make()
    return keywords
