"""Launches the backward pass's kernels."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jflash._backends.gpu import backward, limits
from jflash._backends.hopper import accumulator, backward_kernel, tuning
from jflash._backends.hopper.backward_block import (
    BackwardBlock,
    BackwardInputs,
    BackwardOutputs,
    BackwardShared,
)
from jflash._backends.hopper.reduction_kernel import (
    ReductionInputs,
    ReductionKernel,
    ReductionShared,
)
from jflash._backends.mosaic import stream_k, tile_scheduler
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.launch import Role, launch
from jflash._backends.mosaic.masking import MaskTests
from jflash._backends.mosaic.pipeline import GlobalTensor, Pipeline, landing_barrier
from jflash._backends.mosaic.stream_k import StreamK
from jflash._backends.mosaic.terms import TermOperands
from jflash._backends.mosaic.tile import Ref, Tile
from jflash._backends.mosaic.tile_scheduler import TileScheduler
from jflash._jax.numbers import ceil_div, round_up
from jflash._problem.problem import Problem, Result
from jflash._schedule.walks import Schedule, TileShape
from jflash._sizes import Side
from jflash._static import StaticFloat

#: Walks that differ by more steps than this count as unequal.
_FAR_APART = 32


class HopperBackward(backward.BackwardPass):
    @classmethod
    def prepare(
        cls, problem: Problem, result: Result, d_result: Result
    ) -> tuple[jax.Array | None, jax.Array | None]:
        """Neither, if the reduction kernel or a single tile of keys makes dQ."""
        if backward.needs_reduction(problem):
            return None, None
        if tuning.backward(problem, makes_dq=True).stores_dq(problem):
            return None, None
        return accumulator.prepare(problem, result, d_result.out)

    def most_heads_a_work_tile(self, schedule: Schedule) -> int:
        """Two, on long and unequal walks such as causal ones.

        There a block reads the queries that its neighbour read two steps earlier, times the number
        of heads. With more heads, those queries and their dQ leave L2 in between. But the parts of
        dK and dV take memory: a group of four gains too little for that, and with more keys than
        queries they outgrow dQ's accumulator.
        """
        _, T, S, N, K, *_ = self.problem.sizes
        counts = schedule.walks.count
        drifts = isinstance(counts, np.ndarray) and counts.max() - counts.min() > _FAR_APART
        return 2 if drifts and N > 4 * K and S <= T else super().most_heads_a_work_tile(schedule)

    def key_tile(self) -> TileShape:
        return tuning.backward(self.problem, makes_dq=not self.reduces_d_query).tile

    def along_keys(
        self, schedule: Schedule, heads: int
    ) -> tuple[jax.Array | None, jax.Array, jax.Array]:
        problem = self.problem
        cores = self.device.cores
        B, T, S, _, K, H, Hv = problem.sizes
        config = tuning.backward(problem, makes_dq=not self.reduces_d_query)
        split = None
        if stream_k.is_faster(schedule, B, heads, cores, ceil_div(T, 64)):
            split = StreamK.of(schedule, B, heads, cores).for_adding_up(schedule)
        scheduler = split or TileScheduler.of(schedule, B, heads, cores)
        inputs = self._inputs(config, schedule, scheduler)
        stored_dq, updated_dq = self._for_d_query(schedule)
        shape = B, S, heads
        if split:  # As `StreamK.add_up` takes them.
            shape = split.rows + split.teams - 1, min(S, config.keys), split.team_size
        dtype = np.dtype(np.float32) if split or heads > K else self.dtype
        d_key, d_value = (jax.ShapeDtypeStruct((*shape, size), dtype) for size in (H, Hv))

        def roles(
            inputs: BackwardInputs,
            outputs: BackwardOutputs,
            shared: BackwardShared,
            updated: tuple[Ref | None, Ref | None],
        ) -> list[Role]:
            d_query, counter = updated
            outputs = outputs if d_query is None else outputs._replace(d_query=d_query)
            block = BackwardBlock(config, scheduler, counter, inputs, outputs, shared)
            return backward_kernel.roles(block)

        outputs, (updated_dq, _) = launch(
            "jflash_backward",
            roles,
            inputs,
            BackwardOutputs(stored_dq, d_key, d_value),
            _shared_memory(config, inputs.terms, problem),
            updated=(updated_dq, scheduler.new_counter()),
            warpgroups=3 + config.makes_dq,
            blocks=scheduler.blocks,
        )
        d_query = outputs.d_query if updated_dq is None else updated_dq
        if self.accumulator is not None:
            d_query = accumulator.finish(problem, d_query, 1 / config.weight_factor)
        if not split:
            return d_query, outputs.d_key, outputs.d_value
        return (
            d_query,
            split.add_up(outputs.d_key, schedule)[:, :S],
            split.add_up(outputs.d_value, schedule)[:, :S],
        )

    def _inputs(
        self, config: tuning.BackwardConfig, schedule: Schedule, scheduler: TileScheduler
    ) -> BackwardInputs:
        problem = self.problem
        idle_queries, idle_keys = self.idle
        peak, log_sum = self.with_few_peaks
        has_peaks = None
        if self.may_have_peaks:
            by_head = jnp.abs(peak).reshape(problem.sizes.B, scheduler.heads, -1)
            has_peaks = by_head.max(2, keepdims=True).view(jnp.int32)
        return BackwardInputs(
            query=GlobalTensor.of(problem.query, idle_queries, 64),
            key=GlobalTensor.of(problem.key, idle_keys, config.keys),
            value=GlobalTensor.of(problem.value, idle_keys, config.keys),
            d_out=GlobalTensor.of(self.d_result.out, idle_queries, 64),
            log_sum=log_sum - math.log(config.weight_factor) * limits.log_unit(problem.terms),
            peak=peak if self.may_have_peaks else None,
            minus_delta=-self.delta,
            tests=MaskTests.of(schedule),
            terms=TermOperands.of(problem, config.tile, Side.KEY),
            tables=scheduler.tables(problem, schedule)._replace(head_words=has_peaks),
        )

    def _for_d_query(
        self, schedule: Schedule
    ) -> tuple[jax.ShapeDtypeStruct | None, jax.Array | None]:
        """The shape of dQ if the kernel writes all of it, or else the array that it updates."""
        query = self.problem.query
        counts = schedule.walks.count
        if self.reduces_d_query or self.accumulator is not None:
            return None, self.accumulator
        if isinstance(counts, np.ndarray) and (counts == ceil_div(query.shape[1], 64)).all():
            return jax.ShapeDtypeStruct(query.shape, query.dtype), None
        # The queries that it skips need zeros. Without the barrier, XLA would make those of all
        # layers at once, and hold them.
        _, zero = lax.optimization_barrier((self.delta, np.zeros((), query.dtype)))
        return None, jnp.full(query.shape, zero)

    def reduction_tile(self, side: Side, by_tile: bool) -> TileShape:
        return tuning.reduction(self.problem, by_tile).tile(side)

    def reduction(
        self,
        side: Side,
        by_tile: bool,
        schedule: Schedule,
        rows_and_heads: tuple[int, int],
        outputs: dict[str, Ref],
    ) -> dict[str, jax.Array]:
        problem = self.problem
        tile = schedule.tile
        config = tuning.reduction(problem, by_tile)
        scheduler = TileScheduler.of(schedule, *rows_and_heads, self.device.cores)
        length = round_up(problem.sizes.T, tile.queries)
        per_query = self.normaliser._asdict() | {"delta": self.delta}
        per_query = {name: x[..., :length] for name, x in per_query.items()}
        terms = TermOperands.of(problem, tile, side, per_query=per_query)
        arrays = (problem.query, self.d_result.out), (problem.key, problem.value)
        tensors = [
            tuple(GlobalTensor.of(x, self.idle[each], tile[each]) for x in arrays[each])
            for each in Side
        ]
        # Only dQ takes a work tile's scale, and the work tiles of a bias are not the batch's.
        scaled = dataclasses.replace(problem, scale=StaticFloat(1)) if by_tile else problem

        def pair_of_pipelines(stages: int, rows: int) -> tuple[Pipeline, ...]:
            return tuple(
                Pipeline.of_loads(stages, rows, size, problem.query.dtype, readers=2)
                for size in (problem.sizes.H, problem.sizes.Hv)
            )

        def roles(
            inputs: ReductionInputs,
            outputs: dict[str, Ref],
            shared: ReductionShared,
            counter: Ref | None,
        ) -> list[Role]:
            return ReductionKernel(config, scheduler, counter, inputs, outputs, shared).roles()

        sums, _ = launch(
            "jflash_bias" if by_tile else "jflash_reduction",
            roles,
            ReductionInputs(
                rows=tensors[side],
                columns=tensors[side.other],
                tests=MaskTests.of(schedule),
                terms=terms,
                tables=scheduler.tables(scaled, schedule),
            ),
            outputs,
            ReductionShared(
                rows=pair_of_pipelines(config.row_stages, 128),
                columns=pair_of_pipelines(config.stages, config.columns),
                terms=terms.pipelines(config.stages, config.bias_stages, readers=2, bias_readers=2),
                work_tiles=tile_scheduler.announcements(readers=2),
                landed=landing_barrier(),
            ),
            updated=scheduler.new_counter(),
            warpgroups=3,
            blocks=scheduler.blocks,
        )
        return sums


def _shared_memory(
    config: tuning.BackwardConfig, terms: TermOperands, problem: Problem
) -> BackwardShared:
    *_, H, Hv = problem.sizes
    dtype = problem.query.dtype
    makes_dq = config.makes_dq
    halves = config.keys // 64  # As many warpgroups make P, and as many make dS.
    word_readers = halves if terms.plan.dropout is None else 2

    def between_warpgroups(stages: int, writers: int, dtype: DTypeLike) -> Pipeline:
        data = Tile.buffer(stages, config.keys, 64, dtype)
        return Pipeline.of(data, stages, arrivals=writers, readers=1, columns=64)

    weights = None
    if halves == 1:
        weights = between_warpgroups(1, 1, jnp.float16 if config.sends_float16 else dtype)
    d_query = None
    if makes_dq and config.stores_dq(problem):
        d_query = Tile.buffer(1, 64, config.dq_columns, dtype)
    elif makes_dq and config.dq_stages:
        d_query = plgpu.SMEM((config.dq_stages, 64 * config.dq_columns), jnp.float32)
    return BackwardShared(
        keys=Pipeline.of_loads(config.key_stages, config.keys, H, dtype, readers=halves + makes_dq),
        values=Pipeline.of_loads(config.value_stages, config.keys, Hv, dtype, readers=halves),
        queries=Pipeline.of_loads(config.stages, 64, H, dtype, readers=2, extra_copies=1),
        d_outs=Pipeline.of_loads(config.stages, 64, Hv, dtype, readers=2, extra_copies=1),
        per_query=plgpu.SMEM((2, config.stages, 64), jnp.float32),
        weights=weights,
        d_scores=between_warpgroups(config.ds_stages, halves, dtype) if makes_dq else None,
        terms=terms.pipelines(config.stages, config.bias_stages, word_readers, halves),
        d_query=d_query,
        staging=Tile.buffer(halves, 64, config.staging_columns, dtype),
        work_tiles=tile_scheduler.announcements(readers=2 + makes_dq),
        landed=landing_barrier(),
    )
