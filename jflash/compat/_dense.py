"""Triton's dense attention."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jflash import _checks
from jflash._api.attention import attention as dense_attention


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    causal: bool = False,
    sm_scale: ArrayLike | None = None,
    sequence_parallel: bool = False,
) -> jax.Array:
    """softmax(sm_scale * q k^T) v, with the heads before the sequence.

    Args:
      q: The queries, [Z, H, N, D], of any floating-point dtype.
      k: The keys, with the shape and dtype of `q`.
      v: The values, with the shape and dtype of `q`.
      causal: Whether query m sees only the keys n <= m.
      sm_scale: Multiplies the logits. The default is D ** -0.5.
      sequence_parallel: Whether dQ may be summed in any order, which is faster. If not, gradients
        are the same from run to run, bit for bit.
    """
    operands: dict[str, Any] = {"q": q, "k": k, "v": v}
    for name, x in operands.items():
        _checks.check_float_array(name, x)
        dtype, wanted = (jax.dtypes.canonicalize_dtype(y.dtype) for y in (x, operands["q"]))
        if x.ndim != 4:
            raise ValueError(f"{name} must be [Z, H, N, D], got shape {x.shape}")
        if x.shape != operands["q"].shape:
            raise ValueError(f"{name} must have q's shape, {operands['q'].shape}, got {x.shape}")
        if dtype != wanted:
            raise TypeError(f"{name} must have q's dtype, {wanted}, got {dtype}")
    # Each head becomes a batch row with one head, so that nothing is transposed.
    return dense_attention(
        *(x[..., None, :] for x in operands.values()),
        scale=None if sm_scale is None else _checks.factor("sm_scale", sm_scale, dtype),
        is_causal=_checks.flag("causal", causal),
        reproducible=not _checks.flag("sequence_parallel", sequence_parallel),
        forward_mode=True,
    )[..., 0, :]
