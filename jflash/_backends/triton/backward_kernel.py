"""The backward kernels. Each recomputes the weights P and the logits' cotangents, tile by tile."""

from typing import NamedTuple

import triton
import triton.language as tl

from jflash._backends.gpu.backward import LARGEST_TILE
from jflash._backends.triton import terms, tuning
from jflash._backends.triton.plan import Plan, Tensor
from jflash._backends.triton.tile import (
    Place,
    Tables,
    addresses,
    along,
    load,
    operand,
    per_row,
    product,
    scores_of,
    store,
    strided,
)
from jflash._backends.triton.walk import (
    Bounds,
    Walk,
    bounds_of,
    hide,
    may_be_idle,
    take_item,
    word_at,
)

_FILL = tl.constexpr(LARGEST_TILE)
_WIDEST_BRANCHED = tl.constexpr(tuning.WIDEST_BRANCHED)


class _Tile(NamedTuple):
    """A tile's two products, and what else turns them into the logits' cotangents."""

    scores: tl.tensor
    d_weights: tl.tensor
    scale: tl.tensor
    bounds: Bounds
    has_peaks: tl.tensor


@triton.jit
def _recompute(
    tile: _Tile,
    peak: tl.tensor,
    log_sum: tl.tensor,
    delta: tl.tensor,
    tables: Tables,
    at: Place,
    walk: Walk,
    step: tl.tensor,
    plan: Plan,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """P, the logits' cotangents, and the scaled scores'. The cotangents lack dropout's gain."""
    values, factor, slope = terms.logits(tile.scores, tile.scale, tables, at, plan)
    values = hide(values, tile.bounds, tables, at, walk, step, plan)
    length: tl.constexpr = (plan.queries.length + _FILL - 1) // _FILL * _FILL
    first = (at.batch * plan.queries.heads + at.head) * length
    if plan.keys.width > _WIDEST_BRANCHED or plan.values.width > _WIDEST_BRANCHED or tile.has_peaks:
        values -= along(peak + first, at, plan.side, plan)
    weights = terms.exp(values * factor - along(log_sum + first, at, plan.side, plan), plan)
    d_weights = terms.dropped(tile.d_weights, tables, at, plan)
    d_logits = weights * (d_weights - along(delta + first, at, plan.side, plan))
    return weights, d_logits, d_logits * slope


@triton.jit
def jflash_backward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_out: tl.tensor,
    any_peak: tl.tensor,
    peak: tl.tensor,
    log_sum: tl.tensor,
    delta: tl.tensor,
    walks: tl.tensor,
    masks: tl.tensor,
    bits: tl.tensor,
    flags: tl.tensor,
    words: tl.tensor,
    matrix: tl.tensor,
    d_query: tl.tensor,
    d_key: tl.tensor,
    d_value: tl.tensor,
    plan: tl.constexpr,
    accumulator: tl.constexpr,
    key_parts: tl.constexpr,
    value_parts: tl.constexpr,
) -> None:
    """An item is a tile of keys, for some query heads of its group.

    The last three arguments describe the outputs. Without an accumulator it leaves out dQ.
    """
    tables = Tables(walks, masks, bits, flags, words, matrix)
    item, walk = take_item(tables, plan)
    has_peaks = tl.load(any_peak) != 0
    heads: tl.constexpr = plan.queries.heads // plan.items.heads
    first = Place(item.batch, item.head * heads, item.row, item.row)
    k = load(key, plan.keys, tables, first, item.row, True)
    v = load(value, plan.values, tables, first, item.row, True)
    scale, bounds = (
        terms.floats_of(plan.scale, 0, tables, first, plan),
        bounds_of(tables, first, plan),
    )

    dk = tl.zeros((plan.rows, plan.keys.width), tl.float32)
    dv = tl.zeros((plan.rows, plan.values.width), tl.float32)
    for head in range(heads):
        for step in range(walk.count):
            at = Place(item.batch, first.head + head, item.row, word_at(walk, step, plan))
            q = load(query, plan.queries, tables, at, at.column, may_be_idle(walk, step, plan))
            do = load(d_out, plan.outs, tables, at, at.column, may_be_idle(walk, step, plan))
            scores = scores_of(k, q, None, plan)
            tile = _Tile(scores, product(v, tl.trans(do), None, plan), scale, bounds, has_peaks)
            weights, _d_logits, d_scores = _recompute(
                tile, peak, log_sum, delta, tables, at, walk, step, plan
            )
            applied = operand(terms.dropped(weights, tables, at, plan), k.dtype, plan)
            dv = product(applied, do, dv, plan)
            d_scores = operand(d_scores, k.dtype, plan)
            dk = product(d_scores, q, dk, plan)
            if accumulator is not None:
                where = addresses(d_query, accumulator, at.batch, at.head, at.column)
                tl.atomic_add(where, product(tl.trans(d_scores), k, None, plan), sem="relaxed")
    store(d_key, key_parts, item, dk * (scale * plan.gain))
    store(d_value, value_parts, item, dv * plan.gain)


@triton.jit
def jflash_sweep(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_out: tl.tensor,
    any_peak: tl.tensor,
    peak: tl.tensor,
    log_sum: tl.tensor,
    delta: tl.tensor,
    walks: tl.tensor,
    masks: tl.tensor,
    bits: tl.tensor,
    flags: tl.tensor,
    words: tl.tensor,
    matrix: tl.tensor,
    d_query: tl.tensor,
    sums: tl.tensor,
    plan: tl.constexpr,
    has_sums: tl.constexpr,
) -> None:
    """An item is a row of tiles. Along queries it makes dQ.

    `sums` is [B, N, rows, 4]. They are those of the logits' cotangents and of P, and then of both
    times the logits' derivative by ALiBi's slope.
    """
    tables = Tables(walks, masks, bits, flags, words, matrix)
    item, walk = take_item(tables, plan)
    has_peaks = tl.load(any_peak) != 0
    if plan.side:
        k = load(key, plan.keys, tables, item, item.row, True)
        v = load(value, plan.values, tables, item, item.row, True)
    else:
        q = load(query, plan.queries, tables, item, item.row, True)
        do = load(d_out, plan.outs, tables, item, item.row, True)
    scale, bounds = (
        terms.floats_of(plan.scale, 0, tables, item, plan),
        bounds_of(tables, item, plan),
    )

    dq = tl.zeros((plan.rows, plan.queries.width), tl.float32)
    zero = tl.zeros((plan.rows,), tl.float32)
    total, weight, d_slope, weighted_slope = zero, zero, zero, zero
    for step in range(walk.count):
        at = Place(item.batch, item.head, item.row, word_at(walk, step, plan))
        if plan.side:
            q = load(query, plan.queries, tables, at, at.column, may_be_idle(walk, step, plan))
            do = load(d_out, plan.outs, tables, at, at.column, may_be_idle(walk, step, plan))
            scores = scores_of(k, q, None, plan)
            d_weights = product(v, tl.trans(do), None, plan)
        else:
            k = load(key, plan.keys, tables, at, at.column, may_be_idle(walk, step, plan))
            v = load(value, plan.values, tables, at, at.column, may_be_idle(walk, step, plan))
            scores = scores_of(q, k, None, plan)
            d_weights = product(do, tl.trans(v), None, plan)
        tile = _Tile(scores, d_weights, scale, bounds, has_peaks)
        weights, d_logits, d_scores = _recompute(
            tile, peak, log_sum, delta, tables, at, walk, step, plan
        )
        if not plan.side:
            dq = product(operand(d_scores, k.dtype, plan), k, dq, plan)
        if has_sums:
            total, weight = total + tl.sum(d_logits, 1), weight + tl.sum(weights, 1)
            if plan.slopes is not None:
                distance = terms.distance(tables, at, plan)
                d_slope -= tl.sum(d_logits * distance, 1)
                weighted_slope -= tl.sum(weights * distance, 1)

    if not plan.side:
        store(d_query, plan.queries, item, dq * (scale * plan.gain))
    if has_sums:
        found = total, weight, d_slope, weighted_slope
        for i in tl.static_range(4):
            tl.store(sums + per_row(item, plan) * 4 + i, found[i] * plan.gain)


@triton.jit
def jflash_bias(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    d_out: tl.tensor,
    any_peak: tl.tensor,
    peak: tl.tensor,
    log_sum: tl.tensor,
    delta: tl.tensor,
    walks: tl.tensor,
    masks: tl.tensor,
    bits: tl.tensor,
    flags: tl.tensor,
    words: tl.tensor,
    matrix: tl.tensor,
    d_bias: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """An item is a tile of the bias. Its steps are the batch rows and heads that share it."""
    tables = Tables(walks, masks, bits, flags, words, matrix)
    item, walk = take_item(tables, plan)
    has_peaks = tl.load(any_peak) != 0
    columns: tl.constexpr = (plan.keys.length + plan.columns - 1) // plan.columns
    row, column = item.row // columns, item.row % columns

    total = tl.zeros((plan.rows, plan.columns), tl.float32)
    for step in range(walk.count):
        member = word_at(walk, step, plan)
        batch, head = member // plan.queries.heads, member % plan.queries.heads
        at, has_idle = (
            Place(batch.to(tl.int64), head.to(tl.int64), row, column),
            may_be_idle(walk, step, plan),
        )
        tile = _Tile(
            _in_chunks(query, plan.queries, key, plan.keys, tables, at, has_idle, plan),
            _in_chunks(d_out, plan.outs, value, plan.values, tables, at, has_idle, plan),
            terms.floats_of(plan.scale, 0, tables, at, plan),
            bounds_of(tables, at, plan),
            has_peaks,
        )
        total += _recompute(tile, peak, log_sum, delta, tables, at, walk, step, plan)[1]

    first = (item.batch * plan.items.heads + item.head) * plan.items.tiles + row * columns
    where = d_bias + (first * plan.rows + column) * plan.columns
    where += (
        strided(plan.rows, columns * plan.columns)[:, None] + tl.arange(0, plan.columns)[None, :]
    )
    tl.store(where, (total * plan.gain).to(d_bias.dtype.element_ty))


@triton.jit
def _in_chunks(
    left: tl.tensor,
    rows: Tensor,
    right: tl.tensor,
    columns: Tensor,
    tables: Tables,
    at: Place,
    has_idle: tl.tensor,
    plan: Plan,
) -> tl.tensor:
    """The product of two tensors' tiles, which may be narrower than their heads."""
    total = tl.zeros((plan.rows, plan.columns), tl.float32)
    for chunk in range((rows.size + rows.width - 1) // rows.width):
        a = load(left, rows, tables, at, at.row, has_idle, chunk)
        b = load(right, columns, tables, at, at.column, has_idle, chunk)
        total = scores_of(a, b, total, plan)
    return total
