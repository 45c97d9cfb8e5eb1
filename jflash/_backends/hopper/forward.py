"""Launches the forward kernel, and under split-KV the kernel that combines its results."""

import dataclasses
import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jflash._backends.base import Device, result_shapes
from jflash._backends.hopper import key_operands, legs, narrow, tuning
from jflash._backends.hopper.division import Division
from jflash._backends.hopper.forward_kernel import ForwardKernel
from jflash._backends.hopper.forward_operands import ForwardInputs, ForwardShared
from jflash._backends.hopper.forward_wide import RELAYED_STATS, WideForwardKernel
from jflash._backends.mosaic import folded_walks, tile_scheduler
from jflash._backends.mosaic.combine import EpilogueInputs, SplitKvOutputs, combine
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.launch import Role, launch
from jflash._backends.mosaic.masking import MaskTests
from jflash._backends.mosaic.pipeline import Pipeline, landing_barrier
from jflash._backends.mosaic.query_rows import QueryRows
from jflash._backends.mosaic.relay import Relay
from jflash._backends.mosaic.slices import SlicedPipeline
from jflash._backends.mosaic.split_queue import SplitQueue
from jflash._backends.mosaic.stream_k import StreamK
from jflash._backends.mosaic.terms import TermOperands
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile
from jflash._backends.mosaic.tile_scheduler import SchedulerTables, SplitScheduler, TileScheduler
from jflash._jax.numbers import bits_of
from jflash._problem.problem import Problem, Result
from jflash._schedule import splits
from jflash._schedule.sequence_keys import KeyTiles
from jflash._sizes import Side

ForwardOutputs = TypeVar("ForwardOutputs", Result, SplitKvOutputs)


def forward(problem: Problem, device: Device) -> Result:
    division = Division.of(problem, device.cores)
    config, row_tiles, is_plain, schedule, *_ = division
    if isinstance(config, tuning.NarrowConfig):
        return narrow.forward(problem, config, row_tiles, schedule, device)
    B, T, _, N, _, _, Hv = problem.sizes
    tile = config.tile
    pack = tuning.pack(problem)
    scheduler, tables = _scheduler(problem, division, device.cores)

    key_tiles = None
    if row_tiles.sequence is not None and not problem.kv.is_paged:
        key_tiles = KeyTiles.of(problem, tile.keys)
    key, value = key_operands.tensors(problem, row_tiles, key_tiles, tile.keys)
    with_bias = pack.with_packed_bias(problem) if pack else problem
    layout = None if is_plain else row_tiles
    terms = TermOperands.of(with_bias, tile, Side.QUERY, layout, key_tiles)
    sinks = problem.terms.sinks
    if sinks is not None:
        sinks = sinks[..., None].astype(jnp.float32) * terms.plan.log_unit
    inputs = ForwardInputs(
        problem.query,
        key,
        value,
        key_operands.scales(problem),
        MaskTests.of(schedule),
        terms,
        tables,
        EpilogueInputs(QueryRows.of(row_tiles, T), None, terms.plan),
    )

    if not isinstance(scheduler, SplitScheduler):
        assert problem.spoiled is None
        if sinks is not None:
            bits = bits_of(sinks, jnp.int32)
            inputs = inputs._replace(tables=tables._replace(head_words=bits))
        per_row = jax.ShapeDtypeStruct((B, N, row_tiles.tiles * tile.queries), jnp.float32)
        outputs = result_shapes(problem).map_rows(lambda _: per_row)
        return _launch(problem, config, scheduler, inputs, outputs).map_rows(lambda x: x[..., :T])

    tables = tables.spoiling(problem.spoiled, row_tiles)
    epilogue = dataclasses.replace(inputs.epilogue, sinks=jax.tree.map(row_tiles.spread, sinks))
    inputs = inputs._replace(tables=tables, epilogue=epilogue)
    shapes = SplitKvOutputs.shapes(problem, scheduler, tile.queries)
    written = _launch(problem, config, scheduler, inputs, shapes)
    result = combine(written, scheduler, tables, inputs.epilogue)
    result = result.map_outputs(lambda x: x.reshape(B, T, N, Hv))
    return result.map_rows(lambda x: row_tiles.collect(x, T))


def _scheduler(
    problem: Problem, division: Division, cores: int
) -> tuple[TileScheduler, SchedulerTables]:
    B, _, _, N, *_ = problem.sizes
    row_tiles, schedule = division.row_tiles, division.schedule
    packs = N // row_tiles.rows.heads
    is_wide = tuning.is_wide(problem.sizes)
    scheduler: TileScheduler
    if division.limits is not None:
        scheduler = SplitQueue.within(division.limits, schedule, B, packs)
    elif division.is_stream_k:
        scheduler = StreamK.of(schedule, B, packs, cores, slot_rows=row_tiles.rows.used)
        if is_wide:
            scheduler = dataclasses.replace(scheduler, slack=1 + row_tiles.rows.used // 8)
    else:
        scheduler = TileScheduler.of(schedule, B, packs, cores)
        if is_wide and not problem.batch_invariant:
            scheduler = folded_walks.for_wide_heads(problem, schedule, packs, cores)
    scheduler = dataclasses.replace(scheduler, leg_steps=splits.leg_steps(schedule))
    tables = scheduler.tables(problem, schedule)
    if isinstance(scheduler, SplitQueue):
        found = splits.split(schedule, row_tiles, scheduler.limits)
        if is_wide and problem.sizes.K == 1:  # All packs read the same keys.
            found = found._replace(closing=jnp.full(1, scheduler.limits.copies, jnp.int32))
        tables = tables._replace(partition=found)
    return scheduler, tables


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
        kernel = WideForwardKernel if config.is_wide else ForwardKernel
        return kernel(config, scheduler, counter, inputs, outputs, scratch, shared).roles()

    shared = _shared_memory(problem, config, scheduler, inputs)
    widths, leading = config.value_widths, config.leading_slices
    columns = max(sum(widths[:leading]), sum(widths[leading:]))
    scratch = legs.scratch_shape(problem, scheduler.blocks, config.consumers, columns)
    (outputs, _), _ = launch(
        "jflash_forward",
        roles,
        inputs,
        (outputs, scratch),
        shared,
        updated=scheduler.new_counter(),
        warpgroups=config.consumers + config.converters + 1,
        blocks=scheduler.blocks,
    )
    return outputs


def _shared_memory(
    problem: Problem, config: tuning.ForwardConfig, scheduler: TileScheduler, inputs: ForwardInputs
) -> ForwardShared:
    dtype = problem.query.dtype
    readers = config.warpgroups
    pieces = inputs.key.pieces(config.keys)
    looks_ahead = isinstance(scheduler, SplitQueue)
    has_staging = not (isinstance(scheduler, SplitScheduler) or config.is_wide)
    widths = config.key_widths, () if config.shares_slices else config.value_widths
    is_one_stream = config.shares_slices and config.converters > 0
    more_loaders = int((looks_ahead or config.is_wide) and not is_one_stream)
    gathers_slices = inputs.key.is_gathered and config.shares_slices
    if more_loaders and gathers_slices and len(config.value_widths) > 2:
        more_loaders = 3 - looks_ahead  # The rest of the producer's four warps.

    def loaded(
        widths: tuple[int, ...],
        stages: int,
        dtype: DTypeLike,
        readers: int,
        has_spare: bool = False,
    ) -> SlicedPipeline:
        loads = functools.partial(Pipeline.of_loads, stages, config.keys, pieces=pieces)
        return SlicedPipeline.of(
            widths, lambda x: loads(x, dtype, readers=readers, has_spare=has_spare)
        )

    def converted(columns: int) -> Pipeline:
        data = Tile.buffer(config.stages, config.keys, columns, dtype)
        return Pipeline.of(data, config.stages, arrivals=1, readers=readers, columns=columns)

    stored = None
    if config.converters:
        narrow = zip(widths, problem.kv.dtypes, strict=True)
        stored = tuple(loaded(each, config.stored_stages, x, readers=1) for each, x in narrow)
        keys, values = (SlicedPipeline.of(each, converted) for each in widths)
    else:
        keys = loaded(widths[0], config.stages, dtype, readers)
        values = loaded(widths[1], config.stages, dtype, readers, config.gauge_beside_values)
    listeners = config.consumers + config.converters + looks_ahead + more_loaders
    return ForwardShared(
        queries=Pipeline.of_loads(
            config.query_stages, config.tile.queries, keys.columns, dtype, readers=readers
        ),
        keys=keys,
        values=values,
        stored=stored,
        relay=Relay.of(config.keys, dtype, RELAYED_STATS) if config.is_wide else None,
        gauge=Tile.buffer(1, 8, CHUNK, dtype) if config.gauge_is_apart else None,
        staging=Tile.buffer(readers, 64, config.staging_columns, dtype) if has_staging else None,
        terms=inputs.terms.pipelines(config.stages, config.bias_stages, readers, readers),
        work_tiles=tile_scheduler.announcements(listeners),
        wants_work=plgpu.Barrier(num_arrivals=1) if looks_ahead else None,
        landed=[landing_barrier(pieces)] * (1 + more_loaders),
    )
