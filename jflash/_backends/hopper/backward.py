"""Launches the backward pass's kernels."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.gpu import backward, limits
from jflash._backends.hopper import accumulator, reduction_kernel, tuning
from jflash._backends.hopper.backward_kernel import Inputs, Kernel, Outputs, Shared
from jflash._backends.mosaic import stream_k, terms, tile_scheduler
from jflash._backends.mosaic.launch import Role, launch
from jflash._backends.mosaic.masking import Tests
from jflash._backends.mosaic.pipeline import Ring, Tensor, landing_barrier
from jflash._backends.mosaic.stream_k import Pieces
from jflash._backends.mosaic.tile import Tile
from jflash._jax.numbers import ceil_div, round_up
from jflash._problem.problem import Problem, Result
from jflash._schedule.walks import Schedule, TileShape
from jflash._static import StaticFloat

#: Walks that differ by more steps than this count as unequal.
_FAR_APART = 32


class Backward(backward.BackwardPass):
    @classmethod
    def prepare(cls, problem: Problem, result: Result, d_result: Result) -> tuple[Any, Any]:
        """Neither, if a sweep or a single tile of keys makes dQ without an accumulator."""
        if backward.needs_reduction(problem) or tuning.backward(problem, True).stores_dq(problem):
            return None, None
        return accumulator.prepare(problem, result, d_result.out)

    def most_heads_an_item(self, schedule: Schedule) -> int:
        """Two, on long and unequal walks such as causal ones.

        There a block follows its neighbour by two steps for each head. With more heads, the
        queries and dQ leave L2 in between. But the parts of dK and dV take memory: a group of four
        gains too little for that, and with more keys than queries they outgrow dQ's accumulator.
        """
        counts, (_, T, S, N, K, *_) = schedule.walks.count, self.problem.sizes
        drifts = isinstance(counts, np.ndarray) and counts.max() - counts.min() > _FAR_APART
        return 2 if drifts and N > 4 * K and S <= T else super().most_heads_an_item(schedule)

    def key_tile(self) -> TileShape:
        return tuning.backward(self.problem, not self.reduces_d_query).tile

    def along_keys(self, schedule: Schedule, heads: int) -> tuple[Any, Any, Any]:
        problem, cores = self.problem, self.device.cores
        B, T, S, _, K, H, Hv = problem.sizes
        config = tuning.backward(problem, makes_dq=not self.reduces_d_query)
        cut = None
        if stream_k.pays(schedule, B, heads, cores, ceil_div(T, 64)):
            cut = Pieces.cut(schedule, B, heads, cores).for_adding_up(schedule)
        queue = cut or tile_scheduler.Queue.of(schedule, B, heads, cores)
        places = (
            (cut.rows + cut.lanes - 1, min(S, config.keys), cut.width) if cut else (B, S, heads)
        )
        dtype = np.dtype(np.float32) if cut or heads > K else self.dtype
        (peak, log_sum), has_peaks = self.with_few_peaks, None
        if not self.may_have_peaks:
            peak = None
        else:
            has_peaks = jnp.abs(peak).reshape(B, heads, -1).max(2, keepdims=True).view(jnp.int32)
        inputs = Inputs(
            Tensor.of(problem.query, self.idle[0], 64),
            Tensor.of(problem.key, self.idle[1], config.keys),
            Tensor.of(problem.value, self.idle[1], config.keys),
            Tensor.of(self.d_result.out, self.idle[0], 64),
            log_sum - math.log(config.weight_factor) * limits.log_unit(problem.terms),
            peak,
            -self.delta,
            Tests.of(schedule),
            terms.Operands.of(problem, config.tile, side=1),
            queue.tables(problem, schedule)._replace(of_heads=has_peaks),
        )
        written, updated = self._for_d_query(schedule)

        def roles(inputs: Inputs, outputs: Outputs, shared: Shared, updated: Any) -> list[Role]:
            d_query, counter = updated
            outputs = outputs if d_query is None else outputs._replace(query=d_query)
            return Kernel(config, queue, counter, inputs, outputs, shared).roles()

        (written, d_key, d_value), (updated, _) = launch(
            "jflash_backward",
            roles,
            inputs,
            Outputs(written, *(jax.ShapeDtypeStruct((*places, size), dtype) for size in (H, Hv))),
            _shared_memory(config, inputs.terms, problem),
            updated=(updated, queue.new_counter()),
            warpgroups=3 + config.makes_dq,
            blocks=queue.blocks,
        )
        if self.accumulator is not None:
            written = accumulator.finish(problem, updated, 1 / config.weight_factor)
        if cut:
            d_key, d_value = (cut.add_up(x, schedule)[:, :S] for x in (d_key, d_value))
        return updated if written is None else written, d_key, d_value

    def _for_d_query(self, schedule: Schedule) -> tuple[Any, jax.Array | None]:
        """The shape of dQ if the kernel writes all of it, or else the array that it updates."""
        query, counts = self.problem.query, schedule.walks.count
        if self.reduces_d_query or self.accumulator is not None:
            return None, self.accumulator
        if isinstance(counts, np.ndarray) and (counts == ceil_div(query.shape[1], 64)).all():
            return jax.ShapeDtypeStruct(query.shape, query.dtype), None
        # Without the barrier, XLA would make all layers' zeros at once, and hold them.
        _, zero = lax.optimization_barrier((self.delta, np.zeros((), query.dtype)))
        return None, jnp.full(query.shape, zero)

    def reduction_tile(self, side: int, by_tile: bool) -> TileShape:
        return tuning.sweep(self.problem, by_tile).tile(side)

    def reduction(
        self, side: int, by_tile: bool, schedule: Schedule, items: Any, outputs: dict[str, Any]
    ) -> dict[str, jax.Array]:
        problem, tile, config = self.problem, schedule.tile, tuning.sweep(self.problem, by_tile)
        queue = tile_scheduler.Queue.of(schedule, items[0], items[1], self.device.cores)
        length = round_up(problem.sizes.T, tile.queries)
        per_query = self.normaliser._asdict() | {"delta": self.delta}
        per_query = {name: x[..., :length] for name, x in per_query.items()}
        operands = terms.Operands.of(problem, tile, side, per_query=per_query)
        tensors = (problem.query, self.d_result.out), (problem.key, problem.value)
        pairs = [
            (Tensor.of(first, self.idle[i], tile[i]), Tensor.of(second, self.idle[i], tile[i]))
            for i, (first, second) in enumerate(tensors)
        ]

        def rings(stages: int, rows: int) -> tuple[Ring, ...]:
            sizes, dtype = problem.sizes[-2:], problem.query.dtype
            return tuple(Ring.of_loads(stages, rows, size, dtype, readers=2) for size in sizes)

        def roles(inputs: Any, outputs: Any, shared: Any, counter: Any) -> list[Role]:
            return reduction_kernel.Kernel(config, queue, counter, inputs, outputs, shared).roles()

        # Only dQ takes an item's scale, and the items of a bias are not the batch's.
        scaled = dataclasses.replace(problem, scale=StaticFloat(1)) if by_tile else problem
        sums, _ = launch(
            "jflash_bias" if by_tile else "jflash_sweep",
            roles,
            reduction_kernel.Inputs(
                pairs[side],
                pairs[1 - side],
                Tests.of(schedule),
                operands,
                queue.tables(scaled, schedule),
            ),
            outputs,
            reduction_kernel.Shared(
                rings(config.row_stages, 128),
                rings(config.stages, config.columns),
                operands.rings(config.stages, config.bias_stages, readers=2, bias_readers=2),
                tile_scheduler.announcements(readers=2),
                landing_barrier(),
            ),
            updated=queue.new_counter(),
            warpgroups=3,
            blocks=queue.blocks,
        )
        return sums


def _shared_memory(config: tuning.Backward, operands: terms.Operands, problem: Problem) -> Shared:
    (*_, H, Hv), dtype = problem.sizes, problem.query.dtype
    halves, makes_dq = config.keys // 64, config.makes_dq
    word_readers = halves if operands.plan.dropout is None else 2

    def exchange(stages: int, writers: int, dtype: Any = dtype) -> Ring:
        data = Tile.buffer(stages, config.keys, 64, dtype)
        return Ring.of(data, stages, arrivals=writers, readers=1, columns=64)

    d_query, of_weights = None, jnp.float16 if config.sends_float16 else dtype
    if makes_dq and config.stores_dq(problem):
        d_query = Tile.buffer(1, 64, config.dq_columns, dtype)
    elif makes_dq and config.dq_stages:
        d_query = plgpu.SMEM((config.dq_stages, 64 * config.dq_columns), jnp.float32)
    return Shared(
        keys=Ring.of_loads(config.key_stages, config.keys, H, dtype, readers=halves + makes_dq),
        values=Ring.of_loads(config.value_stages, config.keys, Hv, dtype, readers=halves),
        queries=Ring.of_loads(config.stages, 64, H, dtype, readers=2, extras=1),
        d_outs=Ring.of_loads(config.stages, 64, Hv, dtype, readers=2, extras=1),
        per_query=plgpu.SMEM((2, config.stages, 64), jnp.float32),
        weights=exchange(1, writers=1, dtype=of_weights) if halves == 1 else None,
        d_scores=exchange(config.exchange_stages, writers=halves) if makes_dq else None,
        terms=operands.rings(config.stages, config.bias_stages, word_readers, halves),
        d_query=d_query,
        staging=Tile.buffer(halves, 64, config.staging_columns, dtype),
        items=tile_scheduler.announcements(readers=2 + makes_dq),
        landed=landing_barrier(),
    )
