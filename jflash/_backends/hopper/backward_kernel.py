"""The backward kernel: five products a step, shared among three warpgroups and a producer.

A block holds a tile of keys and values while tiles of queries and of dO stream past. All matrices
of scores are transposed, with keys as rows, so that P and dS are in registers just as the products
for dV and dK need them:

    S  = K @ Q.T      P  = exp(logits(S) - lse)      backward_weights
    dP = V @ dO.T     dS = P * (dP - delta)          backward_dkv
    dV += P @ dO      dK += dS @ Q                   backward_dkv
    dQ += dS.T @ K                                   backward_dq

dS goes through shared memory to a warpgroup that only makes dQ, so the others never wait for
global memory. This module has the roles and the producer.
"""

import functools

import jax
import numpy as np
from jax import lax

from jflash._backends.hopper import backward_clerks, backward_dkv, backward_dq
from jflash._backends.hopper.backward_block import BackwardBlock
from jflash._backends.mosaic import branches
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.launch import Role
from jflash._backends.mosaic.tensor import TensorTile
from jflash._backends.mosaic.terms import ScoreTile
from jflash._backends.mosaic.tile_scheduler import WorkTile
from jflash._jax.numbers import Numeric


def roles(block: BackwardBlock) -> list[Role]:
    dkv_registers, dq_registers, producer_registers = block.config.registers
    if block.config.keys == 128:
        found = [Role(functools.partial(backward_dkv.make_dk_and_dv, block), 2, dkv_registers)]
    else:
        found = [
            Role(lambda _: backward_dkv.make_dv(block), 1, dkv_registers),
            Role(lambda _: backward_dkv.make_dk(block), 1, dkv_registers),
        ]
    warps = [(lambda _: _produce(block), 1)]
    if block.config.makes_dq:
        found.append(Role(lambda _: backward_dq.make_dq(block), 1, dq_registers))
        if block.dq_sum.takes_turns:
            warps.append((lambda _: backward_clerks.sign(block), 1))
        if block.config.dq_stages:
            warps.append((functools.partial(backward_clerks.serve, block), block.config.dq_stages))
    return [*found, Role.of_warps(producer_registers, *warps)]


def _produce(block: BackwardBlock) -> None:
    inputs, shared = block.inputs, block.shared
    # The scheduler's heads are the parts into which the groups of query heads are split.
    parts_of_a_group = np.int32(block.scheduler.heads // inputs.key.array.shape[2])

    def load_work(index: jax.Array, work: WorkTile, first: Numeric) -> Numeric:
        def load_keys_and_values() -> None:
            keys = TensorTile(work.batch, work.tile, lax.div(work.head, parts_of_a_group))
            shared.values.load(index, inputs.value, keys, shared.landed)
            shared.keys.load(index, inputs.key, keys, shared.landed)

        tile_at = block.scheduler.walker(inputs.tables, work)

        def load_step(j: jax.Array, _: None) -> None:
            tile, head = queries = block.queries_at(work, block.place(work, j), tile_at)
            n = first + j
            slot = shared.steps.slot(n)
            shared.steps.load(n, inputs.query, TensorTile(work.batch, tile, head), shared.landed)
            plgpu.copy_gmem_to_smem(
                inputs.offsets.at[work.batch, head, tile],
                shared.offsets.at[slot],
                shared.steps.full.at[slot],
                oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS,
            )
            scores = ScoreTile(work.batch, head, work.tile, tile)
            inputs.terms.load_words(shared.terms, n, scores)
            inputs.terms.load_bias(shared.terms, n, scores)
            # These wait for the previous work tile to end, so the first queries go ahead of them.
            branches.when_in_a_warp(j == 0, load_keys_and_values)
            if block.config.makes_dq:
                backward_clerks.announce_turn(block, work, n, queries)

        lax.fori_loop(0, block.steps(work), load_step, None)
        return first + block.steps(work)

    block.scheduler.produce(inputs.tables, block.counter, shared.work_tiles, load_work, np.int32(0))
