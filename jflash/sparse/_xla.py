"""The block-sparse kernels as gathers and scatters, which JAX can differentiate."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.base import sum_like
from jflash._backends.xla.tiles import unfused
from jflash._jax.numbers import Numeric, accumulator_dtype, ceil_div
from jflash._jax.sharding import fold
from jflash._problem.spoiling import with_nan
from jflash._sizes import Shaped
from jflash.sparse._problem import (
    BLOCKS,
    LEFT,
    RIGHT,
    ByName,
    Pattern,
    SoftmaxGradients,
    SparseProduct,
    SparseSoftmax,
    batch_shape,
)

#: By batch row, entry, height, width and the free axis.
_FORMULAS = {BLOCKS: "behf,bewf->behw", LEFT: "behw,bewf->behf", RIGHT: "behw,behf->bewf"}


def product(problem: SparseProduct, at_once: int) -> jax.Array:
    """Each step takes some entries of some batch rows, and gathers about `at_once` numbers."""
    pattern = problem.pattern
    wanted = problem.wanted
    like = problem.result
    _, rows, columns, height, width = pattern.layout
    batch = problem.batch_shape
    wide = accumulator_dtype(like.dtype)
    B = math.prod(batch)
    count = pattern.entries
    # A step takes `entries` blocks of each of `members` batch rows, which need `steps` of them.
    most_blocks = max(at_once // ((height + width) * problem.free + height * width), 1)
    entries = ceil_div(count, ceil_div(count, most_blocks))
    members = min(most_blocks // entries, B)
    steps = ceil_div(count, entries)

    def stacked(x: jax.Array, operand: int) -> jax.Array:
        """As [batch rows, blocks or rows of blocks, _, _], so that one gather serves all."""
        if operand == BLOCKS:
            return x.reshape(-1, count, height, width)
        x = x.mT if problem.is_flipped(operand) else x
        side = height if operand == LEFT else width
        return x.reshape(math.prod(x.shape[: len(batch)]), -1, side, problem.free)

    def member(x: Shaped, b: jax.Array) -> jax.Array:
        """Which of the batch rows of `x` serves those of the call."""
        own = x.shape[: len(batch)]
        numbers = jnp.arange(math.prod(own), dtype=jnp.int32).reshape(own)
        return jnp.broadcast_to(numbers, batch).ravel().at[b].get(mode="clip")

    given = {i: problem.operand(i) for i in (BLOCKS, LEFT, RIGHT) if i != wanted}
    stacks = {i: stacked(x.astype(wide), i) for i, x in given.items()}
    coordinates = pattern.rows(), pattern.columns()

    def add(total: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        b = step // steps * members + lax.broadcasted_iota(jnp.int32, (members, 1), 0)
        entry = step % steps * entries + lax.broadcasted_iota(jnp.int32, (1, entries), 1)
        row, column = (_at(x.reshape(-1, count), member(x, b), entry) for x in coordinates)
        places = entry, row, row // rows * columns + column
        is_real = (b < B) & (entry < count) & (row < pattern.indptr.shape[-1] - 1)
        # Zeros replace what is not real, or the derivatives of this would spread its NaN.
        parts = (
            jnp.where(is_real[..., None, None], _at(stacks[i], member(x, b), places[i]), 0)
            for i, x in given.items()
        )
        found = jnp.einsum(_FORMULAS[wanted], *parts, precision="highest")
        place = jnp.where(is_real, places[wanted], total.shape[1])
        return total.at[member(like, b), place].add(found, mode="drop"), None

    zeros = jnp.zeros_like(problem.any_operand, wide, like.shape)
    every = jnp.arange(ceil_div(B, members) * steps, dtype=jnp.int32)
    total, _ = lax.scan(jax.checkpoint(add), stacked(zeros, wanted), every)
    if wanted != BLOCKS and problem.is_flipped(wanted):
        total = total.reshape(zeros.mT.shape).mT
    total = scaled(total.reshape(like.shape), problem.scale)
    if problem.addend is not None:
        total += scaled(jnp.where(pattern.is_used(), problem.addend, 0), problem.weight)
    return total.astype(like.dtype)


def scaled(x: jax.Array, factor: Numeric) -> jax.Array:
    """[..., _, _, _] times a factor, in an accumulator's dtype. A factor of 0 hides NaN too."""
    factor = _per_matrix(factor, x)
    return jnp.where((factor == 0) & ~jnp.isfinite(x), 0, x).astype(factor.dtype) * factor


def checked_by(pattern: Pattern, x: jax.Array) -> jax.Array:
    """`x`, with NaN in the batch rows whose pattern is malformed."""
    return with_nan(x, pattern.is_malformed()) if pattern.needs_check else x


def softmax(problem: SparseSoftmax) -> jax.Array:
    pattern = problem.pattern
    blocks = problem.blocks
    is_seen = pattern.is_used()
    if problem.is_causal:
        is_seen &= _places(pattern)[2] <= 0
    scale = _per_matrix(problem.scale, blocks)
    logits = unfused(jnp.where(is_seen, blocks, 0).astype(scale.dtype) * scale)
    if problem.relative is not None:
        logits += _relative_logits(problem, problem.batch_shape).astype(logits.dtype)
    logits = jnp.where(is_seen, logits, -jnp.inf)
    most = _over_rows(pattern, lax.stop_gradient(logits), "max", -jnp.inf)
    weights = jnp.exp(logits - jnp.where(most == -jnp.inf, 0, most))
    total = _over_rows(pattern, weights, "add", 0)
    return checked_by(pattern, weights / jnp.where(total == 0, 1, total)).astype(blocks.dtype)


def softmax_backward(problem: SparseSoftmax, d_result: jax.Array) -> SoftmaxGradients:
    pattern = problem.pattern
    relative = problem.relative
    scale = _per_matrix(problem.scale, d_result)
    d_logits = _times_jacobian(problem, d_result)
    d_blocks = sum_like(checked_by(pattern, d_logits * scale), problem.blocks)
    if relative is None:
        return d_blocks, None
    index = _relative_index(problem, d_logits.shape[:-3])
    d_relative = jnp.zeros_like(relative, scale.dtype).at[index].add(d_logits, mode="drop")
    return d_blocks, d_relative.astype(relative.dtype)


def softmax_tangent(problem: SparseSoftmax, d_blocks: jax.Array) -> jax.Array:
    d_weights = _times_jacobian(problem, _where_weighted(problem, d_blocks))
    d_weights *= _per_matrix(problem.scale, d_weights)
    return checked_by(problem.pattern, d_weights).astype(problem.blocks.dtype)


def logits_tangent(
    problem: SparseSoftmax, unscaled: jax.Array | None, tangents: ByName, batch: tuple[int, ...]
) -> jax.Array:
    """In an accumulator's dtype. `unscaled` has the blocks, if the scale has a tangent."""
    blocks = problem.blocks
    total = jnp.zeros_like(blocks, accumulator_dtype(blocks.dtype), batch + blocks.shape[-3:])
    for x, factor in [(tangents.get("blocks"), problem.scale), (unscaled, tangents.get("scale"))]:
        if x is not None:
            total += _where_weighted(problem, x) * _per_matrix(factor, blocks)
    if "relative" in tangents:
        problem = dataclasses.replace(problem, relative=tangents["relative"])
        total += _relative_logits(problem, batch).astype(total.dtype)
    return total


def _times_jacobian(problem: SparseSoftmax, x: jax.Array) -> jax.Array:
    """That of the weights, `problem.blocks`, by the logits. In an accumulator's dtype."""
    pattern = problem.pattern
    wide = accumulator_dtype(x.dtype)
    weights, x = (jnp.where(pattern.is_used(), y, 0).astype(wide) for y in (problem.blocks, x))
    return weights * (x - _over_rows(pattern, weights * x, "add", 0))


def _where_weighted(problem: SparseSoftmax, x: jax.Array) -> jax.Array:
    """Zeros in the hidden and spare elements, which may not be finite."""
    return jnp.where(problem.blocks == 0, 0, x).astype(accumulator_dtype(x.dtype))


def _at(x: jax.Array, *index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="clip")


def _per_matrix(factor: Numeric, x: jax.Array) -> jax.Array:
    factor = jnp.asarray(factor, accumulator_dtype(x.dtype))
    return factor.reshape(factor.shape + (1,) * (x.ndim - factor.ndim))


def _over_rows(
    pattern: Pattern, x: jax.Array, how: Literal["max", "add"], neutral: float
) -> jax.Array:
    """The "max" or the "add" of each row of the matrices, beside each block: [..., height, 1]."""
    batch = batch_shape((x, pattern), pattern.batch_rank)
    parts = fold(x.max(-1) if how == "max" else x.sum(-1), batch)
    index = lax.broadcasted_iota(jnp.int32, (len(parts), 1), 0), fold(pattern.rows(), batch)
    shape = len(parts), pattern.indptr.shape[-1], parts.shape[-1]  # One more for spare entries.
    rows = getattr(jnp.full_like(parts, neutral, shape=shape).at[index], how)(parts, mode="clip")
    return _at(rows, *index).reshape(*batch, *parts.shape[1:], 1)


def _places(pattern: Pattern) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each element's group, its row m, and n - m. They broadcast to the blocks."""
    _, rows, _, height, width = pattern.layout
    group, row = jnp.divmod(pattern.rows()[..., None, None], rows)
    block = (1,) * (row.ndim - 2)
    m = row * height + lax.broadcasted_iota(jnp.int32, (*block, height, 1), row.ndim - 2)
    n = lax.broadcasted_iota(jnp.int32, (*block, 1, width), row.ndim - 1)
    return group, m, pattern.columns()[..., None, None] * width + n - m


def _relative_logits(problem: SparseSoftmax, batch: tuple[int, ...]) -> jax.Array:
    """The one that is added to each element, or 0."""
    assert problem.relative is not None
    return problem.relative.at[_relative_index(problem, batch)].get(mode="fill", fill_value=0)


def _relative_index(problem: SparseSoftmax, batch: tuple[int, ...]) -> tuple[jax.Array, ...]:
    """Each element's place in the relative logits. It is out of range if there is none."""
    assert problem.relative is not None
    *sizes, _, E = problem.relative.shape
    group, m, ahead = _places(problem.pattern)
    members = (lax.broadcasted_iota(jnp.int32, (*batch, 1, 1, 1), i) for i in range(len(batch)))
    tables = (x.clip(max=size - 1) for x, size in zip((*members, group), sizes, strict=True))
    has_one = problem.pattern.is_used() & (ahead > -E) & (ahead <= 0)
    return *tables, m, jnp.where(has_one, E - 1 + ahead, E)
