"""`precision`: everything that `jnp.dot` takes, as one of three levels."""

from typing import Any

import jax
from jax.lax import DotAlgorithm, DotAlgorithmPreset, Precision

from jflash._checks import brief, check_static
from jflash._jax import internals

#: Algorithms that round to 11 bits. Those of several passes, or of wider operands, are exact.
_HIGH = ("TF32_TF32_F32", "F16_F16_F32", "F16_F16_F16")
_LEVELS = Precision.DEFAULT, Precision.HIGH, Precision.HIGHEST


def parse_precision(precision: Any, dtype: Any) -> Precision:
    """The lowest level that is as exact as asked for.

    None is looked up now, as in `jnp.dot`: the backward pass may be traced outside the user's
    `jax.default_matmul_precision`.
    """
    if precision is None:
        return _level(internals.setting(jax.default_matmul_precision) or "default")
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return max(map(_level, precision), key=_LEVELS.index)
    if str(precision).endswith("F64_F64_F64") and dtype.itemsize < 8:
        raise ValueError(f"precision {precision} needs float64 inputs, and query is {dtype}")
    return _level(precision)


def _level(precision: object) -> Precision:
    check_static("precision", precision)
    if isinstance(precision, str) and precision in DotAlgorithmPreset.__members__:
        precision = DotAlgorithmPreset[precision]
    if isinstance(precision, DotAlgorithm):
        return Precision.HIGHEST
    if isinstance(precision, DotAlgorithmPreset):
        if precision.name in _HIGH:
            return Precision.HIGH
        is_exact = precision.name.startswith(("F32", "F64")) or "_X" in precision.name
        return Precision.HIGHEST if is_exact else Precision.DEFAULT
    wanted = "precision must be one that jnp.dot takes, such as 'default' or 'highest'"
    if not isinstance(precision, str | Precision):
        raise TypeError(f"{wanted}, got {brief(precision)}")
    try:
        return Precision(precision)
    except ValueError:
        raise ValueError(f"{wanted}, got {precision!r}") from None
