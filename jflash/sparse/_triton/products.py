"""The sampled product, and sparse times dense."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jflash._backends.base import Device
from jflash._backends.triton.launch import call
from jflash._jax.numbers import ceil_div
from jflash._sizes import Shaped
from jflash.sparse._problem import BLOCKS, LEFT, RIGHT, SparseProduct
from jflash.sparse._triton import tuning
from jflash.sparse._triton.stacks import (
    Axis,
    Batch,
    Digit,
    Stack,
    Stored,
    batch_start,
    clipped,
    digit,
    factor,
    load_factor,
    matrix,
    span,
    tile,
)


class ProductPlan(NamedTuple):
    """out = scale * a @ b, summed over `members` batch rows. Absent factors are None."""

    stored: Stored
    a: Stack
    b: Stack
    out: Stack
    members: int
    scale: tuple[Digit, ...] | None


class Sampling(NamedTuple):
    """What the sampled product needs besides: how its sums are split, and what it adds.

    Attributes:
      segments: How many parts each member's sum has, of `steps` tiles each.
      splits: How many programs share a tile's parts. Their results lie `split_stride` apart.
      addend, weight: The blocks to add, and the batch axes of their factor. None if absent.
    """

    segments: int
    steps: int
    splits: int
    split_stride: int
    addend: Stack | None
    weight: tuple[Digit, ...] | None


def product(problem: SparseProduct, device: Device) -> jax.Array:
    batch = Batch(problem.batch_shape, problem.result.shape[: problem.pattern.batch_rank])
    return (_sample if problem.wanted == BLOCKS else _multiply)(problem, batch, device)


def _stack(
    problem: SparseProduct, operand: int, x: Shaped, batch: Batch, tiles: tuple[int, int]
) -> Stack:
    _, rows, columns, height, width = problem.pattern.layout
    if operand == BLOCKS:
        sides = map(Axis.of, (height, width), (width, 1), tiles)
        return Stack(batch.digits(x), 0, height * width, *sides)
    count, side = (rows, height) if operand == LEFT else (columns, width)
    strides = (1, count * side) if problem.is_flipped(operand) else (problem.free, 1)
    sides = map(Axis.of, (side, problem.free), strides, tiles)
    return Stack(batch.digits(x), count * side * problem.free, side * strides[0], *sides)


def _sample(problem: SparseProduct, batch: Batch, device: Device) -> jax.Array:
    pattern = problem.pattern
    left, right = problem.operand(LEFT), problem.operand(RIGHT)
    like = problem.result
    config = tuning.for_sample(pattern.layout, problem.free, like.dtype, device)
    tiles = config.rows, config.columns
    addend = problem.addend
    scale, scale_digits = factor(problem.scale, batch)
    weight, weight_digits = factor(problem.weight, batch)
    plan = ProductPlan(
        Stored.of(pattern, batch),
        _stack(problem, LEFT, left, batch, (config.rows, config.depth)),
        _stack(problem, RIGHT, right, batch, (config.columns, config.depth)).transposed(),
        _stack(problem, BLOCKS, like, batch, tiles),
        batch.members,
        scale_digits,
    )
    programs = math.prod(batch.kept) * pattern.entries
    programs *= plan.out.rows.tiles * plan.out.columns.tiles
    splits = tuning.splits(programs, batch.members * plan.a.columns.tiles, device)
    steps = ceil_div(plan.a.columns.tiles, ceil_div(splits, batch.members))
    added = None if addend is None else _stack(problem, BLOCKS, addend, batch, tiles)
    segments = ceil_div(plan.a.columns.tiles, steps)
    sampling = Sampling(segments, steps, splits, like.size, added, weight_digits)
    parts = jax.ShapeDtypeStruct((splits, *like.shape), jnp.float32 if splits > 1 else like.dtype)
    rows = pattern.rows()
    inputs = [rows, pattern.indices, left, right, scale, addend, weight]
    stored = plan.stored._replace(indptr=batch.digits(rows))
    (out,) = call(
        jflash_sample,
        inputs,
        [parts],
        programs * splits,
        config,
        device,
        plan=plan._replace(stored=stored),
        sampling=sampling,
    )
    return out.sum(0).astype(like.dtype) if splits > 1 else out[0]


@triton.jit
def jflash_sample(
    rows: tl.tensor,
    indices: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.tensor,
    addend: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    plan: tl.constexpr,
    sampling: tl.constexpr,
) -> None:
    """A program makes one tile of one block. `rows` has each entry's row, in place of `indptr`."""
    stored: tl.constexpr = plan.stored
    rest, j = digit(tl.program_id(0), plan.out.columns.tiles)
    rest, i = digit(rest, plan.out.rows.tiles)
    rest, entry = digit(rest, stored.entries)
    rest, split = digit(rest, sampling.splits)
    first = rest * plan.members
    multiplier = load_factor(scale, plan.scale, first)

    total = tl.zeros((plan.out.rows.tile, plan.out.columns.tile), tl.float32)
    for part in range(split, plan.members * sampling.segments, sampling.splits):
        member, segment = digit(tl.cast(part, tl.int32), sampling.segments)
        b = first + member
        row = tl.load(batch_start(rows, stored.indptr, b) + entry)
        column = clipped(
            tl.load(batch_start(indices, stored.indices, b) + entry), stored.columns - 1
        )
        start = segment * sampling.steps
        stop = tl.minimum(start + sampling.steps, plan.a.columns.tiles)
        stop = tl.where(row < stored.rows, stop, start)  # A spare entry takes no steps.
        group, row = digit(row, stored.group_rows)
        x = matrix(left, plan.a, b, group, row)
        y = matrix(right, plan.b, b, group, column)
        for step in range(start, stop):
            k = tl.cast(step, tl.int32)
            total = _dot(_load(x, plan.a, i, k), _load(y, plan.b, k, j), total)

    total = _scaled(total, multiplier, plan.scale)
    if sampling.addend is not None:
        is_used = tl.load(batch_start(rows, stored.indptr, first) + entry) < stored.rows
        where, exists = tile(matrix(addend, sampling.addend, first, 0, entry), plan.out, i, j)
        values = tl.load(where, exists & is_used & (split == 0), 0.0).to(tl.float32)
        total += _scaled(values, load_factor(weight, sampling.weight, first), sampling.weight)
    out += split.to(tl.int64) * sampling.split_stride
    _store(matrix(out, plan.out, first, 0, entry), plan.out, i, j, total)


def _multiply(problem: SparseProduct, batch: Batch, device: Device) -> jax.Array:
    pattern = problem.pattern
    wanted = problem.wanted
    like = problem.result
    places = None
    if wanted == RIGHT:
        pattern, places = pattern.transposed()
    kept = math.prod(batch.kept)
    config = tuning.for_multiply(pattern.layout, problem.free, kept, like.dtype, device)
    other = RIGHT if wanted == LEFT else LEFT
    tiles = config.rows, config.depth
    blocks = problem.operand(BLOCKS)
    dense = problem.operand(other)
    a = _stack(problem, BLOCKS, blocks, batch, tiles if wanted == LEFT else tiles[::-1])
    scale, scale_digits = factor(problem.scale, batch)
    plan = ProductPlan(
        Stored.of(pattern, batch),
        a if wanted == LEFT else a.transposed(),
        _stack(problem, other, dense, batch, (config.depth, config.columns)),
        _stack(problem, wanted, like, batch, (config.rows, config.columns)),
        batch.members,
        scale_digits,
    )
    programs = kept * plan.stored.rows * plan.out.rows.tiles * plan.out.columns.tiles
    inputs = [pattern.indptr, pattern.indices, places, blocks, dense, scale]
    has_places = places is not None
    (out,) = call(
        jflash_multiply, inputs, [like], programs, config, device, plan=plan, has_places=has_places
    )
    return out


@triton.jit
def jflash_multiply(
    indptr: tl.tensor,
    indices: tl.tensor,
    places: tl.tensor,
    blocks: tl.tensor,
    dense: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    plan: tl.constexpr,
    has_places: tl.constexpr,
) -> None:
    """A program makes one tile of the result. Neighbours share columns, which stay in the cache.

    `places` says where the entries of a transposed pattern are stored.
    """
    stored: tl.constexpr = plan.stored
    rest, i = digit(tl.program_id(0), plan.out.rows.tiles)
    rest, row = digit(rest, stored.group_rows)
    rest, j = digit(rest, plan.out.columns.tiles)
    rest, group = digit(rest, stored.rows // stored.group_rows)
    first = rest * plan.members
    multiplier = load_factor(scale, plan.scale, first)

    total = tl.zeros((plan.out.rows.tile, plan.out.columns.tile), tl.float32)
    for member in range(plan.members):
        b = first + member
        start, count = span(indptr, stored, b, group * stored.group_rows + row)
        for step in range(count * plan.a.columns.tiles):
            entry, k = digit(tl.cast(step, tl.int32), plan.a.columns.tiles)
            entry += start
            column = clipped(
                tl.load(batch_start(indices, stored.indices, b) + entry), stored.columns - 1
            )
            if has_places:
                entry = tl.load(batch_start(places, stored.indices, b) + entry)
            x = _load(matrix(blocks, plan.a, b, 0, entry), plan.a, i, k)
            y = _load(matrix(dense, plan.b, b, group, column), plan.b, k, j)
            total = _dot(x, y, total)

    total = _scaled(total, multiplier, plan.scale)
    _store(matrix(out, plan.out, first, group, row), plan.out, i, j, total)


@triton.jit
def _load(start: tl.tensor, stack: Stack, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    where, exists = tile(start, stack, i, j)
    return tl.load(where, exists, 0.0)


@triton.jit
def _store(start: tl.tensor, stack: Stack, i: tl.tensor, j: tl.tensor, x: tl.tensor) -> None:
    where, exists = tile(start, stack, i, j)
    tl.store(where, x.to(start.dtype.element_ty), exists)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """a @ b + total. Operands of float32 are split into bfloat16 parts, and keep all 24 bits."""
    return tl.dot(a, b, total, input_precision="bf16x6" if a.dtype.is_fp32() else "tf32")


@triton.jit
def _scaled(x: tl.tensor, multiplier: tl.tensor, digits: tl.constexpr) -> tl.tensor:
    """x * multiplier, where a multiplier of 0 hides NaN too."""
    # A pattern's check always passes a multiplier, which as a rule is 1. The branch skips that.
    if digits is not None and multiplier != 1:
        x = tl.where(multiplier == 0, 0.0, x * multiplier)
    return x
