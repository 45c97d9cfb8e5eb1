"""The backward kernel's warpgroup that makes dQ = dS.T @ K, and hands it to the clerks.

It has few registers, so it makes a step's dQ in slices of `BackwardConfig.dq_columns` columns.
"""

import functools

import jax
from jax import lax

from jflash._backends.hopper import wgmma
from jflash._backends.hopper.backward_block import BackwardBlock
from jflash._backends.hopper.dq_sum import DqSum, Turn
from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.internals import pl
from jflash._backends.mosaic.tile import CHUNK, Tile
from jflash._backends.mosaic.tile_scheduler import WorkTile
from jflash._jax.numbers import ceil_div


def make_dq(block: BackwardBlock) -> None:
    keys, d_scores, turns = block.shared.keys, block.shared.d_scores, block.turns
    assert d_scores is not None
    columns = block.config.dq_columns
    chunks = ceil_div(columns, CHUNK)
    slices = block.dq_slices

    def one_work_tile(index: jax.Array, work: WorkTile, first: jax.Array) -> None:
        stop = first + block.steps(work)

        def one_slice(n: jax.Array, turn: Turn, i: jax.Array, _: None) -> None:
            is_last = i == slices - 1
            key = Tile(keys[index].ref.at[pl.ds(i * chunks, chunks)], columns)
            product = wgmma.start(d_scores[n].T, key)
            if block.shared.d_query is not None:
                block.shared.d_query.acquire(n * slices + i)
            d_query = wgmma.wait(product)
            d_scores.release(n, when=is_last)
            keys.release(index, when=is_last & (n == stop - 1))
            if block.shared.d_query is not None:
                _hand_over(block, index, turn, n * slices + i, d_query)
            else:
                own = block.d_query.accumulator.at[turn.batch, turn.head, turn.tile]
                ptx.accumulate(own, i * (columns // 8), d_query)

        def step(n: jax.Array, _: None) -> None:
            turns.wait(n)
            run = functools.partial(one_slice, n, block.turn(n))
            turns.release(n)
            d_scores.wait(n)
            # If the loop were unrolled, ptxas would hold two slices at once and spill.
            lax.fori_loop(0, slices + (ptx.opaque_zero(n) if slices > 1 else 0), run, None)

        keys.wait(index)
        lax.fori_loop(first, stop, step, None)

    block.consume(one_work_tile, keys, d_scores, turns)


def _hand_over(
    block: BackwardBlock, index: jax.Array, turn: Turn, m: jax.Array, x: jax.Array
) -> None:
    """Fills entry m of dQ's buffers with a part of the sum, or with a finished slice of dQ."""
    buffer = block.dq_buffers[m]

    def finish(x: jax.Array) -> None:
        x *= block.work(index).scale * block.plan.gain
        ptx.store_matrix(buffer, x.astype(block.dtype))

    def finish_the_sum() -> None:
        finish(branches.cond(turn.earlier > 0, lambda: ptx.plus_parked(buffer.ref, x), lambda: x))

    if block.dq_sum is DqSum.NEEDLESS:
        finish(x)
    elif block.dq_sum is DqSum.ZEROED:
        ptx.park(buffer.ref, x)
    else:
        branches.cond(turn.is_last, finish_the_sum, lambda: ptx.park(buffer.ref, x))
    ptx.fence()
    block.dq_buffers.publish(m)
