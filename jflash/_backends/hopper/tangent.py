"""Launches the forward kernel with tangents."""

import dataclasses

import jax
import jax.numpy as jnp

from jflash._backends.base import Device, result_shapes
from jflash._backends.gpu import limits, tables
from jflash._backends.gpu.tangent import Moving
from jflash._backends.hopper import alternating, derivative_tuning, legs
from jflash._backends.hopper.derivative_tuning import Holding
from jflash._backends.hopper.tangent_kernel import TangentInputs, TangentKernel, TangentShared
from jflash._backends.hopper.walking import WalkInputs, WalkShared
from jflash._backends.mosaic.launch import Role, launch
from jflash._backends.mosaic.masking import MaskTests
from jflash._backends.mosaic.tensor import GlobalTensor
from jflash._backends.mosaic.terms import TermOperands
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile
from jflash._backends.mosaic.tile_scheduler import TileScheduler
from jflash._jax.numbers import round_up
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule import idle_tokens
from jflash._schedule.walks import by_query
from jflash._sizes import Side


def tangent(problem: Problem, tangents: Gradients, device: Device) -> tuple[Result, Result]:
    # A batch-invariant call takes only the tangents from here, which need no legs of its kind.
    problem = dataclasses.replace(problem, batch_invariant=False)
    B, T, _, N, _, _, Hv = problem.sizes
    arrays = problem.arrays() | {tables.tangent_name(name): x for name, x in tangents.items()}
    row_names, column_names = (
        tuple(x for name in names for x in (name, tables.tangent_name(name)) if x in arrays)
        for names in (["query"], ["key", "value"])
    )
    more_tables = tables.of_tangents(problem, tangents)
    has_matrix = "bias" in tangents and problem.terms.has_matrix_bias
    rows, columns = ([arrays[x].shape[3] for x in names] for names in (row_names, column_names))
    holding = Holding(Side.QUERY, rows, columns, len(more_tables), 1 + has_matrix)
    config = derivative_tuning.tangent(problem, holding)

    tile = config.tile(Side.QUERY)
    schedule = by_query(problem, tile)
    scheduler = TileScheduler.of(schedule, B, N, device.cores)
    idle = idle_tokens.find(problem, Side.KEY)
    terms = TermOperands.of(problem, tile, Side.QUERY, more_tables=more_tables)
    walk = WalkInputs(
        rows=tuple(GlobalTensor(arrays[name]) for name in row_names),
        columns=tuple(GlobalTensor.of(arrays[name], idle, tile.keys) for name in column_names),
        tests=MaskTests.of(schedule),
        terms=terms,
        tables=scheduler.tables(problem, schedule),
    )
    of_bias = bias_pipelines = None
    if has_matrix:
        plan = dataclasses.replace(terms.plan, diagonals=())
        of_bias = TermOperands(plan, None, None, limits.loadable(tangents["bias"]), None)
        bias_pipelines = of_bias.pipelines(0, config.bias_stages, readers=2, bias_readers=2)
    sinks = problem.terms.sinks, tangents.get("sinks")
    own = TangentInputs(of_bias, *jax.tree.map(lambda x: x[..., None].astype(jnp.float32), sinks))
    own_shared = TangentShared(
        bias_pipelines,
        Tile.buffer(1, 8, CHUNK, problem.query.dtype) if problem.wants_out_correction else None,
    )

    per_row = jax.ShapeDtypeStruct((B, N, round_up(T, tile.queries)), jnp.float32)
    shapes = result_shapes(problem).map_rows(lambda _: per_row)
    # Both sums, and a strip for the centre.
    scratch = legs.scratch_shape(problem, scheduler.blocks, 2, 2 * round_up(Hv, 16) + 8)

    def roles(
        inputs: tuple[WalkInputs, TangentInputs],
        outputs: tuple[Result, Result, Ref | None],
        shared: tuple[WalkShared, Ref | None, TangentShared],
        counter: Ref | None,
    ) -> list[Role]:
        (walk, own), (walk_shared, staging, own_shared) = inputs, shared
        common = scheduler, counter, walk, walk_shared, config, row_names, column_names, staging
        return TangentKernel(*common, Moving.of(tangents), own, own_shared, *outputs).roles()

    (result, found, _), _ = launch(
        "jflash_tangent",
        roles,
        (walk, own),
        (shapes, Result(*shapes[:2]), scratch),
        (*alternating.shared_memory(config, walk.rows, walk.columns, terms), own_shared),
        updated=scheduler.new_counter(),
        warpgroups=3,
        blocks=scheduler.blocks,
    )
    return result.map_rows(lambda x: x[..., :T]), found.map_rows(lambda x: x[..., :T])
