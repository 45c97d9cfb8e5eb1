"""Runs a jaxpr of scalars on every element of a warpgroup's tile."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jflash._backends.gpu.score_mod import COPIES, FROM_LIBRARY
from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.internals import (
    plgpu,
)
from jflash._backends.mosaic.tile import MMA, side_by_side, strips
from jflash._functions.closures import needed, rewired
from jflash._functions.interpreter import is_float, replay
from jflash._jax.internals import Jaxpr, JaxprEqn, ShapedArray
from jflash._jax.numbers import Numeric
from jflash._jax.opaque import ORDERING, is_traced_integer, safe_operands

#: Runs an equation as JAX would, on these operands.
_Usual: TypeAlias = Callable[[list[jax.Array]], list[jax.Array]]


def evaluate(
    jaxpr: Jaxpr, results: Sequence[int], first: jax.Array, *others: Callable[[slice], jax.Array]
) -> list[jax.Array]:
    """The results in these places. Floats of 16 bits are held as float32, rounded at each step.

    `first` is the first input. Each of the `others` gives some columns of another.
    """
    outputs = [jaxpr.outvars[place] for place in results]
    part = rewired(jaxpr, jaxpr.invars, outputs, needed(jaxpr.eqns, outputs))
    if not any(equation.primitive.name in FROM_LIBRARY for equation in part.eqns):
        return _evaluate(part, first, *(each(slice(0, first.shape[1])) for each in others))
    # The maths library's functions branch, so ptxas cannot reorder them to save registers. Strip
    # by strip, only a few intermediate values are alive at once.
    by_strip = []
    for number, strip in enumerate(strips(first)):
        inputs = (each(slice(8 * number, 8 * number + 8)) for each in others)
        by_strip.append(lax.optimization_barrier(_evaluate(part, strip, *inputs)))
    return [side_by_side(list(each)) for each in zip(*by_strip, strict=True)]


def _evaluate(jaxpr: Jaxpr, *tiles: jax.Array) -> list[jax.Array]:
    # The fault of ptxas that `_jax.opaque` describes needs two operations that order integers, and
    # the code around the function adds none.
    is_at_risk = sum(each.primitive.name in {*ORDERING, "abs"} for each in jaxpr.eqns) > 1

    def hide(x: Numeric) -> Numeric:
        return ptx.opaque(x) if is_at_risk and is_traced_integer(x) else x

    def spread(x: Numeric) -> jax.Array:
        """A constant as a tile."""
        if x.shape:
            return x
        dtype = jnp.float32 if is_float(x) else jnp.int32 if x.dtype == bool else x.dtype
        tile = plgpu.layout_cast(jnp.full(tiles[0].shape, np.asarray(x, dtype)), MMA)
        return tile != 0 if x.dtype == bool else tile

    def step(equation: JaxprEqn, operands: list[Numeric], usual: _Usual) -> list[jax.Array]:
        name = equation.primitive.name
        (result,) = (x.aval for x in equation.outvars)
        assert isinstance(result, ShapedArray)
        operands = safe_operands(equation, operands, hide)
        if name == "div" and is_float(result) and isinstance(operands[1], np.ndarray):
            with np.errstate(all="ignore"):
                value = spread(operands[0]) * (1 / operands[1].astype(np.float32))
        else:
            value = _apply(name, list(map(spread, operands)), equation.params, result, usual)
        is_narrow = is_float(result) and result.dtype.itemsize < 4
        return [value.astype(result.dtype).astype(jnp.float32) if is_narrow else value]

    return list(map(spread, replay(jaxpr, *tiles, step=step)))


def _apply(
    name: str, x: list[jax.Array], parameters: dict[str, Any], result: ShapedArray, usual: _Usual
) -> jax.Array:
    if name in COPIES:
        return x[0]
    if name in FROM_LIBRARY or (name == "div" and is_float(result)):
        return ptx.function(name, *(_converted(each, jnp.float32) for each in x))
    match name:
        case "convert_element_type":
            return _converted(x[0], jnp.float32 if is_float(result) else result.dtype)
        case "add_any":
            return x[0] + x[1]
        case "logistic":
            return _reciprocal(1 + jnp.exp(-x[0]))
        case "integer_pow":
            one = plgpu.layout_cast(jnp.ones_like(x[0]), MMA)
            power = functools.reduce(lax.mul, x * abs(parameters["y"]) or [one])
            return _reciprocal(power) if parameters["y"] < 0 else power
    return usual(x)[0]


def _converted(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    if x.dtype == dtype:
        return x
    if x.dtype == bool:
        return lax.select(x, jnp.ones_like(x, dtype), jnp.zeros_like(x, dtype))
    return x != 0 if dtype == jnp.bool_ else x.astype(dtype)


def _reciprocal(x: jax.Array) -> jax.Array:
    return ptx.function("div", plgpu.layout_cast(jnp.ones_like(x), MMA), x)
