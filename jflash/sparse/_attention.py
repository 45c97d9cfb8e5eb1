"""Attention under a BSR mask, on the fused kernels."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jflash import _checks
from jflash._api.call import parse
from jflash._api.options import Options
from jflash._api.serve import serve
from jflash._jax.debugging import checked, unchecked
from jflash._jax.numbers import is_symbolic
from jflash._masks import Intersection
from jflash._problem.spoiling import with_nan
from jflash.sparse import _mask
from jflash.sparse._bsr import BSR, check_shapes
from jflash.sparse._nan import with_nan_gradient
from jflash.sparse._operands import check_dtypes, check_matrices, common_batch, dtype_of, mismatch


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: BSR,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: ArrayLike | None = None,
    *,
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """Attention under a block-sparse mask. Memory and time follow the stored blocks.

    Args:
      query: [..., L, E]. The batch axes of all four operands broadcast.
      key: [..., S, E].
      value: [..., S, Ev].
      attn_mask: [..., L, S], boolean or of `query`'s dtype. A query sees the keys of its stored
        blocks, except where they hold False. Other data gives only its pattern, and is not added.
      dropout_p: The share of the weights to drop, from 0 to 1.
      is_causal: Must be False. `jflash.attention` joins `Blocks` with any other mask.
      scale: Multiplies the logits, and may not be 0. The default is E ** -0.5.
      dropout_key: A JAX random key.

    Returns:
      [..., L, Ev]. A query that sees no key gets zeros.

    Raises:
      ValueError: An argument is wrong. So is a matrix of `attn_mask` whose stored blocks hold -9000
        or less, or zeros among other floats, as those would hide nothing. If traced, it gives NaN.
    """
    dense: dict[str, Any] = {"query": query, "key": key, "value": value}
    batch = _check_operands(dense, attn_mask)
    if _checks.flag("is_causal", is_causal):
        raise ValueError("is_causal must be False: give jflash.attention a Blocks mask for both")
    if scale is None and not dense["query"].shape[-1]:
        raise ValueError("scale has no default, since query's last axis is empty")
    if scale is not None:
        factor = _checks.factor("scale", scale, dtype_of(query))
        if _checks.is_concrete(factor) and factor == 0:
            raise ValueError("scale cannot be 0")
    rate = _checks.static_float("dropout_p", dropout_p)
    if not 0 <= rate <= 1:
        raise ValueError(f"dropout_p must lie between 0 and 1, got {rate}")
    if rate and dropout_key is None:
        raise ValueError(f"dropout_p={rate} needs a dropout_key")

    with unchecked():
        reading = _mask.read("attn_mask", attn_mask)
        # Dropout draws for each matrix of a boolean mask as for a batch row.
        is_by_row = attn_mask.dtype == bool and rate > 0
        heads = _Heads.of(batch, [key, value, *[attn_mask] * is_by_row])
        options = Options(
            scale=scale,
            dropout_rate=rate % 1,
            dropout_key=dropout_key,
            precision="highest",
            forward_mode=True,
        )
        out = _attend(heads, query, key, value, reading, options)
    return jnp.zeros_like(out) if rate == 1 else checked(out, "jflash's attention")


class _Heads(NamedTuple):
    """The batch axis that becomes a group of heads. `batch` begins with a spare one, of size 1."""

    batch: tuple[int, ...]
    axis: int

    @classmethod
    def of(cls, batch: tuple[int, ...], sharers: list[Any]) -> "_Heads":
        """The longest axis along which all of these matrices are shared."""
        batch = 1, *batch
        shapes = [(1,) * (len(batch) + 2 - x.ndim) + x.shape for x in sharers]
        fixed = [i for i, size in enumerate(batch) if not is_symbolic(size)]
        return cls(batch, max(fixed, key=lambda i: batch[i] * all(x[i] == 1 for x in shapes)))

    def operand(self, x: Any, is_shared: bool) -> jax.Array:
        """Matrices as [..., tokens, heads, head size]."""
        batch = [1 if is_shared and i == self.axis else size for i, size in enumerate(self.batch)]
        return jnp.moveaxis(jnp.broadcast_to(x, (*batch, *x.shape[-2:])), self.axis, -2)

    def table(self, x: jax.Array, rank: int) -> jax.Array:
        """An array with `rank` axes after its batch, as [..., heads or 1, those axes]."""
        x = jnp.expand_dims(x, range(len(self.batch) + rank - x.ndim))
        return jnp.moveaxis(x, self.axis, -1 - rank)


def _attend(
    heads: _Heads, query: Any, key: Any, value: Any, reading: _mask.Reading, options: Options
) -> jax.Array:
    operands = [heads.operand(query, False), heads.operand(key, True), heads.operand(value, True)]
    bad_rows = bad_heads = None
    if reading.is_bad is not None:
        is_bad = heads.table(reading.is_bad, 0)
        if is_bad.shape[-1] == 1:
            bad_rows = is_bad.squeeze(-1)
        else:
            bad_heads = is_bad[..., None, :]
            flags = bad_heads, is_bad.any(-1), is_bad.any(-1)  # All heads share the keys.
            operands = list(map(with_nan_gradient, operands, flags))

    call = parse(operands[0], operands[1], operands[2], options).spoiling(bad_rows)
    mask = Intersection.of(_mask.as_mask(reading, heads.table))
    visibility = dataclasses.replace(call.visibility, mask=mask)
    out = serve(dataclasses.replace(call, visibility=visibility))
    if bad_heads is not None:  # XLA fuses this with the move of the heads.
        out = with_nan(out, bad_heads)
    return jnp.moveaxis(out, -2, heads.axis)[0]


def _check_operands(dense: dict[str, Any], mask: BSR) -> tuple[int, ...]:
    """Returns their batch shape."""
    check_shapes("attn_mask", mask)
    check_matrices(**dense)
    check_dtypes(**dense)
    if dtype_of(mask) not in (bool, dtype := dtype_of(dense["query"])):
        raise ValueError(
            f"attn_mask must be boolean or of query's dtype, {dtype}, got {mask.dtype}"
        )
    (L, E), (S, key_size), (values, _) = (x.shape[-2:] for x in dense.values())
    if key_size != E:
        raise mismatch("key must have query's last axis", **dense)
    if values != S:
        raise mismatch("value must have a row for each key", **dense)
    if mask.shape[-2:] != (L, S):
        raise mismatch("attn_mask must be [..., queries, keys]", **dense, attn_mask=mask)
    return common_batch(**dense, attn_mask=mask)
