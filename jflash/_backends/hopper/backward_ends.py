"""The kernels before and after the backward kernel.

Both are bound by memory. A block serves 64 queries of one head.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.base import gradient_shapes
from jflash._backends.hopper.dq_sum import DqArrays
from jflash._backends.hopper.offsets import Offsets
from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.launch import launch_grid
from jflash._backends.mosaic.staging import write_out
from jflash._backends.mosaic.tile import (
    CHUNK,
    Ref,
    Tile,
    load_per_row,
    row_constant,
    share_of,
    start_read,
    strips,
    zeros,
)
from jflash._jax.numbers import ceil_div, column
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Problem


class PrepareInputs(NamedTuple):
    """What `prepare` reads.

    Attributes:
      tensors: dO, the output, and its correction.
      per_query: [3, B, N, T filled up to whole tiles]. The normaliser in base 2, and dlse.
      visits: As in `BackwardInputs`, if dQ needs zeros where this is 0.
    """

    tensors: list[Ref]
    per_query: Ref
    visits: Ref | None


class Prepared(NamedTuple):
    """What it writes.

    Attributes:
      row_sums: rowsum(O * dO), [B, N, T filled up], where O is the output plus its correction.
      offsets: [B, N, tiles of queries, `Offsets.words`].
      zeroed: Those of dQ's arrays that need zeros.
      counter: What `TileScheduler.new_counter` would give.
    """

    row_sums: Ref
    offsets: Ref
    zeroed: DqArrays
    counter: Ref


def prepare(
    problem: Problem, inputs: PrepareInputs, offsets: Offsets, zeroed: DqArrays
) -> Prepared:
    """`zeroed` has the shapes of the arrays to zero."""
    B, T, _, N, _, H, Hv = problem.sizes
    tiles = ceil_div(T, 64)
    count = len(inputs.tensors)

    def one_tile(
        index: list[jax.Array],
        inputs: PrepareInputs,
        outputs: Prepared,
        shared: tuple[Ref, Ref],
        _: None,
    ) -> None:
        batch, tile, head = index
        finished, accumulator, counters = outputs.zeroed
        buffer, landed = shared
        copies = [Tile(buffer.at[i], Hv) for i in range(count)]

        def write(normaliser: Normaliser, sums: jax.Array, d_lse: jax.Array) -> None:
            outputs.row_sums[batch, head, pl.ds(64 * tile, 64)] = sums
            delta = jnp.where(normaliser.log_sum == jnp.inf, 0.0, sums - d_lse)
            own = outputs.offsets.at[batch, head, tile]
            offsets.write(own, normaliser, delta * (1 / problem.terms.gain))

        def with_sums() -> None:
            for copy, tensor in zip(copies, inputs.tensors, strict=True):
                start_read(copy, tensor, batch, 64 * tile, head, landed)
            peak, log_sum, d_lse = (
                load_per_row(inputs.per_query.at[i, batch, head], 64 * tile) for i in range(3)
            )
            if accumulator is not None:
                ptx.store_strips(accumulator.at[batch, head, tile], zeros(H))
            for i in range(0 if counters is None else counters.shape[3]):
                counters[batch, head, tile, i] = 0
            plgpu.barrier_wait(landed)
            d_out, *parts_of_out = (ptx.widened(ptx.load_matrix(copy)) for copy in copies)
            products = functools.reduce(lax.add, parts_of_out) * d_out
            sums = functools.reduce(lax.add, strips(products)).sum(axis=1)
            write(Normaliser(peak, log_sum), sums, d_lse)

        def unvisited() -> None:
            """These queries see no key, so O is 0. A long walk may still pass through them."""
            zero = row_constant(0)
            write(Normaliser(zero, row_constant(math.inf)), zero, zero)
            write_out(zeros(H), copies[0], finished, batch, 64 * tile, head)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        def reset_counter() -> None:
            outputs.counter[0] = 0

        branches.when(batch + tile + head == 0, reset_counter)
        if inputs.visits is None:
            with_sums()
        else:
            branches.either(share_of(inputs.visits, batch, head)[tile] == 0, unvisited, with_sums)

    shapes = Prepared(
        row_sums=jax.ShapeDtypeStruct((B, N, 64 * tiles), jnp.float32),
        offsets=jax.ShapeDtypeStruct((B, N, tiles, offsets.words), jnp.float32),
        zeroed=zeroed,
        counter=jax.ShapeDtypeStruct((1,), jnp.int32),
    )
    buffer = Tile.buffer(count, 64, Hv, problem.query.dtype)
    landed = plgpu.Barrier(num_arrivals=count * ceil_div(Hv, CHUNK))
    prepared, _ = launch_grid(
        "jflash_delta",
        one_tile,
        (B, tiles, N),
        inputs=inputs,
        outputs=shapes,
        shared=(buffer, landed),
        updated=None,
    )
    return prepared


def finish(problem: Problem, accumulator: jax.Array) -> jax.Array:
    """Scales dQ, rounds it once, and drops what lies past the last query."""
    B, T, _, N, _, H, _ = problem.sizes

    def one_tile(
        index: list[jax.Array], inputs: tuple[Ref, Ref], d_query: Ref, staging: Ref, _: None
    ) -> None:
        batch, tile, head = index
        accumulator, scale = inputs
        x = ptx.load_strips(accumulator.at[batch, head, tile])
        x *= scale[batch if scale.shape[0] > 1 else 0, 0]
        write_out(x, Tile(staging.at[0], x.shape[1]), d_query, batch, 64 * tile, head)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    d_query, _ = launch_grid(
        "jflash_finish",
        one_tile,
        (B, ceil_div(T, 64), N),
        inputs=(accumulator, column(problem.scale * problem.terms.gain, jnp.float32)),
        outputs=gradient_shapes(problem)["query"],
        shared=Tile.buffer(1, 64, H, problem.query.dtype),
        updated=None,
    )
    return d_query
