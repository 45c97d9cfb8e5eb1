"""The softmax over the stored elements of each row, and its backward pass and tangent.

A program takes a few rows in steps. The last step stays in registers, so a row that fits one step
is read once. Earlier steps are read again, latest first, while the cache still holds them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jflash._backends.base import Device, sum_like
from jflash._backends.triton.launch import call
from jflash._backends.triton.terms import LOG2_E
from jflash._backends.triton.tile import strided
from jflash._jax.numbers import Numeric
from jflash._sizes import Shaped
from jflash.sparse._problem import Pattern, SoftmaxGradients, SparseSoftmax, batch_shape
from jflash.sparse._triton import tuning
from jflash.sparse._triton.stacks import (
    Axis,
    Batch,
    Digit,
    Stored,
    batch_start,
    clipped,
    digit,
    factor,
    load_factor,
    span,
)


class RelativeLogits(NamedTuple):
    """The relative logits or their gradient: [batch, groups, rows, size]."""

    batch: tuple[Digit, ...]
    group_stride: int
    size: int


class SoftmaxPlan(NamedTuple):
    """The compile-time constant that describes a launch to either kernel.

    Attributes:
      stored: The pattern.
      rows, columns: The axes of a block.
      tiles_a_step: How many tiles a step takes, from neighbouring blocks.
      blocks, d_result, out, scale: The batch axes of these arrays. A scale of 1 has None.
      relative: The relative logits, or in the backward pass their gradient.
      is_causal: As in `SparseSoftmax`.
      may_be_void: Whether the pattern may have been malformed. See `_voided`.
      is_tangent: Whether the backward kernel makes a tangent, from that of the blocks.
    """

    stored: Stored
    rows: Axis
    columns: Axis
    tiles_a_step: int
    blocks: tuple[Digit, ...]
    d_result: tuple[Digit, ...]
    out: tuple[Digit, ...]
    scale: tuple[Digit, ...] | None
    relative: RelativeLogits | None
    is_causal: bool
    may_be_void: bool
    is_tangent: bool


class SoftmaxRows(NamedTuple):
    """The rows that one program takes.

    Attributes:
      b: The batch row.
      row: The row of blocks.
      i: The tile within its height.
      first, count: The entries of that row of blocks.
      used: How many entries all rows have. It is negative if the pattern is void.
    """

    b: tl.tensor
    row: tl.tensor
    i: tl.tensor
    first: tl.tensor
    count: tl.tensor
    used: tl.tensor


def softmax(problem: SparseSoftmax, device: Device) -> jax.Array:
    problem = dataclasses.replace(problem, pattern=_voided(problem.pattern))
    inputs = [problem.blocks, problem.relative]
    (out,) = _launch(jflash_softmax, problem, inputs, [problem.result], problem.relative, device)
    return out


def softmax_backward(
    problem: SparseSoftmax, d_result: jax.Array, device: Device
) -> SoftmaxGradients:
    problem = dataclasses.replace(problem, pattern=_voided(problem.pattern))
    blocks = problem.blocks
    relative = problem.relative
    batch = batch_shape((problem, d_result), problem.pattern.batch_rank)

    def summands(like: jax.Array, *groups: int) -> jax.ShapeDtypeStruct:
        """A gradient for each batch row and group. Those that XLA must add up are float32."""
        shape = *batch, *groups, *like.shape[len(batch) + len(groups) :]
        return jax.ShapeDtypeStruct(shape, like.dtype if shape == like.shape else jnp.float32)

    table = None if relative is None else summands(relative, problem.pattern.layout.groups)
    inputs = [blocks, d_result]
    outputs = [summands(blocks), table]
    d_blocks, d_table = _launch(jflash_softmax_backward, problem, inputs, outputs, table, device)
    return sum_like(d_blocks, blocks), None if relative is None else sum_like(d_table, relative)


def softmax_tangent(problem: SparseSoftmax, d_blocks: jax.Array, device: Device) -> jax.Array:
    problem = dataclasses.replace(problem, pattern=_voided(problem.pattern))
    batch = batch_shape((problem, d_blocks), problem.pattern.batch_rank)
    inputs = [problem.blocks, d_blocks]
    outputs = [jax.ShapeDtypeStruct(batch + d_blocks.shape[-3:], problem.blocks.dtype), None]
    kernel = jflash_softmax_backward
    return _launch(kernel, problem, inputs, outputs, None, device, is_tangent=True)[0]


def _voided(pattern: Pattern) -> Pattern:
    """A malformed matrix gets an `indptr` of -1: its rows are empty, and its spare blocks NaN."""
    if not pattern.needs_check:
        return pattern
    indptr = jnp.where(pattern.is_malformed()[..., None], -1, pattern.indptr)
    return dataclasses.replace(pattern, indptr=indptr)


def _launch(
    kernel: triton.JITFunction,
    problem: SparseSoftmax,
    inputs: list[Numeric],
    outputs: Sequence[jax.ShapeDtypeStruct | None],
    table: Shaped | None,
    device: Device,
    is_tangent: bool = False,
) -> list[jax.Array]:
    """Adds the pattern and the scale to `inputs`. `table` is the plan's `relative`."""
    pattern = problem.pattern
    is_backward = kernel is jflash_softmax_backward
    height, width = pattern.layout[-2:]
    out = outputs[0]
    assert out is not None
    batch = Batch(out.shape[:-3], kept=out.shape[:-3])
    config = tuning.for_softmax(problem, is_backward)
    scale, scale_digits = factor(problem.scale, batch)
    relative = None
    if table is not None:
        stride = math.prod(table.shape[-2:]) if table.shape[-3] > 1 else 0
        relative = RelativeLogits(batch.digits(table), stride, table.shape[-1])
    plan = SoftmaxPlan(
        Stored.of(pattern, batch),
        Axis.of(height, width, config.rows),
        Axis.of(width, 1, config.columns),
        config.depth,
        batch.digits(problem.blocks),
        batch.digits(inputs[-1]) if is_backward else (),
        batch.digits(out),
        scale_digits,
        relative,
        problem.is_causal,
        pattern.needs_check,
        is_tangent,
    )
    programs = math.prod(batch.shape) * plan.stored.rows * plan.rows.tiles
    zeroed = (1,) if is_backward and table is not None else ()
    inputs = [pattern.indptr, pattern.indices, *inputs, scale]
    return call(kernel, inputs, outputs, programs, config, device, zeroed, plan=plan)


@triton.jit
def jflash_softmax(
    indptr: tl.tensor,
    indices: tl.tensor,
    blocks: tl.tensor,
    relative: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    plan: tl.constexpr,
) -> None:
    mine, last = _my_rows(indptr, plan)
    blocks = batch_start(blocks, plan.blocks, mine.b)
    out = batch_start(out, plan.out, mine.b)
    sources = blocks, indices, relative, load_factor(scale, plan.scale, mine.b)

    most = tl.full((plan.rows.tile, 1, 1), float("-inf"), tl.float32)
    total = tl.zeros_like(most)
    for step in range(last):
        most, total, _ = _take_in(_logits(sources, mine, step, plan), most, total)
    most, total, weights = _take_in(_logits(sources, mine, last, plan), most, total)

    most = _finite(most)
    inverse = 1 / tl.where(total == 0, 1.0, total)
    _store(out, mine, last, weights * inverse, plan)
    for step in range(last - 1, -1, -1):
        _store(out, mine, step, _exp(_logits(sources, mine, step, plan) - most) * inverse, plan)
    _clear_spare(out, mine, plan)


@triton.jit
def jflash_softmax_backward(
    indptr: tl.tensor,
    indices: tl.tensor,
    result: tl.tensor,
    d_result: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    d_relative: tl.tensor,
    plan: tl.constexpr,
) -> None:
    mine, last = _my_rows(indptr, plan)
    result = batch_start(result, plan.blocks, mine.b)
    d_result = batch_start(d_result, plan.d_result, mine.b)
    out = batch_start(out, plan.out, mine.b)
    targets = out, indices, d_relative, load_factor(scale, plan.scale, mine.b)

    delta = tl.zeros((plan.rows.tile, 1, 1), tl.float32)
    for step in range(last):
        earlier, d_earlier = _load_both(result, d_result, mine, step, plan)
        delta += _row_sums(earlier * d_earlier)
    weights, d_weights = _load_both(result, d_result, mine, last, plan)
    delta += _row_sums(weights * d_weights)

    _store_gradients(targets, mine, last, weights * (d_weights - delta), plan)
    for step in range(last - 1, -1, -1):
        earlier, d_earlier = _load_both(result, d_result, mine, step, plan)
        _store_gradients(targets, mine, step, earlier * (d_earlier - delta), plan)
    _clear_spare(out, mine, plan)


@triton.jit
def _my_rows(indptr: tl.tensor, plan: SoftmaxPlan) -> tl.tuple:
    """This program's rows, and their last step."""
    stored: tl.constexpr = plan.stored
    rest, i = digit(tl.program_id(0), plan.rows.tiles)
    b, row = digit(rest, stored.rows)
    first, count = span(indptr, stored, b, row)
    used = tl.load(batch_start(indptr, stored.indptr, b) + stored.rows)
    last = tl.maximum(count * plan.columns.tiles - 1, 0) // plan.tiles_a_step
    return SoftmaxRows(b, row, i, first, count, used), last


@triton.jit
def _within(mine: SoftmaxRows, step: tl.tensor, plan: SoftmaxPlan) -> tl.tuple:
    """Where a step's elements lie, as indices that broadcast to [rows, tiles, columns].

    Returns:
      Their entries, counted from the row's first. Their rows and their columns within a block. And
      which of them exist.
    """
    tiles = step * plan.tiles_a_step + tl.arange(0, plan.tiles_a_step)[None, :, None]
    rows = mine.i * plan.rows.tile + tl.arange(0, plan.rows.tile)[:, None, None]
    columns = tl.arange(0, plan.columns.tile)[None, None, :]
    if plan.columns.tiles > 1:
        columns += tiles % plan.columns.tiles * plan.columns.tile
    entries = tiles // plan.columns.tiles
    exists = entries < mine.count
    if plan.rows.size % plan.rows.tile != 0:
        exists &= rows < plan.rows.size
    if plan.columns.size % plan.columns.tile != 0:
        exists &= columns < plan.columns.size
    return entries, rows, columns, exists


@triton.jit
def _addresses(
    blocks: tl.tensor, mine: SoftmaxRows, step: tl.tensor, plan: SoftmaxPlan
) -> tl.tuple:
    entries, rows, columns, exists = _within(mine, step, plan)
    size: tl.constexpr = plan.rows.size * plan.columns.size
    if plan.stored.columns * size >= 2**30:
        entries, rows = entries.to(tl.int64), rows.to(tl.int64)
    offsets = entries * size + rows * plan.columns.size + columns
    return blocks + mine.first.to(tl.int64) * size + offsets, exists


@triton.jit
def _load(blocks: tl.tensor, mine: SoftmaxRows, step: tl.tensor, plan: SoftmaxPlan) -> tl.tensor:
    where, exists = _addresses(blocks, mine, step, plan)
    return tl.load(where, exists, 0.0).to(tl.float32)


@triton.jit
def _load_both(
    result: tl.tensor, d_result: tl.tensor, mine: SoftmaxRows, step: tl.tensor, plan: SoftmaxPlan
) -> tl.tuple:
    weights = _load(result, mine, step, plan)
    d_weights = _load(d_result, mine, step, plan)
    if plan.is_tangent:  # A logit of -inf may have a tangent that is not finite either.
        d_weights = tl.where(weights == 0, 0.0, d_weights)
    return weights, d_weights


@triton.jit
def _store(
    blocks: tl.tensor, mine: SoftmaxRows, step: tl.tensor, x: tl.tensor, plan: SoftmaxPlan
) -> None:
    where, exists = _addresses(blocks, mine, step, plan)
    tl.store(where, x.to(blocks.dtype.element_ty), exists)


@triton.jit
def _places(indices: tl.tensor, mine: SoftmaxRows, step: tl.tensor, plan: SoftmaxPlan) -> tl.tuple:
    """Each row's m within its group, and where the diagonal n = m is among each block's columns."""
    rows = _within(mine, step, plan)[1]
    # With three axes, Triton would load each index once for every element.
    entries = (step * plan.tiles_a_step + tl.arange(0, plan.tiles_a_step)) // plan.columns.tiles
    where = batch_start(indices, plan.stored.indices, mine.b) + mine.first + entries
    column = clipped(tl.load(where, entries < mine.count, 0), plan.stored.columns - 1)
    m = mine.row % plan.stored.group_rows * plan.rows.size + rows
    return m, m - column[None, :, None] * plan.columns.size


@triton.jit
def _relative(
    table: tl.tensor, indices: tl.tensor, mine: SoftmaxRows, step: tl.tensor, plan: SoftmaxPlan
) -> tl.tuple:
    """Each element's address in the relative logits, and whether it has one."""
    relative: tl.constexpr = plan.relative
    size: tl.constexpr = relative.size
    m, diagonal = _places(indices, mine, step, plan)
    _, _, columns, exists = _within(mine, step, plan)
    ahead = columns - diagonal
    group = (mine.row // plan.stored.group_rows).to(tl.int64)
    table = batch_start(table, relative.batch, mine.b) + group * relative.group_stride
    has_one = exists & (ahead > -size) & (ahead <= 0)
    return table + (m.to(tl.int64) * size + (size - 1)) + ahead, has_one


@triton.jit
def _logits(sources: tl.tuple, mine: SoftmaxRows, step: tl.tensor, plan: SoftmaxPlan) -> tl.tensor:
    blocks, indices, relative, scale = sources
    where, is_seen = _addresses(blocks, mine, step, plan)
    logits = tl.load(where, is_seen, float("-inf")).to(tl.float32)
    if plan.scale is not None:
        # A plain product might fuse with a later subtraction, and then the largest logit would not
        # cancel its own rounded value.
        logits = tl.fma(logits, scale, 0.0)
    if plan.relative is not None:
        where, has_one = _relative(relative, indices, mine, step, plan)
        logits += tl.load(where, has_one, 0.0).to(tl.float32)
    if plan.is_causal:
        is_seen &= _within(mine, step, plan)[2] <= _places(indices, mine, step, plan)[1]
    if plan.scale is not None or plan.is_causal:
        logits = tl.where(is_seen, logits, float("-inf"))
    return logits


@triton.jit
def _take_in(logits: tl.tensor, most: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The online softmax: the rows' new maxima and sums, and these logits' weights."""
    higher = tl.maximum(most, tl.max(tl.max(logits, 2, keep_dims=True), 1, keep_dims=True))
    weights = _exp(logits - _finite(higher))
    return higher, total * _exp(most - _finite(higher)) + _row_sums(weights), weights


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` would spend three more instructions on subnormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def _finite(most: tl.tensor) -> tl.tensor:
    return tl.where(most == float("-inf"), 0.0, most)


@triton.jit
def _row_sums(x: tl.tensor) -> tl.tensor:
    """One axis at a time. Triton 3.6 adds up the wrong lanes if a reshape has joined them."""
    return tl.sum(tl.sum(x, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _store_gradients(
    targets: tl.tuple, mine: SoftmaxRows, step: tl.tensor, d_logits: tl.tensor, plan: SoftmaxPlan
) -> None:
    out, indices, d_relative, scale = targets
    _store(out, mine, step, d_logits if plan.scale is None else d_logits * scale, plan)
    if plan.relative is not None:
        where, has_one = _relative(d_relative, indices, mine, step, plan)
        tl.store(where, d_logits.to(d_relative.dtype.element_ty), has_one)


@triton.jit
def _clear_spare(out: tl.tensor, mine: SoftmaxRows, plan: SoftmaxPlan) -> None:
    """Fills the entries that no row owns. A batch row's programs take turns, by 1,024 elements."""
    stored: tl.constexpr = plan.stored
    size: tl.constexpr = plan.rows.size * plan.columns.size
    turn = (mine.row * plan.rows.tiles + mine.i).to(tl.int64)
    start = clipped(mine.used, stored.entries).to(tl.int64) * size + turn * 1024
    filler = tl.where(mine.used < 0, float("nan"), 0.0) if plan.may_be_void else 0.0
    for offset in range(start, stored.entries * size, stored.rows * plan.rows.tiles * 1024):
        places = offset + strided(1024, 1)
        tl.store(out + places, filler, places < stored.entries * size)
