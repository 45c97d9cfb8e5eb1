"""Launches the backward pass's kernels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.gpu import backward
from jflash._backends.hopper import sweep_kernel, terms, tuning, work
from jflash._backends.hopper.backward_kernel import Inputs, Kernel, Outputs, Shared
from jflash._backends.hopper.launch import Role, launch
from jflash._backends.hopper.masking import Tests
from jflash._backends.hopper.ring import Ring, Tensor, landing_barrier
from jflash._backends.hopper.tile import CHUNK, Tile
from jflash._schedule import Schedule, TileShape
from jflash._static import StaticFloat, ceil_div, round_up


class Backward(backward.Backward):
    def key_tile(self) -> TileShape:
        return tuning.backward(self.problem, not self.sweeps_d_query).tile

    def along_keys(self, schedule: Schedule, heads: int) -> tuple[Any, Any, Any]:
        problem, delta, makes_dq = self.problem, self.delta, not self.sweeps_d_query
        B, T, S, N, _, H, Hv = problem.sizes
        config, dtype = tuning.backward(problem, makes_dq), problem.query.dtype
        queue = work.Queue.of(schedule, B, heads, self.device.cores)
        operands, d_query = terms.Operands.of(problem, config.tile, side=1), None
        # Blocks of 64 queries in strips of 8 columns: a warp adds to 256 bytes in a row.
        strips = round_up(H, CHUNK) // 8
        if makes_dq:
            # Without the barrier, XLA zeroes all layers' accumulators at once, and holds them.
            delta, zero = lax.optimization_barrier((delta, np.float32(0)))
            d_query = jnp.full((B, N, ceil_div(T, 64), strips, 64, 8), zero)

        def roles(inputs: Inputs, outputs: Any, shared: Shared, updated: Any) -> list[Role]:
            d_query, counter = updated
            return Kernel(
                config, queue, counter, inputs, Outputs(d_query, *outputs), shared
            ).roles()

        query_padding, key_padding = problem.padding()
        (d_key, d_value), (d_query, _) = launch(
            "jflash_backward",
            roles,
            Inputs(
                Tensor.of(problem.query, query_padding, 64),
                Tensor.of(problem.key, key_padding, config.keys),
                Tensor.of(problem.value, key_padding, config.keys),
                Tensor.of(self.d_result.out, query_padding, 64),
                self.lse,
                delta,
                Tests.of(schedule),
                operands,
                queue.tables(problem, schedule),
            ),
            tuple(jax.ShapeDtypeStruct((B, S, heads, size), dtype) for size in (H, Hv)),
            _shared_memory(config, operands, H, Hv, dtype),
            updated=(d_query, queue.new_counter()),
            warpgroups=3 + makes_dq,
            blocks=queue.blocks,
        )
        if d_query is not None:
            d_query = d_query.transpose(0, 2, 4, 1, 3, 5).reshape(B, -1, N, strips * 8)
        return d_query, d_key, d_value

    def sweep_tile(self, side: int, by_tile: bool) -> TileShape:
        return tuning.sweep(self.problem, by_tile).tile(side)

    def sweep(
        self, side: int, by_tile: bool, schedule: Schedule, items: Any, outputs: dict[str, Any]
    ) -> dict[str, jax.Array]:
        problem, tile, config = self.problem, schedule.tile, tuning.sweep(self.problem, by_tile)
        queue = work.Queue.of(schedule, items[0], items[1], self.device.cores)
        length = round_up(problem.sizes.T, tile.queries)
        per_query = {"lse": self.lse[..., :length], "delta": self.delta[..., :length]}
        operands = terms.Operands.of(problem, tile, side, **per_query)
        tensors = (problem.query, self.d_result.out), (problem.key, problem.value)
        pairs = [
            (Tensor.of(first, padding, size), Tensor.of(second, padding, size))
            for (first, second), padding, size in zip(
                tensors, problem.padding(), tile, strict=False
            )
        ]

        def rings(stages: int, rows: int) -> tuple[Ring, ...]:
            sizes, dtype = problem.sizes[-2:], problem.query.dtype
            return tuple(Ring.of_loads(stages, rows, size, dtype, readers=2) for size in sizes)

        def roles(inputs: Any, outputs: Any, shared: Any, counter: Any) -> list[Role]:
            return sweep_kernel.Kernel(config, queue, counter, inputs, outputs, shared).roles()

        # Only dQ takes an item's scale, and the items of a bias are not the batch's.
        scaled = dataclasses.replace(problem, scale=StaticFloat(1)) if by_tile else problem
        sums, _ = launch(
            "jflash_bias" if by_tile else "jflash_sweep",
            roles,
            sweep_kernel.Inputs(
                pairs[side],
                pairs[1 - side],
                Tests.of(schedule),
                operands,
                queue.tables(scaled, schedule),
            ),
            outputs,
            sweep_kernel.Shared(
                rings(config.row_stages, 128),
                rings(config.stages, config.columns),
                operands.rings(config.stages, config.bias_stages, readers=2, bias_readers=2),
                work.announcements(readers=2),
                landing_barrier(),
            ),
            updated=queue.new_counter(),
            warpgroups=3,
            blocks=queue.blocks,
        )
        return sums


def _shared_memory(
    config: tuning.Backward, operands: terms.Operands, H: int, Hv: int, dtype: np.dtype
) -> Shared:
    halves, makes_dq = config.keys // 64, config.makes_dq
    word_readers = halves if operands.plan.dropout is None else 2

    def exchange(stages: int, writers: int) -> Ring:
        data = Tile.buffer(stages, config.keys, 64, dtype)
        return Ring.of(data, stages, arrivals=writers, readers=1, columns=64)

    dq_shape = (config.dq_stages, config.dq_columns // 8, 64, 8)
    return Shared(
        keys=Ring.of_loads(config.key_stages, config.keys, H, dtype, readers=halves + makes_dq),
        values=Ring.of_loads(config.key_stages, config.keys, Hv, dtype, readers=halves),
        queries=Ring.of_loads(config.stages, 64, H, dtype, readers=2, extras=1),
        d_outs=Ring.of_loads(config.stages, 64, Hv, dtype, readers=2, extras=1),
        per_query=plgpu.SMEM((2, config.stages, 64), jnp.float32),
        weights=exchange(1, writers=1) if halves == 1 else None,
        d_scores=exchange(config.exchange_stages, writers=halves) if makes_dq else None,
        terms=operands.rings(config.stages, config.bias_stages, word_readers, halves),
        d_query=plgpu.SMEM(dq_shape, jnp.float32) if makes_dq and config.dq_stages else None,
        staging=Tile.buffer(halves, 64, config.staging_columns, dtype),
        items=work.announcements(readers=2 + makes_dq),
        landed=landing_barrier(),
    )
