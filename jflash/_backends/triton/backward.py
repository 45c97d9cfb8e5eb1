"""Launches the backward pass's kernels."""

import functools
from collections.abc import Hashable, Sequence

import jax
import numpy as np
import triton

from jflash._backends.base import Device, finish_gradient, gradient_shapes
from jflash._backends.gpu import tables
from jflash._backends.gpu.backward import SCORE, TOTAL, WEIGHTED, BackwardPass
from jflash._backends.gpu.recomputation import Recomputation
from jflash._backends.triton import stored_scores, tuning
from jflash._backends.triton.backward_kernel import (
    RowSum,
    jflash_backward,
    jflash_bias,
    jflash_diagonals,
    jflash_reduction,
)
from jflash._backends.triton.launch import call, for_products
from jflash._backends.triton.plan import TritonPlan, make_plan
from jflash._jax import toeplitz
from jflash._jax.numbers import Numeric, round_up
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule.walks import Schedule, TileShape, by_key
from jflash._sizes import Side


class TritonBackward(BackwardPass):
    @classmethod
    def run(cls, problem: Problem, result: Result, d_result: Result, device: Device) -> Gradients:
        tensors = {x: for_products(getattr(problem, x), problem) for x in ("query", "key", "value")}
        # delta must come from the same rounded dO as dP does, or rows of dS would miss their sum.
        d_result = d_result._replace(out=for_products(d_result.out, problem))
        return super().run(problem.with_arrays(tensors), result, d_result, device)

    @property
    def reduces_d_query(self) -> bool:
        if self._stored is not None:
            return tables.need_row_sums(self.problem)
        return super().reduces_d_query or not self._tuning.adds_dq

    def key_tile(self) -> TileShape:
        return self._tuning.keys.tile(Side.KEY)

    def along_keys(self) -> tuple[jax.Array | None, jax.Array, jax.Array]:
        if self._stored is not None:
            return stored_scores.gradients(self, self._inputs([], self.delta), *self._stored)
        keys, values = self._tuning.keys, self._tuning.values
        if values is None:
            return self._launch_along_keys(keys, self.key_schedule, makes=(True, True))
        _, d_key, _ = self._launch_along_keys(keys, self.key_schedule, makes=(True, False))
        schedule = by_key(self.problem, values.tile(Side.KEY))
        *_, d_value = self._launch_along_keys(values, schedule, makes=(False, True))
        return None, d_key, d_value

    def _launch_along_keys(
        self, config: tuning.TritonConfig, schedule: Schedule, makes: tuple[bool, bool]
    ) -> tuple[jax.Array | None, jax.Array, jax.Array]:
        """`makes` tells whether it makes dK, and dV. One that it does not make is empty."""
        problem, heads = self.problem, self.key_heads
        B, T, _, N, _, H, _ = problem.sizes
        chunks = tuning.head_chunks(problem, config)
        plan, buffers = make_plan(
            problem, schedule, Side.KEY, (B, heads), self.device, self.idle, chunks
        )
        parts = [x if is_made else None for x, is_made in zip(self.key_parts(), makes, strict=True)]
        accumulator = None
        accumulated = None
        if not self.reduces_d_query:
            # dQ's accumulator holds whole tiles, so that the atomics need no mask.
            length = round_up(T, plan.columns)
            accumulator = plan.queries._replace(length=length, size=tuning.width(H))
            accumulated = jax.ShapeDtypeStruct((B, length, N, accumulator.size), np.float32)
        d_query, d_key, d_value = self._launch(
            jflash_backward,
            self._inputs(buffers, self.delta),
            [accumulated, *parts],
            plan,
            config,
            zeroed=() if accumulator is None else (0,),
            accumulator=accumulator,
            key_parts=plan.keys._replace(heads=heads) if makes[0] else None,
            value_parts=plan.values._replace(heads=heads) if makes[1] else None,
        )
        if accumulator is None:
            return None, d_key, d_value
        scale = problem.scale * problem.terms.gain
        return finish_gradient(d_query, gradient_shapes(problem)["query"], scale), d_key, d_value

    def reduction_tile(self, side: Side, by_tile: bool) -> TileShape:
        return self._reduction_config(side, by_tile).tile(side)

    def reduction(
        self,
        side: Side,
        by_tile: bool,
        schedule: Schedule,
        batch_and_heads: tuple[int, int],
        outputs: dict[str, jax.ShapeDtypeStruct],
        delta: jax.Array,
    ) -> dict[str, jax.Array]:
        device = self.device
        config = self._reduction_config(side, by_tile)
        if by_tile:
            chunks = tuning.chunks_for_bias(self.problem, device)
        else:
            chunks = tuning.head_chunks(self.problem, config)
        plan, buffers = make_plan(
            self.problem, schedule, side, batch_and_heads, device, self.idle, chunks, by_tile
        )
        inputs = self._inputs(buffers, delta)
        if by_tile:
            ((name, shape),) = outputs.items()
            kernel = jflash_bias if name == "bias" else jflash_diagonals
            return {name: self._launch(kernel, inputs, [shape], plan, config, table=name)[0]}

        names = [name for name in outputs if name != SCORE]
        by_row = *batch_and_heads, plan.work.tiles * plan.rows, len(names)
        shapes = [outputs.get(SCORE), jax.ShapeDtypeStruct(by_row, np.float32) if names else None]
        row_sums = tuple(map(_row_sum, names))
        d_query, sums = self._launch(
            jflash_reduction, inputs, shapes, plan, config, row_sums=row_sums
        )
        found = {name: sums[..., i] for i, name in enumerate(names)}
        return (found | {SCORE: d_query}) if SCORE in outputs else found

    def along_diagonals(
        self, delta: jax.Array, schedule: Schedule, batch_and_heads: tuple[int, int], table: str
    ) -> jax.Array:
        shape = *batch_and_heads, schedule.walks.count.shape[2], *schedule.tile[:2]
        outputs = {table: jax.ShapeDtypeStruct(shape, np.float32)}
        tiles = self.reduction(Side.QUERY, True, schedule, batch_and_heads, outputs, delta)[table]
        return toeplitz.diagonal_sums(tiles)

    def _launch(
        self,
        kernel: triton.JITFunction,
        inputs: list[Numeric | None],
        outputs: Sequence[jax.ShapeDtypeStruct | None],
        plan: TritonPlan,
        config: tuning.TritonConfig,
        zeroed: tuple[int, ...] = (),
        **constants: Hashable,
    ) -> list[jax.Array]:
        """`call`, with a block for each work tile of the plan."""
        return call(
            kernel,
            inputs,
            outputs,
            plan.work.work_tiles,
            config,
            self.device,
            zeroed,
            in_place=0,
            may_fuse=plan.may_fuse,
            plan=plan,
            **constants,
        )

    @property
    def _tuning(self) -> tuning.TritonTuning:
        return tuning.of(self.problem, self.device)

    @functools.cached_property
    def _stored(self) -> tuple[tuning.StoredTuning, stored_scores.Rounds] | None:
        """How P and dS go through global memory, if they do."""
        if (config := tuning.for_stored_scores(self.problem, self.device)) is None:
            return None
        rounds = stored_scores.Rounds.of(self, config)
        return None if rounds is None else (config, rounds)

    def _reduction_config(self, side: Side, by_tile: bool) -> tuning.TritonConfig:
        if by_tile:
            return self._tuning.bias
        return self._tuning.keys if side is Side.KEY else self._tuning.queries

    def _inputs(self, buffers: list[Numeric | None], delta: jax.Array) -> list[Numeric | None]:
        """What all kernels read."""
        tensors = self.problem.query, self.problem.key, self.problem.value, self.d_result.out
        return [*tensors, *normaliser_inputs(self), delta, *buffers]


def normaliser_inputs(kernels: Recomputation) -> list[jax.Array]:
    """The kernels' `any_peak`, `peak` and `log_sum`."""
    peak, log_sum = kernels.with_few_peaks
    return [(peak != 0).any().astype(np.int32).reshape(1), peak, log_sum]


def _row_sum(name: str) -> RowSum:
    """What one of the names in `BackwardPass.reduction` asks for."""
    table = None if name == TOTAL else name.removeprefix(WEIGHTED)
    return RowSum(of_weights=name.startswith(WEIGHTED), table=table)
