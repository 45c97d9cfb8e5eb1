"""Launches the forward kernel, and joins its results where it works in pieces."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.base import Device, result_shapes
from jflash._backends.hopper import combine, legs, tuning
from jflash._backends.hopper.forward_kernel import Inputs, Kernel, Shared
from jflash._backends.mosaic import stream_k, terms, tile_scheduler
from jflash._backends.mosaic.launch import Role, launch
from jflash._backends.mosaic.masking import Tests
from jflash._backends.mosaic.pack_gqa import Packing
from jflash._backends.mosaic.pipeline import Ring, Tensor, landing_barrier
from jflash._backends.mosaic.stream_k import Pieces
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile
from jflash._jax.numbers import ceil_div, round_up
from jflash._problem.problem import Problem, Result
from jflash._schedule import idle_tokens
from jflash._schedule.walks import by_query


def forward(problem: Problem, device: Device) -> Result:
    B, T, S, N, *_ = problem.sizes
    config, heads = tuning.forward(problem), N
    tile, idle_keys = config.tile, idle_tokens.find(problem, 1)
    if packing := Packing.of(problem):
        problem = packing.problem(problem)
        schedule, heads = packing.schedule(problem, tile), N // packing.heads
    else:
        schedule = by_query(problem, tile)
    queue, tiles = tile_scheduler.Queue.of(schedule, B, heads, device.cores), ceil_div(S, tile.keys)
    if packing or stream_k.pays(schedule, B, heads, device.cores, tiles):
        queue = Pieces.cut(schedule, B, heads, device.cores)
    inputs = Inputs(
        # A mask replaces the scores of idle queries and keys.
        Tensor(problem.query),
        Tensor.of(problem.key, idle_keys if problem.terms.may_hide else None, tile.keys),
        Tensor.of(problem.value, idle_keys, tile.keys),
        Tests.of(schedule),
        terms.Operands.of(problem, tile, side=0, packing=packing),
        queue.tables(problem, schedule),
        None,
    )
    plan, sinks = inputs.terms.plan, problem.terms.sinks
    if sinks is not None:
        sinks = sinks[..., None].astype(jnp.float32) * plan.log_unit

    if isinstance(queue, Pieces):
        packing = packing or Packing(heads=1, queries=T)  # Which leaves all in its place.
        if sinks is not None:
            inputs = inputs._replace(sinks=packing.table(sinks, queue.shape[2] * tile.queries))
        shapes = combine.Targets.shapes(problem, queue, packing, tile.queries)
        written = _launch(problem, config, queue, inputs, shapes)
        return combine.join(written, queue, combine.Given(inputs.tables, inputs.sinks, plan))
    if sinks is not None:
        bits = lax.bitcast_convert_type(sinks, jnp.int32)
        inputs = inputs._replace(tables=inputs.tables._replace(of_heads=bits))
    per_row = jax.ShapeDtypeStruct((B, N, round_up(T, tile.queries)), jnp.float32)
    outputs = result_shapes(problem).map_rows(lambda _: per_row)
    return _launch(problem, config, queue, inputs, outputs).map_rows(lambda x: x[..., :T])


def _launch(
    problem: Problem,
    config: tuning.Forward,
    queue: tile_scheduler.Queue,
    inputs: Inputs,
    outputs: Any,
) -> Any:
    def roles(inputs: Inputs, written: Any, shared: Shared, counter: Ref) -> list[Role]:
        outputs, aside = written
        return Kernel(config, queue, counter, inputs, outputs, aside, shared).roles()

    (*_, H, Hv), tile, readers = problem.sizes, config.tile, config.warpgroups
    loads = functools.partial(Ring.of_loads, dtype=problem.query.dtype, readers=readers)
    staging = Tile.buffer(readers, 64, config.staging_columns, problem.query.dtype)
    shared = Shared(
        loads(config.query_stages, tile.queries, H),
        loads(config.stages, tile.keys, H),
        loads(config.stages, tile.keys, Hv, has_spare=config.gauge_beside_values),
        Tile.buffer(1, 8, CHUNK, problem.query.dtype) if config.gauge_is_apart else None,
        staging if isinstance(outputs, Result) else None,
        inputs.terms.rings(config.stages, config.bias_stages, readers, readers),
        tile_scheduler.announcements(readers),
        landing_barrier(),
    )
    aside = legs.room(problem, queue.blocks, readers, shared.values.columns + 8)
    (outputs, _), _ = launch(
        "jflash_forward",
        roles,
        inputs,
        (outputs, aside),
        shared,
        updated=queue.new_counter(),
        warpgroups=readers + 1,
        blocks=queue.blocks,
    )
    return outputs
