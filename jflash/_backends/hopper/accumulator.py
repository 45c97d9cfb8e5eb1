"""The backward pass's preprocessing and postprocessing, around dQ's float32 accumulator.

Both kernels are bound by memory. A block serves 64 queries of one head.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.base import gradient_shapes
from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.launch import launch_grid
from jflash._backends.mosaic.staging import write_out
from jflash._backends.mosaic.tile import CHUNK, Ref, Tile, start_read, strips
from jflash._jax.numbers import ceil_div, column
from jflash._problem.problem import Problem, Result


def prepare(problem: Problem, result: Result, d_out: jax.Array) -> tuple[jax.Array, jax.Array]:
    """rowsum(O * dO) as [B, N, T], and an accumulator of zeros, with tiles for `ptx.accumulate`.

    O is the output plus its correction.
    """
    B, T, _, N, _, H, Hv = problem.sizes
    tensors = [d_out, *jax.tree.leaves((result.out, result.out_correction))]
    tiles = ceil_div(T, 64)

    def one_tile(
        index: list[jax.Array],
        tensors: list[Ref],
        outputs: list[Ref],
        shared: tuple[Ref, Ref],
        _: None,
    ) -> None:
        batch, tile, head = index
        sums, accumulator = outputs
        buffer, landed = shared
        copies = [Tile(buffer.at[i], Hv) for i in range(len(tensors))]
        for copy, tensor in zip(copies, tensors, strict=True):
            start_read(copy, tensor, batch, 64 * tile, head, landed)
        ptx.zero_accumulated(accumulator.at[batch, head, tile], T - 64 * tile)
        plgpu.barrier_wait(landed)
        d_out, *parts_of_out = (ptx.widened(ptx.load_matrix(copy)) for copy in copies)
        products = functools.reduce(lax.add, parts_of_out) * d_out
        row_sums = functools.reduce(lax.add, strips(products)).sum(axis=1)
        sums[batch, head, pl.ds(64 * tile, 64)] = row_sums

    shapes = (B, N, 64 * tiles), (B, N, tiles, 4, H // 8, 128)
    outputs: list[Ref] = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    landed = plgpu.Barrier(num_arrivals=len(tensors) * ceil_div(Hv, CHUNK))
    (sums, accumulator), _ = launch_grid(
        "jflash_delta",
        one_tile,
        (B, tiles, N),
        inputs=tensors,
        outputs=outputs,
        shared=(Tile.buffer(len(tensors), 64, Hv, d_out.dtype), landed),
        updated=None,
    )
    return sums[..., :T], accumulator


def finish(problem: Problem, accumulator: jax.Array, factor: float) -> jax.Array:
    """Scales dQ, also by `factor`, rounds it once, and drops what lies past the last query."""
    B, T, _, N, _, H, _ = problem.sizes

    def one_tile(
        index: list[jax.Array], inputs: tuple[Ref, Ref], d_query: Ref, staging: Ref, _: None
    ) -> None:
        batch, tile, head = index
        accumulator, scale = inputs
        x = ptx.load_accumulated(accumulator.at[batch, head, tile], T - 64 * tile)
        x *= scale[batch if scale.shape[0] > 1 else 0, 0]
        write_out(x, Tile(staging.at[0], x.shape[1]), d_query, batch, 64 * tile, head)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    d_query, _ = launch_grid(
        "jflash_finish",
        one_tile,
        (B, ceil_div(T, 64), N),
        inputs=(accumulator, column(problem.scale * (problem.terms.gain * factor), jnp.float32)),
        outputs=gradient_shapes(problem)["query"],
        shared=Tile.buffer(1, 64, H, problem.query.dtype),
        updated=None,
    )
    return d_query
