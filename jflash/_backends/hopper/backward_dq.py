"""The backward kernel's warpgroup that makes dQ = dS.T @ K, and sends it to global memory.

It has few registers, so it makes a step's dQ in slices of `BackwardConfig.dq_columns` columns.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.hopper import wgmma
from jflash._backends.hopper.backward_block import BackwardBlock, QueryTile
from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.internals import pl
from jflash._backends.mosaic.staging import write_out
from jflash._backends.mosaic.tile import CHUNK, Tile
from jflash._backends.mosaic.tile_scheduler import WorkTile


def make_dq(block: BackwardBlock) -> None:
    keys = block.shared.keys
    d_scores = block.shared.d_scores
    assert d_scores is not None
    columns = block.config.dq_columns
    chunks = columns // CHUNK
    slices = keys[0].chunks // chunks

    def one_work_tile(index: jax.Array, work: WorkTile, first: jax.Array) -> None:
        steps = block.steps(work)

        def one_slice(j: jax.Array, i: jax.Array, _: None) -> None:
            n = first + j
            is_last = i == slices - 1
            key = Tile(keys[index].ref.at[pl.ds(i * chunks, chunks)], columns)
            product = wgmma.start(d_scores[n].T, key)
            work = block.work(index)
            queries = block.queries_at(work, j)
            d_query = wgmma.wait(product)
            d_scores.release(n, when=is_last)
            keys.release(index, when=is_last & (j == steps - 1))
            _send(block, d_query, work, queries, i, n * slices + i)

        def step(j: jax.Array, _: None) -> None:
            d_scores.wait(first + j)
            # If the loop were unrolled, ptxas would hold two slices at once and spill.
            lax.fori_loop(0, slices + ptx.opaque_zero(j), functools.partial(one_slice, j), None)

        keys.wait(index)
        lax.fori_loop(0, steps, step, None)

    block.consume(one_work_tile, keys, d_scores)


def _send(
    block: BackwardBlock,
    x: jax.Array,
    work: WorkTile,
    queries: QueryTile,
    i: jax.Array,
    sent_before: jax.Array,
) -> None:
    """Adds slice i of a step's dQ to the accumulator, or, where there is none, stores it."""
    target = block.outputs.d_query
    buffer = block.shared.d_query
    stages = block.config.dq_stages
    columns = x.shape[1]
    tile, head = queries
    if target.dtype == jnp.float32:
        stage = None if buffer is None else buffer.at[sent_before & (stages - 1)]
        T = block.inputs.query.array.shape[1]
        rows = T - 64 * tile if T % 64 else 64
        own = target.at[work.batch, head, tile]
        ptx.accumulate(own, rows, i * (columns // 8), x, stage, pending=stages - 1)
    else:
        x *= work.scale * block.gain
        staging = Tile(buffer.at[0], columns)
        write_out(x, staging, target, work.batch, 64 * tile, head, column=i * columns)
