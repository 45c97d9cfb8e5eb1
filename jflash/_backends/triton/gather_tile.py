"""Inside the kernels that gather: rows by their numbers, and the weights and dS of a tile."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jax import lax

from jflash._backends.base import delta_of, safe_normaliser
from jflash._backends.gpu import limits
from jflash._backends.triton import tuning
from jflash._backends.triton.tile import tanh
from jflash._problem.problem import Problem, Result
from jflash._sizes import Side

_LOG2_E = tl.constexpr(limits.LOG2_E)


class Arithmetic(NamedTuple):
    """The fields of a `TritonPlan` that its products and logits read."""

    side: Side
    products: tuning.Products
    soft_cap: float | None
    has_rough_tanh: bool

    @classmethod
    def of(cls, problem: Problem, side: Side) -> "Arithmetic":
        cap = problem.terms.soft_cap
        return cls(
            side, tuning.products(problem), cap and float(cap), limits.has_rough_tanh(problem)
        )


def row_numbers(problem: Problem, result: Result, d_result: Result) -> tuple[jax.Array, jax.Array]:
    """The normaliser and delta for each row of Q, [3, B, T, N], and delta as [B, N, T]."""
    T = problem.sizes.T
    peak, log_sum = safe_normaliser(result, T)
    # XLA would fuse delta's sum into the stack, where it takes five times as long.
    delta = lax.optimization_barrier(delta_of(result, d_result, T))
    return jnp.stack([peak, log_sum * np.float32(limits.LOG2_E), delta]).mT, delta


def scales_of_rows(problem: Problem) -> jax.Array:
    """float32 [B]."""
    return jnp.broadcast_to(jnp.asarray(problem.scale, jnp.float32), problem.sizes.B)


@triton.jit
def elements(
    start: tl.tensor,
    rows: tl.tensor,
    exist: tl.tensor,
    size: tl.constexpr,
    first: tl.tensor,
    width: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses of some columns of some rows in a matrix of `size` columns, and which exist."""
    column = first + tl.arange(0, width)[None, :]
    inside = exist[:, None]
    if tl.constexpr(size) % width != 0:
        inside &= column < size
    return start + (rows.to(tl.int64)[:, None] * size + column), inside


@triton.jit
def gather(
    start: tl.tensor,
    rows: tl.tensor,
    exist: tl.tensor,
    size: tl.constexpr,
    first: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    """Those `elements`, with zeros for the others."""
    where, inside = elements(start, rows, exist, size, first, width)
    return tl.load(where, inside, 0.0)


@triton.jit
def add_to_rows(
    start: tl.tensor,
    rows: tl.tensor,
    exist: tl.tensor,
    size: tl.constexpr,
    first: tl.tensor,
    x: tl.tensor,
) -> None:
    where, inside = elements(start, rows, exist, size, first, x.shape[1])
    tl.atomic_add(where, x, inside, sem="relaxed")


@triton.jit
def values_of(
    scores: tl.tensor, scale: tl.tensor, arithmetic: Arithmetic
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `terms.logits`, for the terms that the gathering kernels take."""
    if arithmetic.soft_cap is None:
        values, factor, derivative = scores, scale * _LOG2_E, 1.0
    else:
        values = tanh(scores * (scale * (1 / arithmetic.soft_cap)), arithmetic)
        factor = tl.full((), arithmetic.soft_cap, tl.float32) * _LOG2_E
        derivative = 1 - values * values
    return values, factor, derivative


@triton.jit
def load_numbers(
    numbers: tl.tensor,
    rows: tl.tensor,
    exist: tl.tensor,
    count: tl.constexpr,
    arithmetic: Arithmetic,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The normaliser and delta of some among `count` rows, along a tile's queries."""
    along: tl.constexpr = 1 - arithmetic.side
    peak = tl.expand_dims(tl.load(numbers + rows, exist, 0.0), along)
    log_sum = tl.expand_dims(tl.load(numbers + count + rows, exist, 0.0), along)
    delta = tl.expand_dims(tl.load(numbers + 2 * count + rows, exist, 0.0), along)
    return peak, log_sum, delta


@triton.jit
def gradients(
    values: tl.tensor, factor: tl.tensor, d_weights: tl.tensor, numbers: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """P and dS of a tile, from its `load_numbers`."""
    peak, log_sum, delta = numbers
    weights = tl.exp2((values - peak) * factor - log_sum)
    return weights, weights * (d_weights - delta)
