"""The backward kernel's warps that bring dQ to global memory. `dq_sum` describes their work.

Slice i of step n is entry n * slices + i of dQ's buffers. A clerk owns one buffer. It grants that
to dQ's warpgroup, waits for it to be filled, and sends it off.

No turn waits for ever. A block gets its turns in the order of its steps, and a turn waits only for
earlier ones. So the earliest of all that are open is at the front of its block, and free to go.
"""

import jax
import numpy as np
from jax import lax

from jflash._backends.hopper.backward_block import BackwardBlock, QueryTile
from jflash._backends.hopper.dq_sum import ARRIVED, TICKETS, DqSum, Turn
from jflash._backends.mosaic import branches, ptx
from jflash._backends.mosaic.internals import pl, plgpu
from jflash._backends.mosaic.tile import CHUNK, Ref, box_of, share_of
from jflash._backends.mosaic.tile_scheduler import WorkTile
from jflash._jax.numbers import Numeric


def announce_turn(block: BackwardBlock, work: WorkTile, n: jax.Array, queries: QueryTile) -> None:
    """The producer finds step n's turn."""
    tile, head = queries
    turn = Turn(work.batch, head, tile, earlier=np.int32(0), total=np.int32(1))
    if block.dq_sum.takes_turns:
        turn = turn._replace(total=share_of(block.inputs.visits, work.batch, head)[tile])
    if block.dq_sum is DqSum.IN_ORDER:
        turn = turn._replace(earlier=block.inputs.earlier_visits[work.entry, tile])
    if block.dq_sum is DqSum.ON_ARRIVAL:
        turn = turn._replace(earlier=ptx.take_ticket(_counter(block, turn, TICKETS)))
    block.turns.acquire(n)
    for place, word in enumerate(turn):
        block.turns.data[block.turns.slot(n), place] = word
    block.turns.publish(n)


def sign(block: BackwardBlock) -> None:
    """The signer tells the other blocks of each part that the clerks have sent."""

    def step(n: jax.Array, _: None) -> None:
        block.turns.wait(n)
        turn = block.turn(n)
        plgpu.barrier_wait(block.shared.sent.at[block.turns.slot(n)])
        block.turns.release(n)
        branches.when_in_a_warp(~turn.is_last, lambda: ptx.count_up(_counter(block, turn, ARRIVED)))

    def one_work_tile(_: jax.Array, work: WorkTile, first: jax.Array) -> None:
        lax.fori_loop(first, first + block.steps(work), step, None)

    block.consume(one_work_tile, block.turns)


def serve(block: BackwardBlock, clerk: Numeric) -> None:
    buffers = block.dq_buffers
    slices = np.int32(block.dq_slices)
    send = {DqSum.NEEDLESS: _store_finished, DqSum.ZEROED: _add}.get(block.dq_sum, _take_turn)

    def step(n: jax.Array, m: jax.Array) -> jax.Array:
        """m is this clerk's next entry."""

        def one_slice(m: jax.Array) -> jax.Array:
            send(block, block.turn(n), m, m - n * slices)
            if block.dq_sum.takes_turns:
                plgpu.barrier_arrive(block.shared.sent.at[block.turns.slot(n)])
            return m + buffers.stages

        block.turns.wait(n)
        m = lax.while_loop(lambda m: m < (n + 1) * slices, one_slice, m)
        block.turns.release(n)
        return m

    def one_work_tile(_: jax.Array, work: WorkTile, first: jax.Array) -> None:
        start = first * slices
        m = start + buffers.slot(clerk + buffers.stages - buffers.slot(start))
        lax.fori_loop(first, first + block.steps(work), step, m)

    block.consume(one_work_tile, block.turns)


def _take_turn(block: BackwardBlock, turn: Turn, m: jax.Array, i: jax.Array) -> None:
    buffers = block.dq_buffers
    arrived = _counter(block, turn, ARRIVED)
    place = _in_accumulator(block, turn, i)

    def take_back() -> None:
        ptx.await_count(arrived, turn.earlier)
        ptx.take_back(buffers[m].ref, *place, block.shared.spare.at[buffers.slot(m)])

    def as_the_last() -> None:
        branches.when_in_a_warp(turn.earlier > 0, take_back)
        _store_finished(block, turn, m, i)

    def before_the_last() -> None:
        buffers.release(m)
        # Unless their order matters, additions need only come after the first part's store.
        needed = turn.earlier if block.dq_sum is DqSum.IN_ORDER else np.int32(1)
        branches.when_in_a_warp(turn.earlier > 0, lambda: ptx.await_count(arrived, needed))
        buffers.wait(m)
        ptx.send_parked(buffers[m].ref, *place, adds=turn.earlier)
        plgpu.wait_smem_to_gmem(0)

    branches.either_in_a_warp(turn.is_last, as_the_last, before_the_last)


def _store_finished(block: BackwardBlock, turn: Turn, m: jax.Array, i: jax.Array) -> None:
    buffers = block.dq_buffers
    buffers.release(m)
    buffers.wait(m)
    rows = pl.ds(64 * turn.tile, 64)
    for c in range(buffers[m].chunks):
        column = i * buffers.columns + c * CHUNK
        box = box_of(block.d_query.finished, turn.batch, rows, turn.head, column)
        plgpu.copy_smem_to_gmem(buffers[m].ref.at[c], box)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _add(block: BackwardBlock, turn: Turn, m: jax.Array, i: jax.Array) -> None:
    buffers = block.dq_buffers
    buffers.release(m)
    buffers.wait(m)
    ptx.send_parked(buffers[m].ref, *_in_accumulator(block, turn, i), adds=1)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _in_accumulator(block: BackwardBlock, turn: Turn, i: jax.Array) -> tuple[Ref, Numeric, Numeric]:
    """The turn's tile, the first strip of slice i, and how many of its strips lie in the head."""
    accumulator = block.d_query.accumulator
    own, strips = block.config.dq_columns // 8, accumulator.shape[3]
    count = lax.min(strips - i * own, np.int32(own)) if strips % own else own
    return accumulator.at[turn.batch, turn.head, turn.tile], i * own, count


def _counter(block: BackwardBlock, turn: Turn, which: int) -> Ref:
    return block.d_query.counters.at[turn.batch, turn.head, turn.tile, pl.ds(which, 1)]
