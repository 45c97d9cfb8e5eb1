"""Launches the reduction kernel."""

import dataclasses

import jax

from jflash._backends.gpu.backward import SCORE, VALUE, BackwardPass
from jflash._backends.hopper import tuning
from jflash._backends.hopper.offsets import in_base_2
from jflash._backends.hopper.reduction_kernel import ReductionKernel
from jflash._backends.hopper.reduction_wide import WideReductionKernel, order_of_columns
from jflash._backends.hopper.walking import WalkInputs, WalkShared
from jflash._backends.mosaic import tile_scheduler
from jflash._backends.mosaic.launch import Role, launch
from jflash._backends.mosaic.masking import MaskTests
from jflash._backends.mosaic.pipeline import Pipeline, landing_barrier
from jflash._backends.mosaic.relay import Relay
from jflash._backends.mosaic.slices import SliceRing
from jflash._backends.mosaic.tensor import GlobalTensor
from jflash._backends.mosaic.terms import TermOperands
from jflash._backends.mosaic.tile import Ref
from jflash._backends.mosaic.tile_scheduler import TileScheduler
from jflash._jax.numbers import round_up
from jflash._problem.problem import Problem
from jflash._schedule.walks import Schedule
from jflash._sizes import Side
from jflash._static import StaticFloat


def launch_reduction(
    backward: BackwardPass,
    side: Side,
    by_tile: bool,
    schedule: Schedule,
    scheduler: TileScheduler,
    outputs: dict[str, Ref],
    delta: jax.Array,
) -> dict[str, jax.Array]:
    """`BackwardPass.reduction`. For wide heads, a sum along keys may also be dK or dV."""
    problem = backward.problem
    tile = schedule.tile
    config = tuning.reduction(problem, by_tile)
    length = round_up(problem.sizes.T, tile.queries)
    peak, log_sum = in_base_2(backward.normaliser, problem)
    per_query = {"peak": peak, "minus log_sum": -log_sum, "delta": delta}
    per_query = {name: x[..., :length] for name, x in per_query.items()}
    terms = TermOperands.of(problem, tile, side, per_query=per_query)
    arrays = (problem.query, backward.d_result.out), (problem.key, problem.value)
    tensors = [
        tuple(GlobalTensor.of(x, backward.idle[each], tile[each]) for x in arrays[each])
        for each in Side
    ]
    # Only dQ and dK take a work tile's scale, and those `by_tile` are not the batch's.
    scaled = dataclasses.replace(problem, scale=StaticFloat(1)) if by_tile else problem
    is_wide = tuning.is_wide(problem.sizes)
    shared = (_for_wide_heads if is_wide else _for_other_heads)(problem, config, terms, outputs)

    def roles(
        inputs: WalkInputs,
        outputs: dict[str, Ref],
        shared: WalkShared,
        counter: Ref | None,
    ) -> list[Role]:
        kernel = WideReductionKernel if is_wide else ReductionKernel
        return kernel(scheduler, counter, inputs, shared, config, outputs).roles()

    name = "jflash_reduction"
    if by_tile:
        name = "jflash_bias" if "bias" in outputs else "jflash_diagonals"
    sums, _ = launch(
        name,
        roles,
        WalkInputs(
            rows=tensors[side][: len(shared.rows)],
            columns=tensors[side.other],
            tests=MaskTests.of(schedule),
            terms=terms,
            tables=scheduler.tables(scaled, schedule),
        ),
        outputs,
        shared,
        updated=scheduler.new_counter(),
        warpgroups=3,
        blocks=scheduler.blocks,
    )
    return sums


def _for_other_heads(
    problem: Problem, config: tuning.ReductionConfig, terms: TermOperands, _: dict[str, Ref]
) -> WalkShared:
    def pair_of_pipelines(stages: int, rows: int) -> tuple[Pipeline, ...]:
        return tuple(
            Pipeline.of_loads(stages, rows, size, problem.query.dtype, readers=2)
            for size in (problem.sizes.H, problem.sizes.Hv)
        )

    return WalkShared(
        rows=pair_of_pipelines(config.row_stages, config.rows),
        columns=pair_of_pipelines(config.stages, config.columns),
        ring=None,
        relay=None,
        terms=terms.pipelines(config.stages, config.bias_stages, readers=2, bias_readers=2),
        work_tiles=tile_scheduler.announcements(readers=2),
        landed=landing_barrier(),
    )


def _for_wide_heads(
    problem: Problem, config: tuning.ReductionConfig, terms: TermOperands, outputs: dict[str, Ref]
) -> WalkShared:
    dtype = problem.query.dtype
    makes_dv = VALUE in outputs
    has_follower = makes_dv or SCORE in outputs
    widths = [tuning.slice_widths(size) for size in (problem.sizes.H, problem.sizes.Hv)]
    slots = config.slots(problem, makes_dv)
    return WalkShared(
        rows=tuple(
            Pipeline.of_loads(1, config.rows, sum(each), dtype, readers=1)
            for each in (widths[:1] if makes_dv else widths)
        ),
        columns=(),
        ring=SliceRing(
            Pipeline.of_loads(slots, config.columns, tuning.SLICE, dtype, readers=1),
            tuple(widths[i] for i in order_of_columns(makes_dv)),
        ),
        relay=Relay.of(config.columns, dtype) if has_follower else None,
        terms=terms.pipelines(config.stages, config.bias_stages, readers=1, bias_readers=1),
        work_tiles=tile_scheduler.announcements(readers=1 + has_follower),
        landed=landing_barrier(),
    )
