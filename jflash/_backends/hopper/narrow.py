"""Launches the narrow kernel, which is the forward pass of a decoding step."""

import functools

import jax
import jax.numpy as jnp

from jflash._backends.base import Device
from jflash._backends.gpu import tables
from jflash._backends.hopper import key_operands
from jflash._backends.hopper.narrow_epilogue import NarrowEpilogue, record_size
from jflash._backends.hopper.narrow_kernel import NarrowKernel
from jflash._backends.hopper.narrow_operands import NarrowInputs, NarrowOutputs, NarrowShared
from jflash._backends.hopper.tuning import NarrowConfig
from jflash._backends.mosaic import tile_scheduler
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.launch import Role, as_constant, launch
from jflash._backends.mosaic.pipeline import Pipeline
from jflash._backends.mosaic.ptx.arrivals import MOST_ARRIVALS
from jflash._backends.mosaic.query_rows import QueryRows
from jflash._backends.mosaic.stream_k import StreamK
from jflash._backends.mosaic.terms import TermsPlan
from jflash._problem.problem import Problem, Result
from jflash._schedule.conditions import Range
from jflash._schedule.row_tiles import RowTiles
from jflash._schedule.walks import Schedule
from jflash._sizes import Side


def forward(
    problem: Problem, config: NarrowConfig, row_tiles: RowTiles, schedule: Schedule, device: Device
) -> Result:
    B, T, _, N, _, H, Hv = problem.sizes
    rows = row_tiles.rows
    scheduler = StreamK.of(schedule, B, N // rows.heads, device.cores, slot_rows=rows.used)
    assert scheduler.teams <= MOST_ARRIVALS
    key, value = key_operands.tensors(problem, row_tiles, None, config.keys)
    lo, hi = map(as_constant, schedule.ranges)
    terms = problem.terms
    alibi = None, None
    if terms.slopes is not None:
        values = tables.values(problem, Side.QUERY, (T, 1))
        alibi = row_tiles.spread(values["slopes"]), row_tiles.spread(values["i"])
    inputs = NarrowInputs(
        problem.query.reshape(-1, H),
        QueryRows.of(row_tiles, T),
        key,
        value,
        key_operands.scales(problem),
        Range(lo if schedule.tests_lo else None, hi),
        alibi,
        jax.tree.map(lambda x: x.astype(jnp.float32), terms.sinks),
        scheduler.tables(problem, schedule).spoiling(problem.spoiled, row_tiles),
        problem.kv.scales_by_token,
        TermsPlan.of_logits(terms.soft_cap),
    )
    record = record_size(Hv)
    shapes = NarrowOutputs(
        jax.ShapeDtypeStruct((B * T * N * Hv // config.run, config.run), problem.query.dtype),
        jax.ShapeDtypeStruct((B * T * N, 8), jnp.float32),
        jax.ShapeDtypeStruct((scheduler.partial_rows * record,), jnp.float32),
        jax.ShapeDtypeStruct((scheduler.blocks, 2), jnp.int32),
    )
    readers = config.keys // 64
    loads = functools.partial(
        Pipeline.of_loads,
        config.stages,
        config.keys,
        readers=readers,
        pieces=key.pieces(config.keys),
    )
    records = plgpu.SMEM((4 * readers * config.rows * record,), jnp.float32)
    shared = NarrowShared(
        keys=loads(H, problem.kv.dtypes[0]),
        values=loads(Hv, problem.kv.dtypes[1]),
        sums=Pipeline.of(records, 1, arrivals=readers, readers=1),
        work_tiles=tile_scheduler.announcements(readers + config.loaders - 1),
    )

    def roles(
        inputs: NarrowInputs, outputs: NarrowOutputs, shared: NarrowShared, _: None
    ) -> list[Role]:
        epilogue = NarrowEpilogue(scheduler, inputs, outputs, shared.sums)
        return NarrowKernel(scheduler, inputs, shared, epilogue, config.loaders).roles()

    (out, lse, *_), _ = launch(
        "jflash_narrow",
        roles,
        inputs,
        shapes,
        shared,
        updated=None,
        warpgroups=readers + 1,
        blocks=scheduler.blocks,
    )
    max_logits = lse[:, 1] if problem.wants_max_logits else None
    result = Result(out.reshape(B, T, N, Hv), lse[:, 0], max_logits=max_logits)
    return result.map_rows(lambda x: x.reshape(B, T, N).mT)
