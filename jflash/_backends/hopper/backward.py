"""Launches the backward pass's kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jflash._backends.base import Device
from jflash._backends.gpu import backward
from jflash._backends.hopper import (
    backward_choices,
    backward_ends,
    backward_kernel,
    dq_sum,
    reduction,
    tuning,
)
from jflash._backends.hopper.backward_block import (
    BackwardBlock,
    BackwardInputs,
    BackwardOutputs,
    BackwardShared,
)
from jflash._backends.hopper.backward_ends import Prepared, PrepareInputs
from jflash._backends.hopper.backward_plan import BackwardPlan
from jflash._backends.hopper.dq_sum import DqArrays, DqSum
from jflash._backends.hopper.offsets import Offsets, in_base_2
from jflash._backends.mosaic import folded_walks, tile_scheduler
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.launch import Role, as_constant, launch
from jflash._backends.mosaic.masking import MaskTests
from jflash._backends.mosaic.pipeline import Pipeline, landing_barrier
from jflash._backends.mosaic.tensor import GlobalTensor
from jflash._backends.mosaic.terms import TermOperands
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile
from jflash._backends.mosaic.tile_scheduler import TileScheduler
from jflash._jax import toeplitz
from jflash._jax.numbers import round_up
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule.walks import Schedule, TileShape
from jflash._sizes import Side


def run(problem: Problem, result: Result, d_result: Result, device: Device) -> Gradients:
    kind = WideBackward if tuning.is_wide(problem.sizes) else HopperBackward
    return kind.run(problem, result, d_result, device)


class _WithReduction(backward.BackwardPass):
    """What is the same at all head sizes."""

    def parts_of_a_group(self, schedule: Schedule) -> int:
        return backward_choices.parts_of_a_group(self.problem, schedule, self.device.cores)

    def reduction_tile(self, side: Side, by_tile: bool) -> TileShape:
        return tuning.reduction(self.problem, by_tile).tile(side)

    def reduction(
        self,
        side: Side,
        by_tile: bool,
        schedule: Schedule,
        rows_and_heads: tuple[int, int],
        outputs: dict[str, Ref],
        delta: jax.Array,
    ) -> dict[str, jax.Array]:
        cores = self.device.cores
        if tuning.is_wide(self.problem.sizes) and not by_tile:
            scheduler = folded_walks.for_wide_heads(
                self.problem, schedule, rows_and_heads[1], cores
            )
        else:
            scheduler = TileScheduler.of(schedule, *rows_and_heads, cores)
        return reduction.launch_reduction(self, side, by_tile, schedule, scheduler, outputs, delta)

    def along_diagonals(
        self, delta: jax.Array, schedule: Schedule, rows_and_heads: tuple[int, int], table: str
    ) -> jax.Array:
        """Each warp sums its own 16 rows of a tile."""
        height, width = schedule.tile[:2]
        shape = *rows_and_heads, schedule.walks.count.shape[2], height // 16, width + 16
        outputs = {table: jax.ShapeDtypeStruct(shape, jnp.float32)}
        of_warps = self.reduction(Side.QUERY, True, schedule, rows_and_heads, outputs, delta)[table]
        return toeplitz.sum_of_bands(jnp.unstack(of_warps, axis=3), 16)[..., :-1]


class WideBackward(_WithReduction):
    """A block has no room for two of the gradients, so the reduction kernel makes each."""

    @property
    def reduces_d_query(self) -> bool:
        return True

    def key_tile(self) -> TileShape:
        return self.reduction_tile(Side.KEY, by_tile=False)

    def along_keys(self) -> tuple[None, jax.Array, jax.Array]:
        B, _, S, _, K, H, Hv = self.problem.sizes
        schedule, heads, cores = self.key_schedule, self.key_heads, self.device.cores
        scheduler = folded_walks.for_wide_heads(self.problem, schedule, heads, cores)
        dtype = np.dtype(np.float32) if heads > K else self.dtype

        def gradient(name: str, size: int) -> jax.Array:
            outputs = {name: jax.ShapeDtypeStruct((B, S, heads, size), dtype)}
            return reduction.launch_reduction(
                self, Side.KEY, False, schedule, scheduler, outputs, self.delta
            )[name]

        return None, gradient(backward.SCORE, H), gradient(backward.VALUE, Hv)


class HopperBackward(_WithReduction):
    @functools.cached_property
    def plan(self) -> BackwardPlan:
        return BackwardPlan(self.problem, self.key_schedule, self.key_heads, self.device.cores)

    @property
    def reduces_d_query(self) -> bool:
        return self.plan.dq_sum is DqSum.ELSEWHERE

    def row_sums(self) -> jax.Array:
        return self._prepared.row_sums[..., : self.problem.sizes.T]

    @functools.cached_property
    def _prepared(self) -> Prepared:
        problem, result, plan = self.problem, self.result, self.plan
        peak, log_sum = in_base_2(self.with_few_peaks, problem)
        d_lse = jnp.pad(self.d_result.lse, ((0, 0), (0, 0), (0, peak.shape[2] - problem.sizes.T)))
        inputs = PrepareInputs(
            tensors=jax.tree.leaves((self.d_result.out, result.out, result.out_correction)),
            per_query=jnp.stack([peak, log_sum, d_lse]),
            visits=None if plan.zeroed.finished is None else plan.visits,
        )
        return backward_ends.prepare(problem, inputs, self._offsets, plan.zeroed)

    @property
    def _offsets(self) -> Offsets:
        return Offsets.of(self.problem, self.may_have_peaks)

    def key_tile(self) -> TileShape:
        return tuning.backward(self.problem, makes_dq=True).tile

    def along_keys(self) -> tuple[jax.Array | None, jax.Array, jax.Array]:
        problem, plan = self.problem, self.plan
        schedule, heads = self.key_schedule, self.key_heads
        B, _, S, _, K, H, Hv = problem.sizes
        config, offsets, split = plan.config, self._offsets, plan.split
        scheduler, followed = plan.scheduler()
        inputs = self._inputs(followed, scheduler)
        *_, zeroed, counter = self._prepared
        shape = B, S, heads
        if split:  # As `StreamK.add_up` takes them.
            shape = split.rows + split.teams - 1, min(S, config.keys), split.team_size
        dtype = np.dtype(np.float32) if split or heads > K else self.dtype
        d_key, d_value = (jax.ShapeDtypeStruct((*shape, size), dtype) for size in (H, Hv))

        def roles(
            inputs: BackwardInputs,
            outputs: BackwardOutputs,
            shared: BackwardShared,
            updated: tuple[DqArrays, Ref | None],
        ) -> list[Role]:
            zeroed, counter = updated
            outputs = outputs._replace(d_query=outputs.d_query.completed_by(zeroed))
            static = config, offsets, plan.dq_sum, scheduler
            return backward_kernel.roles(BackwardBlock(*static, counter, inputs, outputs, shared))

        outputs, (updated, _) = launch(
            "jflash_backward",
            roles,
            inputs,
            BackwardOutputs(plan.dq_shapes.without(zeroed), d_key, d_value),
            _shared_memory(plan, inputs.terms, offsets),
            updated=(zeroed, counter if scheduler.is_dynamic else None),
            warpgroups=3 + config.makes_dq,
            blocks=scheduler.blocks,
        )
        d_query, sums, _ = outputs.d_query.completed_by(updated)
        if plan.dq_sum is DqSum.ZEROED:
            d_query = backward_ends.finish(problem, sums)
        if not split:
            return d_query, outputs.d_key, outputs.d_value
        return (
            d_query,
            split.add_up(outputs.d_key, schedule)[:, :S],
            split.add_up(outputs.d_value, schedule)[:, :S],
        )

    def _inputs(self, schedule: Schedule, scheduler: TileScheduler) -> BackwardInputs:
        problem, plan = self.problem, self.plan
        config = plan.config
        idle_queries, idle_keys = self.idle
        query = GlobalTensor.of(problem.query, idle_queries, 64)
        return BackwardInputs(
            query=query._replace(beside=self.d_result.out),
            key=GlobalTensor.of(problem.key, idle_keys, config.keys),
            value=GlobalTensor.of(problem.value, idle_keys, config.keys),
            offsets=self._prepared.offsets,
            tests=MaskTests.of(schedule),
            terms=TermOperands.of(problem, config.tile, Side.KEY),
            tables=scheduler.tables(problem, schedule),
            visits=as_constant(plan.visits) if plan.dq_sum.takes_turns else None,
            earlier_visits=plan.earlier_visits,
        )


def _shared_memory(plan: BackwardPlan, terms: TermOperands, offsets: Offsets) -> BackwardShared:
    problem, config = plan.problem, plan.config
    takes_turns = plan.dq_sum.takes_turns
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
        weights = between_warpgroups(1, 1, jnp.uint16 if config.sends_shortened else dtype)
    d_query = turns = staging = None
    clerks = config.dq_stages * makes_dq
    if clerks:
        data = Tile.buffer(clerks, 64, 2 * config.dq_columns, dtype)
        d_query = Pipeline.of(data, clerks, arrivals=1, readers=1, columns=config.dq_columns)
    if makes_dq:
        turns = dq_sum.turns(readers=1 + clerks + takes_turns)
    if config.staging_columns:
        staging = Tile.buffer(halves, 64, config.staging_columns, dtype)
    slices = config.dq_slices(H)
    both = round_up(H, CHUNK) + Hv
    return BackwardShared(
        keys=Pipeline.of_loads(config.key_stages, config.keys, H, dtype, readers=halves + makes_dq),
        values=Pipeline.of_loads(config.value_stages, config.keys, Hv, dtype, readers=halves),
        steps=Pipeline.of_loads(config.stages, 64, both, dtype, readers=2, extra_copies=1),
        offsets=plgpu.SMEM((config.stages, offsets.words), jnp.float32),
        weights=weights,
        d_scores=between_warpgroups(config.ds_stages, halves, dtype) if makes_dq else None,
        turns=turns,
        d_query=d_query,
        sent=plgpu.Barrier(num_arrivals=slices, num_barriers=dq_sum.TURNS) if takes_turns else None,
        spare=plgpu.SMEM((clerks, 2), jnp.int32) if clerks else None,
        terms=terms.pipelines(config.stages, config.bias_stages, word_readers, halves),
        staging=staging,
        work_tiles=tile_scheduler.announcements(readers=2 + makes_dq + clerks + takes_turns),
        landed=landing_barrier(),
    )
