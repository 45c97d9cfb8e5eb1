"""The layer for `flax.nnx`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jflash import _checks
from jflash._api.options import Floats, MaskLike
from jflash._api.term_options import parse_score_mod
from jflash._cache.kv_cache import KVCache
from jflash._checks import Integers
from jflash.nn import _flax, _options, _paged, _rotary
from jflash.nn._cache import Cache
from jflash.nn._options import Keywords
from jflash.nn._signatures import NnxArguments, NnxCall, NnxCallOptions, Rotary

with _options.needing("flax", "flax"):
    from flax import nnx

    from jflash._api import nnx_captures
    from jflash.nn import _nnx_rope


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention` on jflash, with the same arguments, parameters and cache.

    It also takes the options of `jflash.attention` by keyword, here or in a call. Two masks join by
    "and", and any other option of a call replaces the layer's. None is no option. The layer's
    options are attributes, so those with arrays are its variables. An `nnx.Param` is learned.

    With `decode=True` a call may bring any number of tokens, which are causal unless
    `is_causal=False` or the mask is `Causal() | ...`. Segment ids, layouts, masks and a bias may
    then cover the whole cache. A call with lengths gives each row its own position in the cache.

    A call with `cache=`, a `jflash.KVCache` that has been extended, uses that in place of the
    layer's own, and returns the output and the new cache. `layer=` is this layer's number in it.
    The input is then [tokens, features] or [sequences, T, features], and causal by the same rule.

    Args:
      rotary: A function from queries or keys [..., T, heads, H] and positions [..., T] to the
        rotated array. It runs before the cache is written. The positions are `input_positions`, or
        else follow the cache, with the drafts of a `masks.Tree` at their depths. An `nnx.RoPE`
        serves too.
      attention_fn: Gets the projections, Flax's arguments, the options and any `input_positions`.
        It should end in `jflash.nn.nnx.attention_fn`. Of Flax's `dot_product_attention_with_rope`,
        the layer takes only the rotation, as its `rotary`.
    """

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        in_kv_features: int | None = None,
        *,
        rngs: nnx.Rngs,
        attention_fn: Callable[..., Any] = _flax.attention_fn,
        rotary: Rotary | None = None,
        **keywords: Unpack[NnxArguments],
    ) -> None:
        of_flax: Keywords = dict(keywords)
        options = {name: of_flax.pop(name) for name in _options.NAMES if name in of_flax}
        sizes = num_heads, in_features, qkv_features, out_features, num_kv_heads, in_kv_features
        super().__init__(*sizes, rngs=rngs, attention_fn=attention_fn, **of_flax)
        if rotary is not None:
            self.rotary = rotary
        for name, x in options.items():
            if isinstance(x, list):  # nnx takes no list as a static attribute.
                x = tuple(x) if name == "local_window_size" else np.asarray(x)
            setattr(self, name, _as_attribute(x))

    @overload
    def __call__(
        self,
        inputs_q: ArrayLike,
        inputs_k: ArrayLike | None = ...,
        inputs_v: ArrayLike | None = ...,
        *,
        cache: None = ...,
        **keywords: Unpack[NnxCall],
    ) -> jax.Array: ...

    @overload
    def __call__(
        self,
        inputs_q: ArrayLike,
        inputs_k: ArrayLike | None = ...,
        inputs_v: ArrayLike | None = ...,
        *,
        cache: KVCache,
        **keywords: Unpack[NnxCall],
    ) -> tuple[jax.Array, KVCache]: ...

    def __call__(
        self,
        inputs_q: ArrayLike,
        inputs_k: ArrayLike | None = None,
        inputs_v: ArrayLike | None = None,
        *,
        mask: MaskLike | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool | None = None,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        input_positions: Floats | None = None,
        cache: KVCache | None = None,
        layer: Integers | None = None,
        **keywords: Unpack[NnxCallOptions],
    ) -> jax.Array | tuple[jax.Array, KVCache]:
        """Takes Flax's arguments, and then options. `mask` may be one of `jflash.masks` too."""
        rotary = getattr(self, "rotary", None)
        function, rotary = _nnx_rope.split(self.attention_fn, rotary)
        function, bound = _flax.unbound(function)
        _paged.check(cache, layer, isinstance(function, _flax.AttentionFn))
        own = _values({name: getattr(self, name, None) for name in _options.NAMES})
        later = _values({**keywords, "mask": mask, "is_causal": is_causal})
        options = _options.joined(bound, own, later)
        inputs = _flax.three_inputs(inputs_q, inputs_k, inputs_v)
        query, key, value = self._project(inputs, qkv_sharding)
        is_additive = options.pop(_options.IS_ADDITIVE, None)
        decode = cache is None and self._setting("decode", decode)
        kept = (bound | own).get("score_mod")
        nnx_captures.check("score_mod", kept, self, lambda: parse_score_mod(kept, query.dtype))
        if rotary is not None:
            positions = jax.ShapeDtypeStruct(query.shape[:-2], jnp.int32)
            self._check_reads_no_parameter("rotary", rotary, (query, positions), {})
            start = self._cache().cache_index if decode else cache
            query, key = _rotary.rotated(rotary, query, key, input_positions, start, options)
            input_positions = None
        if decode:
            stepped, options = self._cache().step(query, key, value, options)
            self._keep(stepped)
            key, value, _ = stepped
        passed = self._flax_keywords(deterministic, rngs)
        passed["module"] = self if sow_weights else None
        if cache is None:
            passed |= _flax.keywords_for(function, options, input_positions)
            trial = passed | {"module": None}  # It must sow nothing.
            self._check_reads_no_parameter("attention_fn", function, (query, key, value), trial)
            mixed = function(query, key, value, **passed)
        else:
            options = _flax.for_pages(function, options, passed)
            projections = _options.in_one_dtype(query, key, value, dtype=self.dtype)
            mixed, cache = _paged.step(cache, layer, projections, options)
        out = _options.unless_additive(self.out(mixed, out_sharding=out_sharding), is_additive)
        return out if cache is None else (out, cache)

    def init_cache(self, input_shape: Sequence[int], dtype: DTypeLike | None = None) -> None:
        """Makes an empty cache for inputs of up to this shape, by default in the layer's dtype."""
        super().init_cache(input_shape, dtype or self.dtype or jnp.float32)

    def _project(self, inputs: Sequence[Any], sharding: Any) -> Sequence[jax.Array]:
        widths = self.in_features, self.in_kv_features, self.in_kv_features
        for letter, x, width in zip("qkv", inputs, widths, strict=True):
            if x.shape[-1] != width:
                raise ValueError(f"inputs_{letter} must have {width} features, got {x.shape}")
        pairs = zip((self.query, self.key, self.value), inputs, strict=True)
        query, key, value = (linear(x, out_sharding=sharding) for linear, x in pairs)
        if self.query_ln is not None and self.key_ln is not None:
            query, key = self.query_ln(query), self.key_ln(key)
        return query, key, value

    def _check_reads_no_parameter(
        self, name: str, function: Any, arrays: Sequence[Any], keywords: Keywords
    ) -> None:
        read = functools.partial(nnx_captures.read_by, function, arrays, keywords)
        nnx_captures.check(name, function, self, read)

    def _cache(self) -> Cache:
        if self.cached_key is None:
            raise ValueError("decode=True needs a cache: call init_cache first")
        return Cache(*(getattr(self, name)[...] for name in Cache._fields))

    def _keep(self, cache: Cache) -> None:
        for name, x in cache._asdict().items():
            if (variable := getattr(self, name)).shape == x.shape:
                variable[...] = x
            else:
                variable.set_value(x)

    def _setting(self, name: str, in_call: bool | None) -> bool:
        if (setting := getattr(self, name) if in_call is None else in_call) is None:
            raise ValueError(f"{name} must be True or False, in the layer or in the call")
        return setting

    def _flax_keywords(self, deterministic: bool | None, rngs: Any) -> Keywords:
        """What Flax's layer gives its `attention_fn`."""
        deterministic = not self.dropout_rate or self._setting("deterministic", deterministic)
        stream: Any = self.rngs if rngs is None else rngs
        if stream is None and not deterministic:
            raise ValueError("dropout needs rngs in the call, as the layer has kept none")
        if isinstance(stream, nnx.Rngs) and not deterministic:
            stream = stream.dropout
        fields = "dropout_rate", "broadcast_dropout", "dtype", "precision"
        return {name: getattr(self, name) for name in fields} | {
            "deterministic": deterministic,
            "dropout_rng": None if deterministic else stream(),
        }


def _as_attribute(option: Any) -> Any:
    leaves = jax.tree.leaves(option, is_leaf=lambda x: isinstance(x, nnx.Variable))
    if any(isinstance(x, nnx.Variable) for x in leaves):
        return nnx.data(option)
    # nnx cannot update an array inside a mask, but it can replace a variable's whole value.
    has_arrays = any(isinstance(x, _checks.ARRAY_TYPES) for x in leaves)
    return nnx.Variable(option) if has_arrays else option


def _values(options: Keywords) -> Keywords:
    return _options.given(
        {name: x.get_value() if isinstance(x, nnx.Variable) else x for name, x in options.items()}
    )
