"""The keywords that the layers take, for editors and type checkers.

They are `jflash.attention`'s options. In a layer None is no option, so it may stand for any.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import lax
from jax.typing import DTypeLike

from jflash._api.options import CommonOptions, Floats, MaskLike, RowOptions
from jflash._checks import Integers

Initializer = Callable[..., jax.Array]


class _LayerOptions(CommonOptions, RowOptions, total=False):
    query_offset: Integers | None
    reproducible: bool | None
    forward_mode: bool | None


class AttentionFnOptions(_LayerOptions, total=False):
    is_causal: bool | None


class NnxCallOptions(_LayerOptions, total=False):
    bias: Floats | None


class LinenCallOptions(AttentionFnOptions, total=False):
    bias: Floats | None


class HaikuCallOptions(LinenCallOptions, total=False):
    dropout_rate: float | None
    dropout_key: jax.Array | None
    precision: lax.PrecisionLike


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
