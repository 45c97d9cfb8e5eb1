"""Launches the forward kernel, and under split-KV the kernel that combines its results."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.base import Device, result_shapes
from jflash._backends.gpu.pack_gqa import PackGqa
from jflash._backends.hopper import costs, legs, tuning
from jflash._backends.hopper.forward_kernel import ForwardInputs, ForwardKernel, ForwardShared
from jflash._backends.mosaic import stream_k, tile_scheduler
from jflash._backends.mosaic.combine import EpilogueInputs, SplitKvOutputs, combine
from jflash._backends.mosaic.launch import Role, launch
from jflash._backends.mosaic.masking import MaskTests
from jflash._backends.mosaic.pipeline import GlobalTensor, Pipeline, landing_barrier
from jflash._backends.mosaic.stream_k import StreamK
from jflash._backends.mosaic.terms import TermOperands
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile
from jflash._backends.mosaic.tile_scheduler import TileScheduler
from jflash._jax.numbers import ceil_div, round_up
from jflash._problem.problem import Problem, Result
from jflash._schedule import idle_tokens
from jflash._schedule.walks import by_query
from jflash._sizes import Side

ForwardOutputs = TypeVar("ForwardOutputs", Result, SplitKvOutputs)


def forward(problem: Problem, device: Device) -> Result:
    B, T, S, N, *_ = problem.sizes
    config = tuning.forward(problem, device.cores)
    tile = config.tile
    idle_keys = idle_tokens.find(problem, Side.KEY)
    if pack_gqa := PackGqa.of(problem):
        problem = pack_gqa.with_packed_bias(problem)
        schedule = pack_gqa.schedule(problem, tile)
        heads = N // pack_gqa.heads
    else:
        schedule = by_query(problem, tile)
        heads = N
    columns, slowdown = ceil_div(S, tile.keys), costs.stream_k_slowdown(problem, tile, Side.QUERY)
    if pack_gqa or stream_k.is_faster(schedule, B, heads, device.cores, columns, slowdown):
        scheduler: TileScheduler = StreamK.of(schedule, B, heads, device.cores)
    else:
        scheduler = TileScheduler.of(schedule, B, heads, device.cores)
    inputs = ForwardInputs(
        # A mask replaces the scores of idle queries and keys, so those need no zeroing. That does
        # not hold for keys that a term hides, as -inf + NaN is NaN.
        query=GlobalTensor(problem.query),
        key=GlobalTensor.of(problem.key, idle_keys if problem.terms.may_hide else None, tile.keys),
        value=GlobalTensor.of(problem.value, idle_keys, tile.keys),
        tests=MaskTests.of(schedule),
        terms=TermOperands.of(problem, tile, Side.QUERY, pack_gqa),
        tables=scheduler.tables(problem, schedule),
    )
    sinks = problem.terms.sinks
    if sinks is not None:
        sinks = sinks[..., None].astype(jnp.float32) * inputs.terms.plan.log_unit
    if isinstance(scheduler, StreamK):
        pack_gqa = pack_gqa or PackGqa(heads=1, queries=T)  # This leaves each query in its place.
        return _with_split_kv(problem, config, scheduler, inputs, sinks, pack_gqa)

    if sinks is not None:
        bits = lax.bitcast_convert_type(sinks, jnp.int32)
        inputs = inputs._replace(tables=inputs.tables._replace(head_words=bits))
    per_row = jax.ShapeDtypeStruct((B, N, round_up(T, tile.queries)), jnp.float32)
    outputs = result_shapes(problem).map_rows(lambda _: per_row)
    return _launch(problem, config, scheduler, inputs, outputs).map_rows(lambda x: x[..., :T])


def _with_split_kv(
    problem: Problem,
    config: tuning.ForwardConfig,
    scheduler: StreamK,
    inputs: ForwardInputs,
    sinks: jax.Array | None,
    pack_gqa: PackGqa,
) -> Result:
    height = config.tile.queries
    if sinks is not None:
        inputs = inputs._replace(sinks=pack_gqa.pack_table(sinks, scheduler.shape[2] * height))
    outputs = SplitKvOutputs.shapes(problem, scheduler, pack_gqa, height)
    written = _launch(problem, config, scheduler, inputs, outputs)
    epilogue_inputs = EpilogueInputs(inputs.tables, inputs.sinks, inputs.terms.plan)
    return combine(written, scheduler, epilogue_inputs)


def _launch(
    problem: Problem,
    config: tuning.ForwardConfig,
    scheduler: TileScheduler,
    inputs: ForwardInputs,
    outputs: ForwardOutputs,
) -> ForwardOutputs:
    def roles(
        inputs: ForwardInputs,
        written: tuple[ForwardOutputs, Ref | None],
        shared: ForwardShared,
        counter: Ref | None,
    ) -> list[Role]:
        outputs, scratch = written
        return ForwardKernel(config, scheduler, counter, inputs, outputs, scratch, shared).roles()

    *_, H, Hv = problem.sizes
    dtype = problem.query.dtype
    readers = config.warpgroups
    loads = functools.partial(Pipeline.of_loads, dtype=dtype, readers=readers)
    staging = Tile.buffer(readers, 64, config.staging_columns, dtype)
    shared = ForwardShared(
        queries=loads(config.query_stages, config.tile.queries, H),
        keys=loads(config.stages, config.keys, H),
        values=loads(config.stages, config.keys, Hv, has_spare=config.gauge_beside_values),
        gauge=Tile.buffer(1, 8, CHUNK, dtype) if config.gauge_is_apart else None,
        staging=staging if isinstance(outputs, Result) else None,
        terms=inputs.terms.pipelines(config.stages, config.bias_stages, readers, readers),
        work_tiles=tile_scheduler.announcements(readers),
        landed=landing_barrier(),
    )
    scratch = legs.scratch_shape(problem, scheduler.blocks, readers, shared.values.columns + 8)
    (outputs, _), _ = launch(
        "jflash_forward",
        roles,
        inputs,
        (outputs, scratch),
        shared,
        updated=scheduler.new_counter(),
        warpgroups=readers + 1,
        blocks=scheduler.blocks,
    )
    return outputs
