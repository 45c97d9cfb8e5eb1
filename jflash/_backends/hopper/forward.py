"""Launches the forward kernel, and under split-KV the kernel that combines its results."""

import dataclasses
import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jflash._backends.base import Device, result_shapes
from jflash._backends.gpu import pack_gqa
from jflash._backends.gpu.pack_gqa import PackGqa
from jflash._backends.hopper import costs, key_operands, legs, narrow, tuning
from jflash._backends.hopper.forward_kernel import ForwardKernel
from jflash._backends.hopper.forward_operands import ForwardInputs, ForwardShared
from jflash._backends.hopper.forward_wide import RELAYED_STATS, WideForwardKernel
from jflash._backends.mosaic import folded_walks, stream_k, tile_scheduler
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
from jflash._jax.numbers import bits_of, ceil_div
from jflash._problem.problem import Problem, Result
from jflash._schedule import splits
from jflash._schedule.row_tiles import RowTiles
from jflash._schedule.sequence_keys import KeyTiles
from jflash._schedule.splits import SplitLimits
from jflash._schedule.walks import Schedule, by_query, by_row_tiles
from jflash._sizes import Side

ForwardOutputs = TypeVar("ForwardOutputs", Result, SplitKvOutputs)


def forward(problem: Problem, device: Device) -> Result:
    if few := tuning.narrow(problem):
        return narrow.forward(problem, few, device)
    B, T, _, N, _, _, Hv = problem.sizes
    config = tuning.forward(problem, device.cores)
    tile = config.tile
    pack = tuning.pack(problem)
    row_tiles = RowTiles.of(problem, pack_gqa.tile_rows(problem, pack, tile.queries))
    is_plain = not (pack or problem.batch_invariant) and row_tiles.sequence is None
    schedule = by_query(problem, tile) if is_plain else by_row_tiles(problem, row_tiles, tile)
    scheduler, tables = _scheduler(problem, schedule, row_tiles, pack, device.cores)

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
    problem: Problem, schedule: Schedule, row_tiles: RowTiles, pack: PackGqa | None, cores: int
) -> tuple[TileScheduler, SchedulerTables]:
    B, _, S, N, *_ = problem.sizes
    packs = N // row_tiles.rows.heads
    columns = ceil_div(S, schedule.tile.keys)
    slowdown = costs.stream_k_slowdown(problem, schedule.tile, Side.QUERY)
    is_packed = row_tiles.sequence is not None
    wants_splits = pack or stream_k.is_faster(schedule, B, packs, cores, columns, slowdown)
    may_mix = is_packed and not problem.visibility.has_single_queries
    is_wide = tuning.is_wide(problem.sizes)
    scheduler: TileScheduler
    if not (wants_splits or is_packed):
        scheduler = TileScheduler.of(schedule, B, packs, cores)
        if is_wide and not problem.batch_invariant:
            scheduler = folded_walks.for_wide_heads(problem, schedule, packs, cores)
    elif may_mix or problem.batch_invariant:
        bound = None if problem.kv.is_paged else columns
        limits = SplitLimits.of(schedule, row_tiles, (B, packs), cores, bound, fills_waves=is_wide)
        if problem.is_for_backward and not wants_splits:  # No sequence is decoding.
            limits = limits.without_splits()
        scheduler = SplitQueue.within(limits, schedule, B, packs)
    else:
        scheduler = StreamK.of(schedule, B, packs, cores, slot_rows=row_tiles.rows.used)
        if is_wide:
            scheduler = dataclasses.replace(scheduler, slack=1 + row_tiles.rows.used // 8)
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
