"""The layer for Keras.

Keras's own `call` makes the projections and the gate, and passes the masks of its inputs on. This
layer replaces two of its steps: the one that joins all masks into an array, and attention.
"""

import dataclasses
import functools
import inspect
from typing import Any, Self, Unpack

import jax

from jflash import _masks
from jflash._api.attention import attention
from jflash._api.options import MaskLike, spelled_out
from jflash._api.weights import weights
from jflash.nn import _empty_rows, _keras_config, _options
from jflash.nn._keras_axes import TokenAxes
from jflash.nn._keras_config import Savable
from jflash.nn._keras_import import keras
from jflash.nn._keras_variables import value_of, variables_in
from jflash.nn._options import Keywords
from jflash.nn._signatures import PlainCallOptions

_NAMES = (*_options.NAMES, "precision")
#: The keywords of Keras's own constructor.
_OF_KERAS = {
    *inspect.signature(keras.layers.MultiHeadAttention.__init__).parameters,
    *inspect.signature(keras.layers.Layer.__init__).parameters,
    *("input_shape", "input_dim"),
}
_RENAMED = {"dropout_rate": "the constructor's dropout", "dropout_key": "the constructor's seed"}
_given = functools.partial(_options.given, also=("precision",), renamed=_RENAMED)


@dataclasses.dataclass(frozen=True)
class _Asked:
    """What attention must know of a call. It goes through Keras's `call` as the `attention_mask`.

    Attributes:
      options: jflash's, with Keras's masks joined to them.
      is_plain: Whether Keras's own layer could have made the call.
    """

    options: Keywords
    is_plain: bool


@keras.saving.register_keras_serializable("jflash")
class MultiHeadAttention(keras.layers.MultiHeadAttention):
    """`keras.layers.MultiHeadAttention` on jflash, with the same arguments and weights.

    It also takes the options of `jflash.attention` by keyword, here or in a call. A call's mask is
    its `attention_mask`, which may be one of `jflash.masks`. All masks join by "and", and any other
    option of a call replaces the layer's. None is no option. A `keras.Variable` is learned.

    To the options, the `attention_axes` are one axis of tokens, in row-major order, and the other
    axes are batch axes. `flash_attention` has no effect.
    """

    def __init__(self, num_heads: int, key_dim: int, *arguments: Any, **keywords: Any) -> None:
        options = {name: keywords.pop(name) for name in [*keywords] if name not in _OF_KERAS}
        keywords.pop("flash_attention", None)  # With it, Keras would refuse dropout.
        super().__init__(num_heads, key_dim, *arguments, **keywords)
        self._options = _given(options)
        self._learned = [x for option in options.values() for x in variables_in(option)]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        # A functional model keeps the arguments of each call, and saves them.
        is_functional = any(map(_is_symbolic, (*arguments, *keywords.values())))
        for name, x in keywords.items():
            if is_functional and variables_in(x):
                raise TypeError(
                    f"a functional model neither trains nor saves the keras.Variable in a call's "
                    f"{name}: give {name} to the layer's constructor"
                )
            if isinstance(x, _masks.Mask) or (name == "precision" and x is not None):
                keywords[name] = x if isinstance(x, Savable) else Savable(x)
        return super().__call__(*arguments, **keywords)

    # Keras tells tensors from other arguments by the signature, so that has to name each option.
    @functools.partial(spelled_out, defaults={})
    def call(
        self,
        query: jax.Array,
        value: jax.Array,
        key: jax.Array | None = None,
        query_mask: jax.Array | None = None,
        value_mask: jax.Array | None = None,
        key_mask: jax.Array | None = None,
        attention_mask: MaskLike | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
        **options: Unpack[PlainCallOptions],
    ) -> jax.Array | tuple[jax.Array, jax.Array]:
        """Takes Keras's arguments, and then options."""
        _check_names(options)
        later = {name: _value(x) for name, x in options.items()}
        if isinstance(ids := later.get("segment_ids"), list) and isinstance(ids[0], jax.Array):
            later["segment_ids"] = tuple(ids)  # A saved model has lists for its tuples.
        own = {name: _value(x) for name, x in self._options.items()}
        mask = _value(attention_mask)
        if isinstance(mask, _masks.Mask) or callable(mask):  # A function gets its error later.
            later["mask"] = mask
        groups = [own, _given(later)]
        is_plain = all(map(_empty_rows.are_neutral, groups))
        if mask is not None and "mask" not in later:
            axes = self._axes(query.shape[:-1], value.shape[:-1])
            array = axes.score_mask(keras.ops.convert_to_tensor(mask), self.num_heads)
            groups.append(_given({"mask": array}))
        return super().call(
            query,
            value,
            key,
            query_mask=query_mask,
            value_mask=value_mask,
            key_mask=key_mask,
            attention_mask=_Asked(_options.joined(*groups), is_plain),
            return_attention_scores=return_attention_scores,
            training=training,
            use_causal_mask=use_causal_mask,
        )

    def _axes(self, query_shape: Any, key_shape: Any) -> TokenAxes:
        return TokenAxes(tuple(self.attention_axes), tuple(query_shape), tuple(key_shape))

    def _compute_attention_mask(
        self,
        query: jax.Array,
        value: jax.Array,
        *,
        query_mask: jax.Array | None,
        value_mask: jax.Array | None,
        key_mask: jax.Array | None,
        attention_mask: _Asked,
        use_causal_mask: bool,
    ) -> _Asked:
        """Keeps the masks apart, so that none of them becomes as large as the scores."""
        axes = self._axes(query.shape[:-1], value.shape[:-1])
        masks: list[MaskLike] = [_masks.Causal()] if use_causal_mask else []
        if self._sliding_window is not None:
            masks.append(_masks.Window(self._sliding_window - 1, self._sliding_window - 1))
        if masks and len(axes.axes) > 1:
            raise ValueError(
                f"use_causal_mask and sliding_window need one attention axis, got {axes.axes}. "
                "For the tokens in row-major order, give is_causal or local_window_size"
            )
        if query_mask is not None:
            seeing = axes.token_mask("query_mask", query_mask, axes.query_shape)
            masks.append(seeing[..., None, :, None])
        for name, mask in (("value_mask", value_mask), ("key_mask", key_mask)):
            if mask is not None:
                masks.append(axes.token_mask(name, mask, axes.key_shape)[..., None, None, :])
        options = _options.joined(attention_mask.options, *({"mask": x} for x in masks))
        return dataclasses.replace(attention_mask, options=options)

    def _compute_attention(
        self,
        query: jax.Array,
        key: jax.Array,
        value: jax.Array,
        attention_mask: _Asked,
        training: bool | None,
        return_attention_scores: bool,
    ) -> tuple[jax.Array, jax.Array | None]:
        axes = self._axes(query.shape[:-2], key.shape[:-2])
        q, k, v = map(axes.flat, _options.in_one_dtype(query, key, value))
        options = dict(attention_mask.options)
        is_additive = options.pop(_options.IS_ADDITIVE, None)
        scores = None
        if return_attention_scores:
            scores = weights(q, k, **options).astype(q.dtype)
            scores = scores.reshape(*scores.shape[:-2], *axes.queries, *axes.keys)
        if self.dropout and training:
            seed = self._dropout_layer.seed_generator.next()
            options |= {"dropout_rate": self._dropout_layer.rate, "dropout_key": seed}
        # In these calls Keras uses `jax.nn`. In all others, a query that sees no key gets 0.
        is_fused = not (self.dropout or return_attention_scores) and query.ndim == 4
        if attention_mask.is_plain and is_fused and _may_hide_all(options.get("mask"), q, k):
            mixed = _empty_rows.attention_or_mean(q, k, v, options)
        else:
            mixed = attention(q, k, v, **options)
        tokens = _options.unless_additive(jax.lax.collapse(mixed, -2), is_additive)
        return axes.like_queries(tokens.reshape(mixed.shape)), scores

    def compute_output_spec(
        self,
        query: Any,
        value: Any,
        key: Any = None,
        query_mask: Any = None,
        value_mask: Any = None,
        key_mask: Any = None,
        attention_mask: Any = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        use_causal_mask: bool = False,
        **options: Any,
    ) -> Any:
        """The symbolic results of a call in a functional model."""
        _check_names(options)
        out = super().compute_output_spec(query, value, key)
        if not return_attention_scores:
            return out
        axes = self._axes(query.shape[:-1], value.shape[:-1])
        shape = (*axes.batch_of(axes.query_shape), self.num_heads, *axes.queries, *axes.keys)
        return out, keras.KerasTensor(shape, self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        """That of Keras's layer, and each option that was given."""
        options = {name: _keras_config.to_config(x) for name, x in self._options.items()}
        return super().get_config() | options

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Takes the configuration of Keras's layer too."""
        options = {x: _keras_config.from_config(config[x]) for x in _NAMES if x in config}
        return super().from_config(config | options)


def _check_names(options: Any) -> None:
    if "mask" in options:  # Keras would take it for the mask of the output's tokens.
        raise TypeError("unexpected argument mask. In a call, give it as attention_mask")
    _given(dict.fromkeys(options), renamed=_RENAMED | {"mask": "attention_mask"})


def _is_symbolic(x: Any) -> bool:
    return isinstance(x, keras.KerasTensor)


def _value(option: Any) -> Any:
    if isinstance(option, Savable):
        return option.option
    return value_of(option) if isinstance(option, keras.Variable) else option


def _may_hide_all(mask: Any, query: jax.Array, key: jax.Array) -> bool:
    """Whether Keras's masks may leave a query with no key. A window can, past the last key."""
    if mask is None:
        return False
    return bool(_masks.arrays_in(_masks.as_mask("mask", mask))) or query.shape[-3] != key.shape[-3]
