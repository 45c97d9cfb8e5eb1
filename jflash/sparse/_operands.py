"""Checks that the block-sparse functions share. Bad dtypes raise ValueError, as in PyTorch."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jflash import _checks


def check_matrices(**matrices: Any) -> None:
    for name, x in matrices.items():
        if not isinstance(x, _checks.ARRAY_TYPES) or x.ndim < 2:
            raise ValueError(
                f"{name} must be an array [..., rows, columns], got {_checks.brief(x)}"
            )


def check_dtypes(**operands: Any) -> None:
    """They must share one floating-point dtype."""
    (first, dtype), *others = ((name, dtype_of(x)) for name, x in operands.items())
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"{first} must have a floating-point dtype, got {dtype}")
    for name, other in others:
        if other != dtype:
            raise ValueError(f"{name} must have {first}'s dtype, {dtype}, got {other}")


def dtype_of(x: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(x.dtype)


def common_batch(**matrices: Any) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*(x.shape[:-2] for x in matrices.values()))
    except ValueError:
        raise mismatch("the batch axes must broadcast", **matrices) from None


def mismatch(rule: str, **operands: Any) -> ValueError:
    return ValueError(
        f"{rule}: " + ", ".join(f"{name} is {x.shape}" for name, x in operands.items())
    )
