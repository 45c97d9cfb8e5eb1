"""The layer for Equinox."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Unpack

import jax
import numpy as np
from jax.typing import DTypeLike

from jflash import _checks
from jflash._api.attention import attention
from jflash._api.options import MaskLike
from jflash.nn import _empty_rows, _options
from jflash.nn._options import Keywords
from jflash.nn._signatures import PlainCallOptions, PlainOptions

with _options.needing("equinox", "equinox"):
    import equinox as eqx

Heads = tuple[jax.Array, jax.Array, jax.Array]

_given = functools.partial(
    _options.given,
    also=("precision",),
    renamed={"dropout_rate": "the constructor's dropout_p", "dropout_key": "key"},
)


class MultiheadAttention(eqx.nn.MultiheadAttention):
    """`eqx.nn.MultiheadAttention` on jflash, with the same arguments and leaves.

    It also takes the options of `jflash.attention` by keyword, here or in a call. Two masks join by
    "and", and any other option of a call replaces the layer's. None is no option. Like the inputs,
    the options have no batch axis.

    Attributes:
      options: The arrays in the layer's options, under the options' names. Like any array in a
        module they are saved with it, and those of floats are learned. The rest is static.
    """

    options: Keywords
    _static_options: tuple[tuple[Any, ...], Any] = eqx.field(static=True, repr=False)

    def __init__(
        self,
        num_heads: int,
        query_size: int,
        key_size: int | None = None,
        value_size: int | None = None,
        output_size: int | None = None,
        qk_size: int | None = None,
        vo_size: int | None = None,
        use_query_bias: bool = False,
        use_key_bias: bool = False,
        use_value_bias: bool = False,
        use_output_bias: bool = False,
        dropout_p: float = 0.0,
        inference: bool = False,
        dtype: DTypeLike | None = None,
        *,
        key: jax.Array,
        **options: Unpack[PlainOptions],
    ) -> None:
        sizes = query_size, key_size, value_size, output_size, qk_size, vo_size
        biases = use_query_bias, use_key_bias, use_value_bias, use_output_bias
        super().__init__(num_heads, *sizes, *biases, dropout_p, inference, dtype, key=key)
        given = _given(options)
        if _options.is_array_mask(given) and given["mask"] is not options["mask"]:
            # A mask of numbers has this leaf if it is traced, as under `eqx.filter_eval_shape`.
            given.setdefault(_options.IS_ADDITIVE, np.zeros(given["mask"].shape[:-3], bool))
        given = jax.tree.map(lambda x: x.item() if isinstance(x, np.generic) else x, given)
        # As leaves, Python's numbers would be written into checkpoints, and traced by `jax.jit`.
        self.options, rest = eqx.partition(given, eqx.is_array)
        leaves, structure = jax.tree.flatten(rest)
        self._static_options = tuple(leaves), structure

    def __call__(
        self,
        query: jax.Array,
        key_: jax.Array,
        value: jax.Array,
        mask: MaskLike | None = None,
        *,
        key: jax.Array | None = None,
        inference: bool | None = None,
        deterministic: bool | None = None,
        process_heads: Callable[[jax.Array, jax.Array, jax.Array], Heads] | None = None,
        **keywords: Unpack[PlainCallOptions],
    ) -> jax.Array:
        """Takes Equinox's arguments, and then options. `mask` may be one of `jflash.masks` too."""
        if deterministic is not None:
            warnings.warn("Equinox has renamed deterministic to inference", stacklevel=2)
            inference = deterministic
        leaves, structure = self._static_options
        own = eqx.combine(self.options, jax.tree.unflatten(structure, leaves))
        later = _given(keywords)
        of_mask = _given({"mask": mask})
        options = _options.joined(own, later, of_mask) | self._dropout(key, inference)
        is_additive = options.pop(_options.IS_ADDITIVE, None)

        q, k, v = _options.in_one_dtype(*self._heads((query, key_, value), process_heads))
        if _options.is_array_mask(of_mask) and _empty_rows.are_neutral(own | later):
            mixed = _empty_rows.attention_or_mean(q, k, v, options)
        else:
            mixed = attention(q, k, v, **options)
        out = jax.vmap(self.output_proj)(jax.lax.collapse(mixed, 1))
        return _options.unless_additive(out, is_additive)

    def _heads(self, inputs: Heads, process: Callable[..., Heads] | None) -> Heads:
        for name, x in zip(("query", "key_", "value"), inputs, strict=True):
            if np.ndim(x) != 2:
                raise ValueError(
                    f"{name} must be [tokens, features], got shape {np.shape(x)}: "
                    "map the layer over a batch with jax.vmap"
                )
        projections = self.query_proj, self.key_proj, self.value_proj
        query, key, value = map(self._project, projections, inputs)
        if process is None:
            return query, key, value
        before = [x.shape for x in (query, key, value)]
        heads = process(query, key, value)
        if (after := [x.shape for x in heads]) != before:
            raise ValueError(f"process_heads must keep the shapes {before}, but gave {after}")
        return heads

    def _dropout(self, key: jax.Array | None, inference: bool | None) -> Keywords:
        inference = self.dropout.inference if inference is None else inference
        rate = self.dropout.p
        if (_checks.is_concrete(inference) and inference) or (
            _checks.is_concrete(rate) and not rate
        ):
            return {}
        if not (_checks.is_concrete(inference) and _checks.is_concrete(rate)):
            raise TypeError(
                "dropout_p and inference must be Python values, and one is traced: "
                "pass the layer through eqx.filter_jit, and not jax.jit"
            )
        if key is None:
            raise RuntimeError(f"dropout_p={rate} needs a key, or inference=True")
        return {"dropout_rate": rate, "dropout_key": key}
