"""What both kinds of GPU kernel take, and how they treat the score terms."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jflash._backends.gpu import score_mod
from jflash._problem.problem import Problem
from jflash._problem.terms import Terms
from jflash._sizes import Sizes

LOG2_E = math.log2(math.e)
#: The GPU's own tanh is off by up to this, and a soft cap multiplies the error.
_TANH_ERROR = 1e-5
#: It serves while the error of a logit stays below this many epsilons of the inputs' dtype.
_TANH_EPSILONS = 0.66
#: A forward kernel makes each exponent in one instruction, fma(value, factor, -reference), where
#:
#:     reference = round(peak * factor)
#:
#: and `peak` is the row's largest value. So the peak's own exponent is not 0, but that rounding
#: error. From a reference of this size on, the error could make a weight overflow float16. Such a
#: row takes the next power of two as its factor, so that the product is exact. That changes no
#: weight that matters: at this size even the next float below the peak has next to no weight, and a
#: larger factor leaves it less.
HUGE_REFERENCE = 2.0**27


def too_large(sizes: Sizes, terms: Terms) -> str | None:
    """Why the kernels cannot take these sizes, or None if they can."""
    if sizes.H > 576 or sizes.Hv > 512:
        return (
            "it takes head sizes up to 576 with values up to 512, "
            f"and query has {sizes.H} and value {sizes.Hv}"
        )
    if terms.slopes is not None and sizes.S > 2**24:  # Positions are float32 there.
        return f"it takes ALiBi on up to 2**24 keys, and key has {sizes.S}"
    return None


def unfit_score_mod(terms: Terms) -> str | None:
    """Why the kernels cannot run the `score_mod`, or None if they can."""
    try:
        if terms.score_mod is not None:
            score_mod.split(terms.score_mod.program)
    except score_mod.Unsupported as reason:
        return str(reason)
    return None


def no_tangent(problem: Problem) -> str | None:
    """Why the kernels cannot make a tangent by the wanted arrays, or None if they can."""
    if others := set(problem.wanted) - {"bias", "slopes", "sinks"}:
        return f"it makes no tangent by {_in_words(min(others))}"
    return None


def no_curvature(problem: Problem) -> str | None:
    """Likewise for second derivatives."""
    if others := set(problem.wanted) - {"sinks"}:
        return f"it makes no second derivative by {_in_words(min(others))}"
    function = problem.terms.score_mod
    if function is not None and not score_mod.split(function.program).only_adds:
        return "its second derivatives take a score_mod only if that just adds to the score"
    return None


def _in_words(name: str) -> str:
    """One of `Terms.arrays`, as users know it."""
    known = {"bias": "a bias", "slopes": "alibi_slopes", "stretch": "a scale in float16"}
    return known.get(name, "an array that score_mod captures")


def log_unit(terms: Terms) -> float:
    """A logit times this is in the unit of a kernel's exponents.

    Base 2 lets one fused instruction scale and subtract. But a bias may be float32's lowest number,
    which would overflow in that unit. Only its difference from the row's peak may be scaled.
    """
    return 1.0 if terms.are_unbounded else LOG2_E


def has_rough_tanh(problem: Problem) -> bool:
    """Whether the GPU's own tanh is good enough for the soft cap."""
    epsilon = float(jnp.finfo(problem.query.dtype).eps)
    cap = problem.terms.soft_cap
    return cap is not None and cap * _TANH_ERROR <= _TANH_EPSILONS * epsilon


def bias_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which the kernels read a matrix of bias. It has 16 or 32 bits."""
    if dtype.itemsize == 2:
        return dtype
    return jnp.dtype("bfloat16" if dtype.itemsize < 2 else "float32")


def loadable(bias: jax.Array) -> jax.Array:
    """A matrix of bias in `bias_dtype`, padded so that each row starts on 16 bytes."""
    bias = bias.astype(bias_dtype(bias.dtype))
    spare = -bias.shape[3] % (16 // bias.dtype.itemsize)
    return jnp.pad(bias, ((0, 0), (0, 0), (0, 0), (0, spare))) if spare else bias


def are_gathered(page_size: int) -> bool:
    """Whether such pages are too ragged for TMA, which brings pieces of 8 tokens or more."""
    return page_size % 8 != 0
