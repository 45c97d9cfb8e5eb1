"""The backward kernels.

Tile by tile, each recomputes the weights P, dP = dO @ V.T, and dS = P * (dP - delta). They differ
in what they add up. `gpu/backward.py` decides which of them run.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jflash._backends.gpu.recomputation import LARGEST_TILE
from jflash._backends.triton import terms, tuning
from jflash._backends.triton.operands import Inputs, add_product, hold, products_of, store_sum
from jflash._backends.triton.plan import TritonPlan
from jflash._backends.triton.tables import load_table
from jflash._backends.triton.tile import (
    KEY,
    QUERY,
    Buffers,
    TileIndex,
    addresses,
    along_side,
    operand,
    product,
    row_offsets,
    strided,
    zero_chunks,
)
from jflash._backends.triton.walk import (
    LoadedWalk,
    RowBounds,
    bounds_of,
    hide,
    may_be_idle,
    take_work_tile,
    tile_at,
)
from jflash._schedule.walks import HEADER

_HEADER = tl.constexpr(HEADER)
_FILL = tl.constexpr(LARGEST_TILE)
_WIDEST_BRANCHED = tl.constexpr(tuning.WIDEST_BRANCHED)


class RowSum(NamedTuple):
    """A sum that the reduction kernel makes for each row: rowsum(x * d logit / d table).

    Attributes:
      of_weights: Whether x is P. If not, it is dS.
      table: The table's name, or None for the plain rowsum(x).
    """

    of_weights: bool
    table: str | None


class TileProducts(NamedTuple):
    """A tile's Q @ K.T and dO @ V.T, and what else turns them into dS."""

    scores: tl.tensor
    d_weights: tl.tensor
    scale: tl.tensor
    bounds: RowBounds
    has_peaks: tl.tensor


class RowTerms(NamedTuple):
    """Whether any query has a peak, and pointers to the normaliser and to delta."""

    has_peaks: tl.tensor
    peak: tl.tensor
    log_sum: tl.tensor
    delta: tl.tensor


@triton.jit
def of_queries(start: tl.tensor, at: TileIndex, plan: TritonPlan) -> tl.tensor:
    """A tile's values from an array like delta."""
    length: tl.constexpr = (plan.queries.length + _FILL - 1) // _FILL * _FILL
    return along_side(start + (at.batch * plan.queries.heads + at.head) * length, at, QUERY, plan)


@triton.jit
def recompute(
    tile: TileProducts,
    peak: tl.tensor,
    log_sum: tl.tensor,
    delta: tl.tensor,
    buffers: Buffers,
    at: TileIndex,
    walk: LoadedWalk,
    step: tl.tensor,
    plan: TritonPlan,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """P, dS, and dS pulled back to the scaled scores. The last two lack dropout's gain."""
    values, factor, derivative = terms.logits(tile.scores, tile.scale, buffers, at, plan)
    values = hide(values, tile.bounds, buffers, at, walk, step, plan)
    # As a rule all peaks are 0, and the branch skips their subtraction.
    if plan.keys.size > _WIDEST_BRANCHED or plan.values.size > _WIDEST_BRANCHED or tile.has_peaks:
        values -= of_queries(peak, at, plan)
    weights = terms.exp(values * factor - of_queries(log_sum, at, plan), plan)
    d_weights = terms.dropped(tile.d_weights, buffers, at, plan)
    d_logits = weights * (d_weights - of_queries(delta, at, plan))
    return weights, d_logits, terms.chained(d_logits, derivative, plan)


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
    """Makes dK and dV. A work tile is a tile of keys, for some query heads of its GQA group.

    The last three arguments describe the outputs. With an accumulator it also adds dQ, atomically.
    Of dK and dV, one may be None. The compiler then drops all that only that one needs.
    """
    inputs = Inputs(query, key, value, d_out)
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    work, walk = take_work_tile(buffers, plan)
    has_peaks = tl.load(any_peak) != 0
    heads: tl.constexpr = plan.queries.heads // plan.work.heads
    first = TileIndex(work.batch, work.head * heads, work.row, work.row)
    k, v = hold(inputs, KEY, buffers, first, True, plan)
    scale = load_table("scale", buffers, first, plan)
    bounds = bounds_of(buffers, first, plan)

    dtype: tl.constexpr = key.dtype.element_ty
    dk = zero_chunks(plan.keys, plan)
    dv = zero_chunks(plan.values, plan)
    for head in range(heads):
        for step in range(walk.count):
            at = TileIndex(work.batch, first.head + head, work.row, tile_at(walk, step, plan))
            has_idle = may_be_idle(walk, step, plan)
            q, do = hold(inputs, QUERY, buffers, at, has_idle, plan)
            scores, d_weights = products_of(inputs, q, k, v, do, buffers, at, has_idle, plan)
            tile = TileProducts(scores, d_weights, scale, bounds, has_peaks)
            weights, _d_logits, d_scores = recompute(
                tile, peak, log_sum, delta, buffers, at, walk, step, plan
            )
            applied = operand(terms.dropped(weights, buffers, at, plan), dtype, plan)
            if value_parts is not None:
                dv = add_product(dv, applied, do, d_out, plan.outs, buffers, at, has_idle, plan)
            d_scores = operand(d_scores, dtype, plan)
            if key_parts is not None:
                dk = add_product(dk, d_scores, q, query, plan.queries, buffers, at, has_idle, plan)
            if accumulator is not None:
                where = addresses(
                    d_query, accumulator, at.batch, at.head, at.column, accumulator.size
                )
                tl.atomic_add(where, product(tl.trans(d_scores), k[0], None, plan), sem="relaxed")
    if key_parts is not None:
        store_sum(d_key, key_parts, work, dk, scale * plan.gain)
    if value_parts is not None:
        store_sum(d_value, value_parts, work, dv, plan.gain)


@triton.jit
def jflash_reduction(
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
    row_sums: tl.constexpr,
) -> None:
    """Adds up along a row of tiles, in a fixed order. If the rows are queries it makes dQ.

    `sums` is [B, N, rows, len(row_sums)], and gets each `RowSum` in `row_sums`.
    """
    inputs = Inputs(query, key, value, d_out)
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    work, walk = take_work_tile(buffers, plan)
    has_peaks = tl.load(any_peak) != 0
    if plan.side == KEY:
        k, v = hold(inputs, KEY, buffers, work, True, plan)
    else:
        q, do = hold(inputs, QUERY, buffers, work, True, plan)
    scale = load_table("scale", buffers, work, plan)
    bounds = bounds_of(buffers, work, plan)

    dq = zero_chunks(plan.queries, plan)
    totals = (tl.zeros((plan.rows,), tl.float32),) * len(row_sums)
    # Triton's own way round an empty loop can make ptxas serialise the products.
    if not plan.is_wide or walk.count > 0:
        for step in range(walk.count):
            at = TileIndex(work.batch, work.head, work.row, tile_at(walk, step, plan))
            has_idle = may_be_idle(walk, step, plan)
            if plan.side == KEY:
                q, do = hold(inputs, QUERY, buffers, at, has_idle, plan)
            else:
                k, v = hold(inputs, KEY, buffers, at, has_idle, plan)
            scores, d_weights = products_of(inputs, q, k, v, do, buffers, at, has_idle, plan)
            tile = TileProducts(scores, d_weights, scale, bounds, has_peaks)
            weights, d_logits, d_scores = recompute(
                tile, peak, log_sum, delta, buffers, at, walk, step, plan
            )
            if plan.side == QUERY:
                d_scores = operand(d_scores, key.dtype.element_ty, plan)
                dq = add_product(dq, d_scores, k, key, plan.keys, buffers, at, has_idle, plan)
            before = totals
            totals = ()
            for i in tl.static_range(len(row_sums)):
                added = _row_sum(row_sums[i], tile, weights, d_logits, buffers, at, plan)
                totals += (before[i] + added,)

    if plan.side == QUERY:
        store_sum(d_query, plan.queries, work, dq, scale * plan.gain)
    for i in tl.static_range(len(row_sums)):
        tl.store(sums + row_offsets(work, plan) * len(row_sums) + i, totals[i] * plan.gain)


@triton.jit
def _row_sum(
    wanted: RowSum,
    tile: TileProducts,
    weights: tl.tensor,
    d_logits: tl.tensor,
    buffers: Buffers,
    at: TileIndex,
    plan: TritonPlan,
) -> tl.tensor:
    """One tile's part of the sum."""
    x = weights if wanted.of_weights else d_logits
    if wanted.table is not None:
        x = terms.times_derivative(x, wanted.table, tile.scores, tile.scale, buffers, at, plan)
    return tl.sum(x, 1)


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
    table: tl.constexpr,
) -> None:
    """Makes dBias. A work tile is a tile of it, and walks over all heads that share it."""
    inputs = Inputs(query, key, value, d_out)
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    work, walk = take_work_tile(buffers, plan)
    rows = RowTerms(tl.load(any_peak) != 0, peak, log_sum, delta)
    columns: tl.constexpr = (plan.keys.length + plan.columns - 1) // plan.columns
    row, column = work.row // columns, work.row % columns

    total = tl.zeros((plan.rows, plan.columns), tl.float32)
    for step in range(walk.count):
        member = tile_at(walk, step, plan)  # b * N + n
        batch, head = member // plan.queries.heads, member % plan.queries.heads
        at = TileIndex(batch.to(tl.int64), head.to(tl.int64), row, column)
        total += _by_table(table, inputs, rows, buffers, at, walk, step, plan)
    _store_whole(d_bias, total, work, columns, plan)


@triton.jit
def jflash_diagonals(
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
    sums: tl.tensor,
    plan: tl.constexpr,
    table: tl.constexpr,
) -> None:
    """Adds up the tiles along one diagonal, as `Bands.walks` lists them."""
    inputs = Inputs(query, key, value, d_out)
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    work, walk = take_work_tile(buffers, plan)
    rows = RowTerms(tl.load(any_peak) != 0, peak, log_sum, delta)
    tiles: tl.constexpr = (plan.queries.length + plan.rows - 1) // plan.rows

    total = tl.zeros((plan.rows, plan.columns), tl.float32)
    for step in range(walk.count):
        member = tile_at(walk, step, plan)
        column = tile_at(walk, step + (plan.work.length - _HEADER) // 2, plan)
        at = TileIndex((member // tiles).to(tl.int64), work.head, member % tiles, column)
        total += _by_table(table, inputs, rows, buffers, at, walk, step, plan)
    _store_whole(sums, total, work, 1, plan)


@triton.jit
def _by_table(
    table: tl.constexpr,
    inputs: Inputs,
    rows: RowTerms,
    buffers: Buffers,
    at: TileIndex,
    walk: LoadedWalk,
    step: tl.tensor,
    plan: TritonPlan,
) -> tl.tensor:
    """dS * d logit / d table, on a tile of which the block holds no operand."""
    has_idle = may_be_idle(walk, step, plan)
    scores, d_weights = products_of(inputs, (), (), (), (), buffers, at, has_idle, plan)
    scale = load_table("scale", buffers, at, plan)
    has_peaks, peak, log_sum, delta = rows
    tile = TileProducts(scores, d_weights, scale, bounds_of(buffers, at, plan), has_peaks)
    d_logits = recompute(tile, peak, log_sum, delta, buffers, at, walk, step, plan)[1]
    return terms.times_derivative(d_logits, table, scores, scale, buffers, at, plan)


@triton.jit
def _store_whole(
    start: tl.tensor, total: tl.tensor, work: TileIndex, columns: tl.constexpr, plan: TritonPlan
) -> None:
    """Stores a tile in a matrix with so many columns of tiles, which work tiles fill row by row."""
    row, column = work.row // columns, work.row % columns
    first = (work.batch * plan.work.heads + work.head) * plan.work.tiles + row * columns
    where = start + (first * plan.rows + column) * plan.columns
    where += (
        strided(plan.rows, columns * plan.columns)[:, None] + tl.arange(0, plan.columns)[None, :]
    )
    tl.store(where, (total * plan.gain).to(start.dtype.element_ty))
