"""The forward kernel: a block takes one tile of queries through an online softmax."""

from typing import NamedTuple

import jax
import triton
import triton.language as tl

from jflash._backends.base import Device, result_shapes
from jflash._backends.triton import stored_weights, terms
from jflash._backends.triton.cache import KEYS, VALUES, CachePointers, Slots, read, slots_of
from jflash._backends.triton.combine import Partials, combine, partial_shapes, store_partial
from jflash._backends.triton.forward_plan import ForwardPlan, Planned, plan_forward
from jflash._backends.triton.launch import call, for_products
from jflash._backends.triton.plan import TritonPlan
from jflash._backends.triton.row_tiles import RowShare, RowTile, load_rows, place_of, row_tile
from jflash._backends.triton.softmax import (
    Results,
    SoftmaxSums,
    finish,
    merged,
    no_sums,
    weigh,
)
from jflash._backends.triton.tables import load_table
from jflash._backends.triton.tile import (
    Buffers,
    TileIndex,
    fenced,
    load,
    operand,
    product,
    scores_of,
    scores_of_chunks,
)
from jflash._backends.triton.tiling import Tiling
from jflash._backends.triton.walk import (
    LoadedWalk,
    RowBounds,
    bounds_of,
    hide,
    may_be_idle,
    take_work_tile,
    tile_at,
    work_tile_at,
)
from jflash._jax.numbers import round_up
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Problem, Result

#: Stands for what a plain call's kernel never reads.
_UNUSED = tl.constexpr(0)


def forward(problem: Problem, device: Device) -> Result:
    T = problem.sizes.T
    tiling = Tiling.of(problem, device)
    planned = plan_forward(problem, tiling, device)
    outputs = result_outputs(problem, round_up(T, tiling.config.rows) if tiling.rows is None else T)
    if tiling.stored is None:
        results = _results(problem, planned, outputs, tiling, device)
    else:
        results = stored_weights.results(problem, planned, outputs, tiling.stored, device)
    return as_result(problem, results)


def result_outputs(problem: Problem, rows: int) -> list[jax.ShapeDtypeStruct | None]:
    """The arrays of `Results`, with so many values for each head. None for one that is not made."""
    filled = problem.sizes.B, problem.sizes.N, rows
    shapes = result_shapes(problem).map_rows(lambda x: jax.ShapeDtypeStruct(filled, x.dtype))
    out, lse, out_correction, normaliser, max_logits = shapes
    return [out, lse, out_correction, *(normaliser or [None, None]), max_logits]


def as_result(problem: Problem, results: list[jax.Array]) -> Result:
    """From what a kernel wrote to `result_outputs`."""
    out, lse, out_correction, peak, log_sum, max_logits = results
    result = Result(
        out,
        lse,
        out_correction if problem.wants_out_correction else None,
        Normaliser(peak, log_sum) if problem.wants_normaliser else None,
        max_logits if problem.wants_max_logits else None,
    )
    return result.map_rows(lambda x: x[..., : problem.sizes.T])


def _results(
    problem: Problem,
    planned: Planned,
    outputs: list[jax.ShapeDtypeStruct | None],
    tiling: Tiling,
    device: Device,
) -> list[jax.Array]:
    """The arrays of `Results`, as `outputs` describes them."""
    config = tiling.config
    work, splits = planned.plan.work, planned.forward.splits
    programs = work.work_tiles
    if splits is not None:
        programs = splits.limits.parts * splits.limits.copies
    # The keys' loads wait for the table, unless the compiler sees that it leaves no choice.
    kv = problem.kv
    if kv.is_paged and min(kv.pages, kv.table.shape[-1]) > 1 and config.depth is None:
        config = config.for_dependent_loads()
    *results, weighted, statistics = call(
        jflash_forward,
        [for_products(problem.query, problem), *planned.cache, *planned.buffers],
        [*outputs, *partial_shapes(planned)],
        programs,
        config,
        device,
        may_fuse=planned.plan.may_fuse and not problem.batch_invariant,
        plan=planned.plan,
        forward=planned.forward,
    )
    if splits is not None:
        assert tiling.rows is not None
        results = combine(results, [weighted, statistics], planned, tiling.rows.used, device)
    return results


class _Block(NamedTuple):
    """What a block holds throughout its walk. `q` is empty if the queries have a `depth`."""

    work: TileIndex
    walk: LoadedWalk
    tile: RowTile
    rows: RowShare
    query: tl.tensor
    q: tl.tuple
    scale: tl.tensor
    bounds: RowBounds


@triton.jit
def jflash_forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    table: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    walks: tl.tensor,
    masks: tl.tensor,
    bits: tl.tensor,
    flags: tl.tensor,
    words: tl.tensor,
    matrix: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    out_correction: tl.tensor,
    peak: tl.tensor,
    log_sum: tl.tensor,
    max_logits: tl.tensor,
    weighted: tl.tensor,
    statistics: tl.tensor,
    plan: tl.constexpr,
    forward: tl.constexpr,
) -> None:
    """A work tile is a tile of queries of one head or one pack. A block walks it, or one split."""
    cache = CachePointers(key, value, table, key_scale, value_scale)
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    if forward.splits is None:
        work, walk = take_work_tile(buffers, plan)
        first, stop = 0, walk.count
    else:
        copies: tl.constexpr = forward.splits.limits.copies
        copy = tl.program_id(0) % copies
        part = masks + forward.splits.parts.start + tl.program_id(0) // copies * 4
        row, first, steps = tl.load(part), tl.load(part + 1), tl.load(part + 2)
        slot = tl.load(part + 3)
        if steps == 0:
            return
        batch, head, row = place_of(row, copy, plan, forward)
        work, walk = work_tile_at(buffers, batch, head, row, plan)
        work = TileIndex(batch, head, row, row)  # It need not wait for the walk's entry.
        stop = tl.minimum(first + steps, walk.count)

    if forward.rows is None:
        tile, rows = _UNUSED, _UNUSED
    else:
        tile = row_tile(buffers, work.batch, work.row, forward)
        if tile.count == 0:
            return
        rows = RowShare(tl.arange(0, plan.rows), tile.first, tile.count * forward.rows.heads)
        sequence = 0 if forward.cache.page_size is None else tile.sequence
        origin = tile.origin if forward.cache.is_packed else 0
        work = TileIndex(work.batch, work.head, work.row, work.row, sequence, origin)
    q = ()  # type: tl.tuple
    if plan.queries.depth is None:
        widths: tl.constexpr = plan.queries.widths
        for i in tl.static_range(len(widths)):
            q += (_queries(query, rows, buffers, work, i * widths[0], widths[i], plan, forward),)
    scale = load_table("scale", buffers, work, plan)
    block = _Block(work, walk, tile, rows, query, q, scale, bounds_of(buffers, work, plan))

    if forward.rows is None and not plan.is_wide:
        sums = _steps(first, stop, block, cache, buffers, plan, forward)
    elif forward.leg_steps is None:
        # Triton's own way round an empty loop can make ptxas serialise the products.
        sums = no_sums(plan)
        if first < stop:
            sums = _steps(first, stop, block, cache, buffers, plan, forward)
    else:
        sums = no_sums(plan)
        skipped = tile_at(walk, first, plan) % forward.leg_steps
        for start in range(first - skipped, stop, forward.leg_steps):
            end = tl.minimum(start + forward.leg_steps, stop)
            leg = _steps(tl.maximum(start, first), end, block, cache, buffers, plan, forward)
            sums = merged(sums, leg, plan)

    results = Results(out, lse, out_correction, peak, log_sum, max_logits)
    if forward.splits is not None and slot >= 0:
        slot += copy * forward.splits.limits.partial_rows
        store_partial(Partials(weighted, statistics), sums, slot, rows, plan)
    else:
        finish(results, sums, scale, buffers, work, rows, plan, forward)


@triton.jit
def _steps(
    first: tl.tensor,
    stop: tl.tensor,
    block: _Block,
    cache: CachePointers,
    buffers: Buffers,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> SoftmaxSums:
    """The sums over these steps of a walk.

    Tensor cores cut each addend off below the last bit of the running sum, so a long sum of P @ V
    falls short. That would spoil delta. With `sums_apart` each tile's product therefore starts
    from zero, and the threads add the products.
    """
    work, walk, tile, _rows, query, _q, scale, bounds = block
    dtype: tl.constexpr = query.dtype.element_ty
    weighted, reference, total, applied = no_sums(plan)
    for step in range(first, stop):
        column = tile_at(walk, step, plan)
        at = TileIndex(work.batch, work.head, work.row, column, work.sequence, work.origin)
        has_idle = may_be_idle(walk, step, plan)
        if forward.cache is None:
            slots = _UNUSED
        else:
            slots = slots_of(cache, tile, buffers, at, has_idle, plan, forward)
        scores, k = _scores(block, cache, slots, buffers, at, plan, forward)
        values, factor, _derivative = terms.logits(scores, scale, buffers, at, plan)
        values = hide(values, bounds, buffers, at, walk, step, plan)

        weights, shrink, reference, total, applied = weigh(
            values, factor, reference, total, applied, dtype, plan, forward
        )
        weights = terms.dropped(operand(weights, dtype, plan), buffers, at, plan)
        if forward.is_invariant and plan.matrix is not None and dtype.is_fp32():
            weights = fenced(weights)  # A matrix of bias may have 16 bits, and a table never has.
        before = weighted
        weighted = ()
        widths: tl.constexpr = plan.values.widths
        for i in tl.static_range(len(widths)):
            if forward.reuses_keys:
                v = k[i]
            elif forward.cache is None:
                v = load(
                    cache.value,
                    plan.values,
                    buffers,
                    at,
                    column,
                    has_idle,
                    i * widths[0],
                    widths[i],
                )
            else:
                v = read(cache, VALUES, slots, at, i * widths[0], widths[i], dtype, plan, forward)
            if forward.sums_apart:
                summed = tl.fma(before[i], shrink[:, None], product(weights, v, None, plan))
            else:
                summed = product(weights, v, before[i] * shrink[:, None], plan)
            weighted += (summed,)
    return SoftmaxSums(weighted, reference, total, applied)


@triton.jit
def _scores(
    block: _Block,
    cache: CachePointers,
    slots: Slots,
    buffers: Buffers,
    at: TileIndex,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> tuple[tl.tensor, tl.tuple]:
    """A tile's Q @ K.T, and its keys unless they have a `depth`."""
    dtype: tl.constexpr = block.query.dtype.element_ty
    depth: tl.constexpr = plan.keys.depth
    widths: tl.constexpr = plan.keys.widths
    k = ()  # type: tl.tuple
    if depth is None:
        for i in tl.static_range(len(widths)):
            k += (_keys(cache, slots, buffers, at, i * widths[0], widths[i], dtype, plan, forward),)
        scores = scores_of_chunks(block.q, k, plan)
    else:
        scores = tl.zeros((plan.rows, plan.columns), tl.float32)
        for i in range((plan.keys.size + depth - 1) // depth):
            left = _queries(block.query, block.rows, buffers, at, i * depth, depth, plan, forward)
            right = _keys(cache, slots, buffers, at, i * depth, depth, dtype, plan, forward)
            scores = scores_of(left, right, scores, plan)
    return scores, k


@triton.jit
def _queries(
    query: tl.tensor,
    rows: RowShare,
    buffers: Buffers,
    at: TileIndex,
    first: tl.tensor,
    width: tl.constexpr,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> tl.tensor:
    """Idle ones may hold NaN. A mask replaces their scores, so they are read as they are."""
    if forward.rows is None:
        q = load(query, plan.queries, buffers, at, at.row, None, first, width)
    else:
        q = load_rows(query, plan.queries, at, rows, first, width, forward)
    return q


@triton.jit
def _keys(
    cache: CachePointers,
    slots: Slots,
    buffers: Buffers,
    at: TileIndex,
    first: tl.tensor,
    width: tl.constexpr,
    dtype: tl.constexpr,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> tl.tensor:
    """A mask replaces an idle key's scores. A bias of -inf only adds to them."""
    if forward.cache is None:
        k = load(
            cache.key,
            plan.keys,
            buffers,
            at,
            at.column,
            True if plan.may_hide else None,
            first,
            width,
        )
    else:
        k = read(cache, KEYS, slots, at, first, width, dtype, plan, forward)
    return k
