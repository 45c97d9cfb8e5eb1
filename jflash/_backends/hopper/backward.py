"""The backward pass: delta, one kernel that is parallel over key tiles, and dQ's post-process."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.base import delta_of, finish_gradient, safe_lse, sink_gradient, sum_heads
from jflash._backends.hopper import sweep, terms, tuning, work
from jflash._backends.hopper.backward_kernel import Inputs, Kernel, Outputs, Shared
from jflash._backends.hopper.launch import Role, launch
from jflash._backends.hopper.masking import Tests
from jflash._backends.hopper.ring import Ring, Tensor, landing_barrier
from jflash._backends.hopper.tile import CHUNK, Tile
from jflash._problem import Gradients, Problem, Result, Sizes
from jflash._schedule import by_key
from jflash._static import ceil_div, round_up

#: A group of query heads is split until there are this many items for each multiprocessor.
_ENOUGH_ITEMS = 3


def backward(problem: Problem, result: Result, d_result: Result, multiprocessors: int) -> Gradients:
    makes_dq, gain = not sweep.makes_d_query(problem), problem.terms.gain
    length = round_up(problem.sizes.T, 128)
    delta = delta_of(result, d_result, length)
    found = sink_gradient(problem, result, delta)
    lse = safe_lse(result, length) * np.float32(terms.log_unit(problem.terms))
    found |= _by_key(problem, d_result.out, lse, delta / gain, multiprocessors, makes_dq)
    sweeps = sweep.Sweeps(problem, result, d_result, lse, delta / gain, multiprocessors)
    return found | sweeps.gradients()


def _by_key(
    problem: Problem,
    d_out: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    multiprocessors: int,
    makes_dq: bool,
) -> Gradients:
    B, T, S, N, K, H, Hv = sizes = problem.sizes
    config, dtype = tuning.backward(problem, makes_dq), problem.query.dtype
    schedule = by_key(problem, config.tile)
    # Heads that walk different tiles cannot share an item.
    by_head = schedule.walks.count.shape[1] > 1
    parts = N // K if by_head else _parts_of_a_group(sizes, config, multiprocessors)
    queue = work.Queue.of(schedule, B, K * parts, multiprocessors)
    operands, d_query = terms.Operands.of(problem, config.tile, side=1), None
    # Blocks of 64 queries in strips of 8 columns: a warp adds to 256 bytes in a row.
    strips = round_up(H, CHUNK) // 8
    if makes_dq:
        # Without the barrier, XLA zeroes the accumulators of all layers at once, and holds them.
        delta, zero = lax.optimization_barrier((delta, np.float32(0)))
        d_query = jnp.full((B, N, ceil_div(T, 64), strips, 64, 8), zero)

    def roles(inputs: Inputs, outputs: Any, shared: Shared, updated: Any) -> list[Role]:
        d_query, counter = updated
        return Kernel(config, queue, counter, inputs, Outputs(d_query, *outputs), shared).roles()

    query_padding, key_padding = problem.padding()
    (d_key, d_value), (d_query, _) = launch(
        "jflash_backward",
        roles,
        Inputs(
            Tensor.of(problem.query, query_padding, 64),
            Tensor.of(problem.key, key_padding, config.keys),
            Tensor.of(problem.value, key_padding, config.keys),
            Tensor.of(d_out, query_padding, 64),
            lse,
            delta,
            Tests.of(schedule),
            operands,
            queue.tables(problem, schedule),
        ),
        tuple(jax.ShapeDtypeStruct((B, S, K * parts, size), dtype) for size in (H, Hv)),
        _shared_memory(config, operands, H, Hv, dtype),
        updated=(d_query, queue.new_counter()),
        warpgroups=3 + makes_dq,
        blocks=queue.blocks,
    )
    found = {"key": sum_heads(d_key, K), "value": sum_heads(d_value, K)}
    if d_query is not None:
        accumulated = d_query.transpose(0, 2, 4, 1, 3, 5).reshape(B, -1, N, strips * 8)
        scale = problem.scale * problem.terms.gain
        found["query"] = finish_gradient(accumulated, problem.query, scale)
    return found


def _parts_of_a_group(sizes: Sizes, config: tuning.Backward, multiprocessors: int) -> int:
    """An item sums dK and dV over a whole group of query heads, if that keeps the GPU busy."""
    group, items = sizes.N // sizes.K, sizes.B * sizes.K * ceil_div(sizes.S, config.keys)
    divisors = (parts for parts in range(1, group) if group % parts == 0)
    return next((p for p in divisors if items * p >= _ENOUGH_ITEMS * multiprocessors), group)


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
