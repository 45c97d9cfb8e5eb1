"""The kernel for the tangent of the backward pass. `gpu/curvature.py` has its arithmetic."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import triton
import triton.language as tl

from jflash._backends.base import Device
from jflash._backends.gpu.curvature import CurvaturePass
from jflash._backends.triton import derivative_tuning, terms, tuning
from jflash._backends.triton.backward import normaliser_inputs
from jflash._backends.triton.backward_kernel import TileProducts, of_queries, recompute
from jflash._backends.triton.launch import call, for_products
from jflash._backends.triton.operands import held, product_of_chunks, product_tangent, store_sum
from jflash._backends.triton.plan import TiledTensor, make_plan
from jflash._backends.triton.tables import load_table
from jflash._backends.triton.tile import (
    KEY,
    QUERY,
    Buffers,
    TileIndex,
    operand,
    product,
    rounded,
    row_offsets,
    scores_of_chunks,
    zero_chunks,
)
from jflash._backends.triton.walk import bounds_of, may_be_idle, take_work_tile, tile_at
from jflash._problem.problem import Direction, Gradients, Problem, Result
from jflash._schedule.walks import Schedule, TileShape
from jflash._sizes import Side


class _SidePlan(NamedTuple):
    """(Q, dO) or (K, V), and which of the two has a tangent."""

    first: TiledTensor
    second: TiledTensor
    moves_first: bool
    moves_second: bool


class _Tensors(NamedTuple):
    """Pointers to one side's tensors, or their tiles. A tile of zeros is an empty tuple."""

    first: tl.tensor
    second: tl.tensor
    first_tangent: tl.tensor
    second_tangent: tl.tensor


class TritonCurvature(CurvaturePass):
    @classmethod
    def run(
        cls,
        problem: Problem,
        result: Result,
        d_result: Result,
        direction: Direction,
        device: Device,
    ) -> Gradients:
        def as_multiplied(arrays: Gradients) -> Gradients:
            tensors = arrays.keys() & {"query", "key", "value"}
            return arrays | {name: for_products(arrays[name], problem) for name in tensors}

        d_result, turned = (
            each.map_outputs(lambda x: for_products(x, problem))
            for each in (d_result, direction.d_result)
        )
        direction = Direction(as_multiplied(direction.arrays), direction.result, turned)
        problem = problem.with_arrays(as_multiplied(problem.arrays()))
        return super().run(problem, result, d_result, direction, device)

    def tile(self, side: Side) -> TileShape:
        return self._config.tile(side)

    def launch(
        self,
        side: Side,
        schedule: Schedule,
        heads: int,
        delta_tangent: jax.Array,
        row_sums: jax.Array | None,
        shapes: Sequence[jax.ShapeDtypeStruct],
    ) -> tuple[jax.Array, jax.Array]:
        problem, config = self.problem, self._config
        chunks = tuning.head_chunks(problem, config)
        owners = problem.sizes.B, heads
        plan, buffers = make_plan(problem, schedule, side, owners, self.device, self.idle, chunks)
        tiled = (plan.queries, plan.outs), (plan.keys, plan.values)
        tensors, sides = [], []
        for each in (side, side.other):
            own, tangents = self.tensors(each)
            tensors += [*own, *tangents]
            sides.append(_SidePlan(*tiled[each], *(x is not None for x in tangents)))
        for_rows = *normaliser_inputs(self), self.delta, self.lse_tangent, delta_tangent, row_sums
        first, second = call(
            jflash_curvature,
            [*tensors, *for_rows, *buffers],
            shapes,
            plan.work.work_tiles,
            config,
            self.device,
            may_fuse=plan.may_fuse,
            plan=plan,
            rows=sides[0],
            columns=sides[1],
            stored=tuple(x._replace(heads=heads) for x in tiled[side]),
            moves_weights=self.moves_weights,
        )
        return first, second

    @property
    def _config(self) -> tuning.TritonConfig:
        return derivative_tuning.of(self.problem, self.device).curvature


@triton.jit
def jflash_curvature(
    row_first: tl.tensor,
    row_second: tl.tensor,
    row_first_tangent: tl.tensor,
    row_second_tangent: tl.tensor,
    column_first: tl.tensor,
    column_second: tl.tensor,
    column_first_tangent: tl.tensor,
    column_second_tangent: tl.tensor,
    any_peak: tl.tensor,
    peak: tl.tensor,
    log_sum: tl.tensor,
    delta: tl.tensor,
    lse_tangent: tl.tensor,
    delta_tangent: tl.tensor,
    row_sums: tl.tensor,
    walks: tl.tensor,
    masks: tl.tensor,
    bits: tl.tensor,
    flags: tl.tensor,
    words: tl.tensor,
    matrix: tl.tensor,
    first_out: tl.tensor,
    second_out: tl.tensor,
    plan: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    stored: tl.constexpr,
    moves_weights: tl.constexpr,
) -> None:
    """Along queries it makes dQ' and e, and along keys dK' and dV'. A head is one chunk."""
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    work, walk = take_work_tile(buffers, plan)
    dtype: tl.constexpr = row_first.dtype.element_ty
    has_peaks = tl.load(any_peak) != 0
    heads: tl.constexpr = plan.queries.heads // plan.work.heads
    start = TileIndex(work.batch, work.head * heads, work.row, work.row)
    of_rows = _Tensors(row_first, row_second, row_first_tangent, row_second_tangent)
    of_columns = _Tensors(column_first, column_second, column_first_tangent, column_second_tangent)
    own = _tiles(of_rows, rows, buffers, start, work.row, True)
    scale = load_table("scale", buffers, start, plan)
    bounds = bounds_of(buffers, start, plan)

    first = zero_chunks(columns.first, plan)[0]
    second = zero_chunks(columns.second if plan.side == KEY else columns.first, plan)[0]
    totals = tl.zeros((plan.rows,), tl.float32)
    gained = totals
    for head in range(heads):
        for step in range(walk.count):
            at = TileIndex(work.batch, start.head + head, work.row, tile_at(walk, step, plan))
            met = _tiles(of_columns, columns, buffers, at, at.column, may_be_idle(walk, step, plan))
            scores = scores_of_chunks(own.first, met.first, plan)
            rates = product_tangent(
                own.first,
                own.first_tangent,
                met.first,
                met.first_tangent,
                rows.moves_first,
                columns.moves_first,
                plan,
            )
            d_weights = product_of_chunks(own.second, met.second, None, plan)
            d_turned = product_tangent(
                own.second,
                own.second_tangent,
                met.second,
                met.second_tangent,
                rows.moves_second,
                columns.moves_second,
                plan,
            )
            tile = TileProducts(scores, d_weights, scale, bounds, has_peaks)
            weights, d_logits, d_scores = recompute(
                tile, peak, log_sum, delta, buffers, at, walk, step, plan
            )
            slope, bend = terms.capped_derivatives(scores, scale, plan)
            rates *= scale * slope
            leads = rates - of_queries(lse_tangent, at, plan)
            d_turned = terms.dropped(d_turned, buffers, at, plan)
            moved = d_logits * leads + weights * (d_turned - of_queries(delta_tangent, at, plan))
            if plan.side == QUERY:
                totals += tl.sum(moved, 1)
            if plan.soft_cap is not None:
                moved = moved * slope + d_logits * rates * bend
            if plan.side == QUERY and plan.products != "exact":
                gained += tl.sum(rounded(moved, dtype) - moved, 1)

            first = product(operand(moved, dtype, plan), met.first[0], first, plan)
            if columns.moves_first:
                first = product(operand(d_scores, dtype, plan), met.first_tangent[0], first, plan)
            if plan.side == QUERY:
                second = product(operand(weights * slope, dtype, plan), met.first[0], second, plan)
            else:
                kept = terms.dropped(weights, buffers, at, plan)
                if moves_weights:
                    turned = operand(kept * leads, dtype, plan)
                    second = product(turned, met.second[0], second, plan)
                if columns.moves_second:
                    kept = operand(kept, dtype, plan)
                    second = product(kept, met.second_tangent[0], second, plan)

    if plan.side == QUERY:
        error = totals - tl.reshape(of_queries(row_sums, work, plan), (plan.rows,))
        tl.store(second_out + row_offsets(work, plan), error)
        first -= (error + gained)[:, None] * second
    else:
        store_sum(second_out, stored[1], work, (second,), plan.gain)
    store_sum(first_out, stored[0], work, (first,), scale * plan.gain)


@triton.jit
def _tiles(
    pointers: _Tensors,
    side: _SidePlan,
    buffers: Buffers,
    at: TileIndex,
    tile: tl.tensor,
    has_idle: tl.tensor,
) -> _Tensors:
    return _Tensors(
        held(pointers.first, side.first, buffers, at, tile, has_idle),
        held(pointers.second, side.second, buffers, at, tile, has_idle),
        held(pointers.first_tangent, side.first, buffers, at, tile, has_idle, side.moves_first),
        held(pointers.second_tangent, side.second, buffers, at, tile, has_idle, side.moves_second),
    )
