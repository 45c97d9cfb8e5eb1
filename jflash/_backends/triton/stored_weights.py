"""The forward pass of wide heads, through the weights in global memory.

A block that sums all columns of a wide output has registers for only 64 queries, and its products
are too small to be fast. So for some work tiles at a time, a *round*, one kernel stores the weights
and another multiplies them by V. Each tile t has its weights relative to a reference of its own:

    W_t = exp(logits_t - reference_t),    weighted = sum of exp(reference_t - reference) * W_t @ V_t
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jax import lax

from jflash._backends.base import Device
from jflash._backends.triton import terms, tuning
from jflash._backends.triton.forward_plan import Planned
from jflash._backends.triton.launch import call
from jflash._backends.triton.operands import streamed
from jflash._backends.triton.plan import TritonPlan
from jflash._backends.triton.softmax import (
    Results,
    SoftmaxSums,
    finish,
    finite,
    merged,
    no_sums,
    weigh,
)
from jflash._backends.triton.tables import load_table
from jflash._backends.triton.tile import Buffers, TileIndex, load, operand, product, zero_chunks
from jflash._backends.triton.walk import bounds_of, hide, may_be_idle, numbered_work_tile, tile_at
from jflash._jax.numbers import ceil_div
from jflash._problem.problem import Problem

#: A share leaves the three sums of `SoftmaxSums` that have one number for each row.
_STATISTICS = tl.constexpr(3)


class Round(NamedTuple):
    """What a round holds. The last may have fewer work tiles.

    Attributes:
      work_tiles: They follow each other in the launch's order.
      steps: Each has room for so many tiles, which lie in the order of its walk.
      shares: So many blocks take turns with a walk's steps, each with a softmax of its own.
      slices: So many blocks share the columns of a work tile's output.
    """

    work_tiles: int
    steps: int
    shares: int
    slices: int


def results(
    problem: Problem,
    planned: Planned,
    outputs: list[jax.ShapeDtypeStruct | None],
    config: tuning.StoredTuning,
    device: Device,
) -> list[jax.Array]:
    """The arrays of `Results`, as `outputs` describes them."""
    plan, (key, value, *_) = planned.plan, planned.cache
    dtype = problem.query.dtype
    steps = max(planned.longest_walk, 1)
    work_tiles = plan.work.work_tiles
    count = ceil_div(
        work_tiles, tuning.room_for_scores(problem) // (steps * plan.rows * plan.columns)
    )
    widths = tuning.slice_of_values(problem, config)
    slices = ceil_div(problem.sizes.Hv, sum(widths))
    held = Round(ceil_div(work_tiles, count), steps, min(config.shares, steps), slices)
    of_outputs = plan._replace(
        values=plan.values._replace(rows=min(config.sums.columns, plan.columns), widths=widths),
        outs=plan.outs._replace(widths=widths),
    )
    stored = [
        jax.ShapeDtypeStruct((held.work_tiles, steps, plan.rows, plan.columns), dtype),
        jax.ShapeDtypeStruct((held.work_tiles, steps, plan.rows), np.float32),
        jax.ShapeDtypeStruct(
            (held.work_tiles, held.shares, _STATISTICS.value, plan.rows), np.float32
        ),
    ]

    def one_round(number: jax.Array, found: list[jax.Array]) -> list[jax.Array]:
        weights = call(
            jflash_weights,
            [problem.query, key, *planned.buffers, number],
            stored,
            held.work_tiles * held.shares,
            tuning.with_mask_tests(config.scores) if plan.rest else config.scores,
            device,
            may_fuse=plan.may_fuse,
            plan=plan,
            forward=planned.forward,
            held=held,
        )
        return call(
            jflash_outputs,
            [*found, *weights, value, *planned.buffers, number],
            outputs,
            held.work_tiles * held.slices,
            config.sums,
            device,
            in_place=len(outputs),
            plan=of_outputs,
            forward=planned.forward,
            held=held,
            stages=config.sums.stages,
        )

    start = [jnp.zeros(0, np.int32) if x is None else jnp.zeros_like(x) for x in outputs]
    return lax.fori_loop(np.int32(0), count, one_round, start)


@triton.jit
def jflash_weights(
    query: tl.tensor,
    key: tl.tensor,
    walks: tl.tensor,
    masks: tl.tensor,
    bits: tl.tensor,
    flags: tl.tensor,
    words: tl.tensor,
    matrix: tl.tensor,
    round_number: tl.tensor,
    weights: tl.tensor,
    references: tl.tensor,
    statistics: tl.tensor,
    plan: tl.constexpr,
    forward: tl.constexpr,
    held: tl.constexpr,
) -> None:
    """Stores the weights after dropout, and their references, for a share of a walk's tiles."""
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    index, number, is_spare = _place_in_round(round_number, held.shares, plan, held)
    if is_spare:
        return
    work, walk = numbered_work_tile(buffers, number, plan)
    scale = load_table("scale", buffers, work, plan)
    bounds = bounds_of(buffers, work, plan)
    rows = tl.arange(0, plan.rows)
    _weighted, reference, total, applied = no_sums(plan)
    # A mask replaces an idle key's scores. A bias of -inf only adds to them.
    has_idle: tl.constexpr = True if plan.may_hide else None
    for step in range(tl.program_id(0) % held.shares, walk.count, held.shares):
        at = TileIndex(work.batch, work.head, work.row, tile_at(walk, step, plan))
        scores = streamed(query, plan.queries, key, plan.keys, buffers, at, has_idle, plan)
        values, factor, _derivative = terms.logits(scores, scale, buffers, at, plan)
        values = hide(values, bounds, buffers, at, walk, step, plan)
        tile, _shrink, reference, total, applied = weigh(
            values, factor, reference, total, applied, weights.dtype.element_ty, plan, forward
        )
        tile = operand(tile, weights.dtype.element_ty, plan)
        place = index * held.steps + step
        tile = terms.dropped(tile, buffers, at, plan)
        tl.store(weights + _offsets(place, 0, plan.columns, plan), tile)
        tl.store(references + place * plan.rows + rows, reference)
    mine = statistics + tl.program_id(0) * (_STATISTICS * plan.rows) + rows
    tl.store(mine, reference)
    tl.store(mine + plan.rows, total)
    tl.store(mine + 2 * plan.rows, applied)


@triton.jit
def jflash_outputs(
    _out: tl.tensor,
    _lse: tl.tensor,
    _out_correction: tl.tensor,
    _peak: tl.tensor,
    _log_sum: tl.tensor,
    _max_logits: tl.tensor,
    weights: tl.tensor,
    references: tl.tensor,
    statistics: tl.tensor,
    value: tl.tensor,
    walks: tl.tensor,
    masks: tl.tensor,
    bits: tl.tensor,
    flags: tl.tensor,
    words: tl.tensor,
    matrix: tl.tensor,
    round_number: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    out_correction: tl.tensor,
    peak: tl.tensor,
    log_sum: tl.tensor,
    max_logits: tl.tensor,
    plan: tl.constexpr,
    forward: tl.constexpr,
    held: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """Makes one slice of a work tile's output. All its slices store the same lse and normaliser."""
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    index, number, is_spare = _place_in_round(round_number, held.slices, plan, held)
    if is_spare:
        return
    work, walk = numbered_work_tile(buffers, number, plan)
    sums = _of_all_shares(statistics + index * (held.shares * _STATISTICS * plan.rows), plan, held)
    base = finite(sums.reference)
    widths: tl.constexpr = plan.values.widths
    first = tl.program_id(0) % held.slices * (len(widths) * widths[0])
    keys: tl.constexpr = plan.values.rows
    parts: tl.constexpr = plan.columns // keys
    weighted = zero_chunks(plan.values, plan)
    # Triton's own way round an empty loop can make ptxas serialise the products.
    if walk.count > 0:
        # Only a loop that names its stages gets the references through its pipeline.
        for part in tl.range(walk.count * parts, num_stages=stages):
            step = part // parts
            place = index * held.steps + step
            tile = tl.load(weights + _offsets(place, part % parts * keys, keys, plan))
            reference = tl.load(references + place * plan.rows + tl.arange(0, plan.rows))
            factor = terms.exp(reference - base, plan)[:, None]
            # A part that lies wholly past the last key has weights of zero.
            column = tile_at(walk, step, plan) * parts + part % parts
            column = tl.minimum(column, (plan.values.length - 1) // keys)
            has_idle = may_be_idle(walk, step, plan)
            before = weighted
            weighted = ()
            for i in tl.static_range(len(widths)):
                start = first + i * widths[0]
                v = load(value, plan.values, buffers, work, column, has_idle, start, widths[i])
                weighted += (tl.fma(product(tile, v, None, plan), factor, before[i]),)
    sums = SoftmaxSums(weighted, sums.reference, sums.total, sums.applied)
    scale = load_table("scale", buffers, work, plan)
    results = Results(out, lse, out_correction, peak, log_sum, max_logits)
    finish(results, sums, scale, buffers, work, None, plan, forward, first)


@triton.jit
def _place_in_round(
    round_number: tl.tensor, blocks: tl.constexpr, plan: TritonPlan, held: Round
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """That of this block's work tile, where so many neighbouring `blocks` share each.

    Returns:
      Its index in the round, its number in the whole pass, and whether it lies past the last.
    """
    index = tl.program_id(0) // blocks
    number = tl.load(round_number) * held.work_tiles + index
    return index, number, number >= plan.work.batch * plan.work.heads * plan.work.tiles


@triton.jit
def _of_all_shares(statistics: tl.tensor, plan: TritonPlan, held: Round) -> SoftmaxSums:
    """The sums of a whole walk, but for `weighted`."""
    _, reference, total, applied = no_sums(plan)
    sums = SoftmaxSums((), reference, total, applied)
    for share in tl.static_range(held.shares):
        at = statistics + share * (_STATISTICS * plan.rows) + tl.arange(0, plan.rows)
        own = SoftmaxSums((), tl.load(at), tl.load(at + plan.rows), tl.load(at + 2 * plan.rows))
        sums = merged(sums, own, plan)
    return sums


@triton.jit
def _offsets(
    place: tl.tensor, first: tl.tensor, width: tl.constexpr, plan: TritonPlan
) -> tl.tensor:
    """Those of a stored tile's weights, from its `first` column on, [rows, width]."""
    start = tl.multiple_of(place * (plan.rows * plan.columns) + first, width)
    return start + (tl.arange(0, plan.rows)[:, None] * plan.columns + tl.arange(0, width)[None, :])
