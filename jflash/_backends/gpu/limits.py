"""What both kinds of GPU kernel take, and how they treat the score terms."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jflash._problem.problem import Problem
from jflash._problem.terms import Terms
from jflash._sizes import Sizes

LOG2_E = math.log2(math.e)
#: The GPU's own tanh is off by up to 1e-5, and the cap multiplies that. Up to this many of the
#: inputs' epsilons are left to it.
_TANH_ERROR, _TANH_EPSILONS = 1e-5, 0.66
#: A forward kernel makes an exponent in one instruction, as value * factor - reference. The
#: reference is the rounded product for a row's peak, so the peak's own exponent is that rounding
#: error. From a reference of this size on, that could overflow float16. But there the next value
#: below the peak has next to no weight. So such a row takes for its factor the next power of two,
#: which rounds nothing and leaves that value even less.
HUGE_REFERENCE = 2.0**27


def too_large(sizes: Sizes, terms: Terms) -> str | None:
    """Why the kernels cannot take these sizes, or None if they can."""
    if max(sizes.H, sizes.Hv) > 256:
        return f"it takes head sizes up to 256, and query has {sizes.H} and value {sizes.Hv}"
    if terms.slopes is not None and sizes.S > 2**24:
        return f"it takes ALiBi on up to 2**24 keys, and key has {sizes.S}"
    return None


def log_unit(terms: Terms) -> float:
    """A logit times this is in the unit of a kernel's exponents.

    Base 2 lets one fused instruction scale and subtract. But a bias may be float32's lowest number,
    which would overflow in that unit.
    """
    return 1.0 if terms.are_unbounded else LOG2_E


def has_rough_tanh(problem: Problem) -> bool:
    """Whether the GPU's own tanh is good enough for the soft cap."""
    epsilon, cap = float(jnp.finfo(problem.query.dtype).eps), problem.terms.soft_cap
    return cap is not None and cap * _TANH_ERROR <= _TANH_EPSILONS * epsilon


def bias_dtype(dtype: Any) -> Any:
    """As the kernels read it."""
    return (
        dtype if dtype.itemsize == 2 else jnp.dtype("bfloat16" if dtype.itemsize < 2 else "float32")
    )


def loadable(bias: jax.Array) -> jax.Array:
    """A matrix of bias whose rows each start on 16 bytes."""
    bias = bias.astype(bias_dtype(bias.dtype))
    spare = -bias.shape[3] % (16 // bias.dtype.itemsize)
    return jnp.pad(bias, ((0, 0), (0, 0), (0, 0), (0, spare))) if spare else bias
