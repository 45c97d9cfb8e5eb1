"""The keywords that the layers take, for editors and type checkers.

They are `jflash.attention`'s options. In a layer None is no option, so it may stand for any.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jflash._api.options import CommonOptions, Floats, MaskLike, RowOptions
from jflash._checks import Integers

Initializer = Callable[..., jax.Array]
#: From queries or keys [..., T, heads, H] and their positions [..., T] to the rotated array.
Rotary = Callable[[jax.Array, jax.Array], jax.Array]


class _LayerOptions(CommonOptions, RowOptions, total=False):
    query_offset: Integers | None
    reproducible: bool | None
    forward_mode: bool | None
    batch_invariant: bool | None


class AttentionFnOptions(_LayerOptions, total=False):
    is_causal: bool | None


class NnxCallOptions(_LayerOptions, total=False):
    bias: Floats | None


class LinenCallOptions(AttentionFnOptions, total=False):
    bias: Floats | None


class PlainCallOptions(LinenCallOptions, total=False):
    """For Keras and Equinox, which have their own dropout and no precision."""

    precision: lax.PrecisionLike


class PlainOptions(PlainCallOptions, total=False):
    mask: MaskLike | None


class HaikuCallOptions(PlainCallOptions, total=False):
    dropout_rate: float | None
    dropout_key: jax.Array | None


class LinenCall(LinenCallOptions, total=False):
    """All keywords of a call, apart from `cache`. The next two are the same for other layers."""

    inputs_kv: ArrayLike | None
    mask: MaskLike | None
    deterministic: bool | None
    dropout_rng: jax.Array | None
    sow_weights: bool
    input_positions: Floats | None
    layer: Integers | None


class NnxCall(LinenCallOptions, total=False):
    mask: MaskLike | None
    deterministic: bool | None
    rngs: Any
    sow_weights: bool
    decode: bool | None
    out_sharding: Any
    qkv_sharding: Any
    input_positions: Floats | None
    layer: Integers | None


class HaikuCall(HaikuCallOptions, total=False):
    deterministic: bool
    input_positions: Floats | None
    layer: Integers | None


class HaikuOptions(HaikuCallOptions, total=False):
    mask: MaskLike | None


class NnxArguments(LinenCallOptions, total=False):
    """The options, and then the keywords of Flax's own constructor."""

    mask: MaskLike | None

    dtype: DTypeLike | None
    param_dtype: DTypeLike
    broadcast_dropout: bool
    dropout_rate: float
    deterministic: bool | None
    precision: lax.PrecisionLike
    kernel_init: Initializer
    out_kernel_init: Initializer | None
    bias_init: Initializer
    out_bias_init: Initializer | None
    use_bias: bool
    decode: bool | None
    normalize_qk: bool
    qkv_promote_dtype: Callable[..., Any]
    out_promote_dtype: Callable[..., Any]
    ln_promote_dtype: Callable[..., Any]
    qkv_dot_general: Callable[..., jax.Array] | None
    out_dot_general: Callable[..., jax.Array] | None
    qkv_dot_general_cls: Any
    out_dot_general_cls: Any
    keep_rngs: bool
    kernel_metadata: Mapping[str, Any]
    out_kernel_metadata: Mapping[str, Any]
    bias_metadata: Mapping[str, Any]
    out_bias_metadata: Mapping[str, Any]
    query_ln_scale_metadata: Mapping[str, Any]
    key_ln_scale_metadata: Mapping[str, Any]
