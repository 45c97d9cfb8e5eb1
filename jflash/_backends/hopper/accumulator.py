"""The small kernels before and after the backward kernel, around dQ's float32 accumulator.

Both are bound by memory. A block serves 64 queries of one head.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jflash._backends.base import gradient_shapes
from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.launch import launch_blocks
from jflash._backends.mosaic.staging import write_out
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile, start_read, strips
from jflash._jax.numbers import ceil_div, column
from jflash._problem.problem import Problem, Result


def prepare(problem: Problem, result: Result, d_out: jax.Array) -> tuple[jax.Array, jax.Array]:
    """rowsum(O * dO) as [B, N, T], and an accumulator of zeros, with tiles for `ptx.accumulate`."""
    B, T, _, N, _, H, Hv = problem.sizes
    tensors, tiles = [d_out, *jax.tree.leaves((result.out, result.out_correction))], ceil_div(T, 64)

    def one_tile(place: Any, tensors: list[Ref], outputs: list[Ref], shared: Any, _: None) -> None:
        (batch, tile, head), (sums, accumulator), (buffer, landed) = place, outputs, shared
        copies = [Tile(buffer.at[i], Hv) for i in range(len(tensors))]
        for copy, tensor in zip(copies, tensors, strict=True):
            start_read(copy, tensor, batch, 64 * tile, head, landed)
        ptx.zero_accumulated(accumulator.at[batch, head, tile], T - 64 * tile)
        plgpu.barrier_wait(landed)
        d_out, *parts = (ptx.widened(ptx.load_matrix(copy)) for copy in copies)
        products = functools.reduce(lax.add, parts) * d_out
        row_sums = functools.reduce(lax.add, strips(products)).sum(axis=1)
        sums[batch, head, pl.ds(64 * tile, 64)] = row_sums

    shapes = (B, N, 64 * tiles), (B, N, tiles, 4, H // 8, 128)
    landed = plgpu.Barrier(num_arrivals=len(tensors) * ceil_div(Hv, CHUNK))
    (sums, accumulator), _ = launch_blocks(
        "jflash_delta",
        one_tile,
        (B, tiles, N),
        tensors,
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        (Tile.buffer(len(tensors), 64, Hv, d_out.dtype), landed),
    )
    return sums[..., :T], accumulator


def finish(problem: Problem, accumulator: jax.Array, factor: float) -> jax.Array:
    """The post-process: scales dQ, rounds it once, and drops what lies past the last query."""
    query, (B, N, tiles, *_) = problem.query, accumulator.shape

    def one_tile(place: Any, inputs: Any, d_query: Ref, staging: Ref, _: None) -> None:
        (batch, tile, head), (accumulator, scale) = place, inputs
        x = ptx.load_accumulated(accumulator.at[batch, head, tile], query.shape[1] - 64 * tile)
        x *= scale[batch if scale.shape[0] > 1 else 0, 0]
        write_out(x, Tile(staging.at[0], x.shape[1]), d_query, batch, 64 * tile, head)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    return launch_blocks(
        "jflash_finish",
        one_tile,
        (B, tiles, N),
        (accumulator, column(problem.scale * (problem.terms.gain * factor), jnp.float32)),
        gradient_shapes(problem)["query"],
        Tile.buffer(1, 64, query.shape[3], query.dtype),
    )[0]
