"""The backward kernel's two warpgroups that make dS, dK and dV.

Up to head size 128, each makes dK and dV for half of a tile's 128 keys. Larger sums do not fit into
one warpgroup's registers together. Then a tile has 64 keys: one warpgroup makes P and dV, and sends
P to the other, which makes dP, dS and dK.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import TypeAlias

import jax
from jax import lax

from jflash._backends.hopper import wgmma
from jflash._backends.hopper.backward_block import BackwardBlock
from jflash._backends.hopper.backward_weights import WeightsOf, for_each_tile
from jflash._backends.hopper.offsets import D_WEIGHTS, SCORES
from jflash._backends.mosaic import ptx
from jflash._backends.mosaic.internals import plgpu
from jflash._backends.mosaic.pipeline import Pipeline
from jflash._backends.mosaic.staging import write_out
from jflash._backends.mosaic.tile import Ref, Tile, zeros
from jflash._backends.mosaic.tile_scheduler import WorkTile
from jflash._jax.numbers import Numeric

#: ptxas refuses an instruction of more columns in a block of four warpgroups.
_WIDEST = 128

#: dK and dV so far.
_Sums: TypeAlias = tuple[jax.Array, jax.Array]


def make_dk_and_dv(block: BackwardBlock, half: jax.Array) -> None:
    shared = block.shared
    start_step = _overlapped if block.config.overlaps else _one_at_a_time

    def one_work_tile(index: jax.Array, work: WorkTile, first: jax.Array) -> None:
        def own_rows(pipeline: Pipeline, n: jax.Array) -> Tile:
            # Hoisted out of the loop, the addresses that depend on `half` would spill.
            return pipeline[index].rows_of(half + ptx.opaque_zero(n))

        def step(n: jax.Array, weights_of: WeightsOf, sums: _Sums) -> _Sums:
            d_key, d_value = sums
            key, value = in_registers or (own_rows(shared.keys, n), own_rows(shared.values, n))
            d_scores, for_value = start_step(block, n, key, value, weights_of, d_value)
            for_key = _add_to_dk(block, n, d_scores, d_key, half + ptx.opaque_zero(n))
            d_value = wgmma.wait(for_value, pending=1)
            d_key = wgmma.wait(for_key)
            shared.steps.release(n)
            return d_key, d_value

        in_registers = []
        for pipeline in (shared.keys, shared.values):
            pipeline.wait(index)
            if block.config.holds_keys:
                in_registers.append(ptx.load_matrix(pipeline[index].rows_of(half)))
        sums = zeros(shared.keys.columns), zeros(shared.values.columns)
        d_key, d_value = for_each_tile(block, index, half, first, step, sums)
        shared.keys.release(index)
        with _staging(block, index, half) as staging:
            store = functools.partial(_store, block, index, half, staging)
            store(d_value * block.plan.gain, block.outputs.d_value)
            store(d_key * (work.scale * block.plan.gain), block.outputs.d_key)

    block.consume(one_work_tile, shared.keys, shared.values, shared.steps, *shared.terms)


@contextlib.contextmanager
def _staging(block: BackwardBlock, index: jax.Array, half: jax.Array) -> Iterator[Tile]:
    """Where to stage dK and dV. It also releases the values, whose own rows may serve for that."""
    shared = block.shared
    if shared.staging is None:
        yield shared.values[index].rows_of(half)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        shared.values.release(index)
    else:
        shared.values.release(index)
        yield Tile(shared.staging.at[half], block.config.staging_columns)


def _overlapped(
    block: BackwardBlock,
    n: jax.Array,
    key: Tile | jax.Array,
    value: Tile | jax.Array,
    weights_of: WeightsOf,
    d_value: jax.Array,
) -> tuple[jax.Array, wgmma.InFlight]:
    """Makes dS and starts dV's product. dP's product runs while the threads make P."""
    scores = _start_scores(block, n, key)
    d_weights = _start_d_weights(block, n, value)
    weights = weights_of(scores, 1)
    applied = weights.applied
    if weights.chained is not None:  # Two kinds of weights in float32 do not fit beside dP.
        applied = ptx.pin(applied.astype(block.dtype))
    pinned = ptx.pin(weights.for_d_scores)  # So that it is made before the wait for dP.
    _acquire_d_scores(block, n)  # Without this wait's branch, ptxas would not keep to that.
    d_scores = _d_scores(block, n, pinned, wgmma.wait(d_weights), weights.kept_bits)
    return d_scores, wgmma.start(applied.astype(block.dtype), block.d_out(n), into=d_value)


def _one_at_a_time(
    block: BackwardBlock,
    n: jax.Array,
    key: Tile | jax.Array,
    value: Tile | jax.Array,
    weights_of: WeightsOf,
    d_value: jax.Array,
) -> tuple[jax.Array, wgmma.InFlight]:
    """The same in fewer registers: P is finished before dP's product starts."""
    applied, chained, kept_bits = weights_of(_start_scores(block, n, key), 0)
    if chained is None:
        applied = ptx.pin(applied)
        # This wait's branch also makes ptxas move P away first, and reuse its registers for dP.
        _acquire_d_scores(block, n)
        d_weights = wgmma.wait(_start_d_weights(block, n, value))
        d_scores = _d_scores(block, n, applied, d_weights, None)
        return d_scores, wgmma.start(applied.astype(block.dtype), block.d_out(n), into=d_value)
    # Two kinds of weights do not fit beside dP, so dV's product comes first and uses up one.
    applied = applied.astype(block.dtype)
    chained = ptx.pin(chained)
    _acquire_d_scores(block, n)
    d_value = wgmma.wait(wgmma.start(applied, block.d_out(n), into=d_value))
    d_weights = wgmma.wait(_start_d_weights(block, n, value))
    return _d_scores(block, n, chained, d_weights, kept_bits), wgmma.InFlight(d_value)


def make_dv(block: BackwardBlock) -> None:
    shared = block.shared

    def one_work_tile(index: jax.Array, _: WorkTile, first: jax.Array) -> None:
        def step(n: jax.Array, weights_of: WeightsOf, d_value: jax.Array) -> jax.Array:
            weights = weights_of(_start_scores(block, n, shared.keys[index]), 0)
            applied = ptx.pin(weights.applied.astype(block.dtype))
            _send_weights(block, n, weights.for_d_scores)
            product = wgmma.start(applied, block.d_out(n), into=d_value, widest=_WIDEST)
            d_value = wgmma.wait(product)
            shared.steps.release(n)
            return d_value

        shared.keys.wait(index)
        d_value = for_each_tile(block, index, 0, first, step, zeros(shared.values.columns))
        shared.keys.release(index)
        staging = Tile(shared.staging.at[0], block.config.staging_columns)
        _store(block, index, 0, staging, d_value * block.plan.gain, block.outputs.d_value)

    block.consume(one_work_tile, shared.keys, shared.steps, *shared.terms)


def _send_weights(block: BackwardBlock, n: jax.Array, weights: jax.Array) -> None:
    """To dK's warpgroup. For dQ's sake, they go more exactly than in the inputs' dtype."""
    shared = block.shared
    assert shared.weights is not None
    rounded = weights.astype(block.dtype)
    parts = [(shared.weights, rounded)]
    if block.config.sends_shortened:
        parts = [(shared.weights, ptx.shortened(weights))]
    elif block.config.sends_rounding_error:  # In the slot that dS will take.
        assert shared.d_scores is not None
        parts.append((shared.d_scores, (weights - ptx.widened(rounded)).astype(block.dtype)))
    # Unpinned, the float32 weights would stay in registers during the waits.
    for pipeline, part in [(pipeline, ptx.pin(part)) for pipeline, part in parts]:
        pipeline.acquire(n)
        ptx.store_matrix(pipeline[n], part)
    shared.weights.publish(n)


def make_dk(block: BackwardBlock) -> None:
    shared = block.shared
    sent = shared.weights
    assert sent is not None
    has_dropout = block.plan.dropout is not None

    def one_work_tile(index: jax.Array, work: WorkTile, first: jax.Array) -> None:
        def step(n: jax.Array, d_key: jax.Array) -> jax.Array:
            reader = block.reader(n, 0)
            reader.wait(words=has_dropout, bias=False)
            kept_bits = reader.kept_bits()
            reader.release(words=has_dropout, bias=False)
            shared.steps.wait(n)
            product = _start_d_weights(block, n, shared.values[index])
            sent.wait(n)
            weights = ptx.load_matrix(sent[n])
            d_weights = wgmma.wait(product)
            if block.config.sends_rounding_error:
                assert shared.d_scores is not None
                error = ptx.load_matrix(shared.d_scores[n])
                weights = ptx.widened(weights) + ptx.widened(error)
            else:  # Otherwise `_send_weights` has acquired it.
                _acquire_d_scores(block, n)
            d_scores = _d_scores(block, n, weights, d_weights, kept_bits)
            for_key = _add_to_dk(block, n, d_scores, d_key, 0)
            sent.release(n)
            d_key = wgmma.wait(for_key)
            shared.steps.release(n)
            return d_key

        shared.values.wait(index)
        d_key = lax.fori_loop(first, first + block.steps(work), step, zeros(shared.keys.columns))
        d_key *= work.scale * block.plan.gain
        # The values have served, and no other warpgroup reads them, so their slot can stage dK.
        _store(block, index, 0, shared.values[index], d_key, block.outputs.d_key)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        shared.values.release(index)

    pipelines = shared.values, shared.steps, sent
    block.consume(one_work_tile, *pipelines, shared.terms.words if has_dropout else None)


def _start_scores(block: BackwardBlock, n: jax.Array, key: Tile | jax.Array) -> wgmma.InFlight:
    block.shared.steps.wait(n)
    return wgmma.start(key, block.queries(n).T, plus=block.addends(SCORES, n))


def _start_d_weights(block: BackwardBlock, n: jax.Array, value: Tile | jax.Array) -> wgmma.InFlight:
    """dP, or dP - delta."""
    return wgmma.start(value, block.d_out(n).T, plus=block.addends(D_WEIGHTS, n))


def _d_scores(
    block: BackwardBlock,
    n: jax.Array,
    weights: jax.Array,
    d_weights: jax.Array,
    kept_bits: jax.Array | None,
) -> jax.Array:
    """P * (dropout(dP) - delta), from the product that `_start_d_weights` began."""
    if not block.offsets.is_folded(D_WEIGHTS):
        d_weights = block.reader(n, 0).dropped(d_weights, kept_bits, again=True)
        d_weights += block.per_query(D_WEIGHTS, n)
    return (ptx.widened(weights) * d_weights).astype(block.dtype)


def _acquire_d_scores(block: BackwardBlock, n: jax.Array) -> None:
    if block.shared.d_scores is not None:
        block.shared.d_scores.acquire(n)


def _add_to_dk(
    block: BackwardBlock, n: jax.Array, d_scores: jax.Array, d_key: jax.Array, half: Numeric
) -> wgmma.InFlight:
    """Starts dK's product, and hands dS to dQ's warpgroup."""
    queries = block.queries(n)
    to_dq = block.shared.d_scores
    if to_dq is None:
        return wgmma.start(d_scores, queries, into=d_key, widest=_WIDEST)
    # `ptx.store_matrix` holds more addresses, and is slower here.
    to_dq[n].rows_of(half).ref[0] = d_scores
    product = wgmma.start(d_scores, queries, into=d_key, widest=_WIDEST)
    ptx.fence()
    to_dq.publish(n)
    return product


def _store(
    block: BackwardBlock,
    index: jax.Array,
    half: Numeric,
    staging: Tile,
    x: jax.Array,
    target: Ref,
) -> None:
    work = block.work(index)
    batch, row, head = block.scheduler.destination(work, block.config.keys)
    write_out(x, staging, target, batch, row + 64 * half, head)
