"""Checks that the block-sparse functions share. Bad dtypes raise ValueError, as in PyTorch."""

from typing import Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jflash import _checks


class Operand(Protocol):
    """An array or a `BSR`. An `ArrayLike` that has passed the first checks is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...


def check_matrices(**matrices: object) -> None:
    """Each must be an array with two axes or more."""
    for name, x in matrices.items():
        if not isinstance(x, _checks.ARRAY_TYPES) or x.ndim < 2:
            raise ValueError(
                f"{name} must be an array [..., rows, columns], got {_checks.brief(x)}"
            )


def check_dtypes(**operands: ArrayLike | Operand) -> None:
    """They must share one floating-point dtype."""
    (first, dtype), *others = ((name, dtype_of(x)) for name, x in operands.items())
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"{first} must have a floating-point dtype, got {dtype}")
    for name, other in others:
        if other != dtype:
            raise ValueError(f"{name} must have {first}'s dtype, {dtype}, got {other}")


def dtype_of(x: ArrayLike | Operand) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(cast(Operand, x).dtype)


def common_batch(**matrices: Operand) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*(x.shape[:-2] for x in matrices.values()))
    except ValueError:
        raise mismatch("the batch axes must broadcast", **matrices) from None


def mismatch(rule: str, **operands: ArrayLike | Operand) -> ValueError:
    """The error for a broken rule, with the operands' shapes."""
    shapes = (f"{name} is {cast(Operand, x).shape}" for name, x in operands.items())
    return ValueError(f"{rule}: {', '.join(shapes)}")
