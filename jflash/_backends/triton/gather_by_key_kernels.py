"""The kernels in which a strip of keys gathers the queries that list it.

A *pair* is one strip of one list, and has a row for each of the list's heads. XLA sorts the pairs
by their strips. A block takes an equal span of that order, which `spans` names, and within it each
run of pairs that share a strip. Each row leaves a *part* of its output, or of its dQ, for
`gather_parts`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jflash._backends.triton.gather_parts import store_part
from jflash._backends.triton.gather_tile import (
    Arithmetic,
    add_to_rows,
    elements,
    gather,
    gradients,
    load_numbers,
    values_of,
)
from jflash._backends.triton.softmax import finite
from jflash._backends.triton.tile import operand, product, rounded, scores_of
from jflash._schedule.gather import NONE
from jflash._sizes import Sizes

_NONE = tl.constexpr(int(NONE))


class ByKeyPlan(NamedTuple):
    """The compile-time constant of a launch.

    Attributes:
      sizes: The call's.
      queries: Of each batch row in a round.
      group: As in `Selection`.
      strips: In a list.
      width: The keys in a strip.
      words: How many of `Strips.words` a pair has, if any.
      widths: The columns in a tile of keys, and of values.
      rows, keys: In a tile of scores.
      span: The pairs of a block.
    """

    sizes: Sizes
    arithmetic: Arithmetic
    queries: int
    group: int
    strips: int
    width: int
    words: int
    widths: tuple[int, int]
    rows: int
    keys: int
    span: int


class Pairs(NamedTuple):
    """A round's pairs, as arrays or as pointers. The first three go in the sorted order.

    Attributes:
      labels: The row of K at which a pair's strip starts. Pairs that show no key come last and have
        `NONE`, which also fills up the last span.
      order: Each pair's place in [B, queries, lists, strips].
      bounds: `Strips.lo` in the lower 16 bits, and `hi` - `lo` in the upper.
      words: `Strips.words`.
      start: The round's first query.
    """

    labels: tl.tensor
    order: tl.tensor
    bounds: tl.tensor
    words: tl.tensor
    start: tl.tensor


class _Run(NamedTuple):
    """The pairs from `first` up to `stop`, whose strip starts at this `row` of K."""

    first: tl.tensor
    stop: tl.tensor
    row: tl.tensor


class _PairRows(NamedTuple):
    """Some of a run's rows: their pairs, where they lie in Q, and their `Pairs.bounds`."""

    exist: tl.tensor
    pair: tl.tensor
    head: tl.tensor
    source: tl.tensor
    bounds: tl.tensor


@triton.jit
def jflash_by_key(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    scales: tl.tensor,
    labels: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    words: tl.tensor,
    start: tl.tensor,
    d_out: tl.tensor,
    numbers: tl.tensor,
    spans: tl.tensor,
    parts: tl.tensor,
    beside: tl.tensor,
    plan: tl.constexpr,
    makes_dq: tl.constexpr,
    sums_rounded: tl.constexpr,
) -> None:
    """Makes each row's part over one strip: P @ V, or dS @ K without the scale.

    `beside` gets the part's unit. For P @ V, the row's peak, rowsum(P) and rowsum(round(P)) follow.
    """
    pairs = Pairs(labels, order, bounds, words, tl.load(start))
    sizes: tl.constexpr = plan.sizes
    arithmetic: tl.constexpr = plan.arithmetic
    dtype: tl.constexpr = query.dtype.element_ty
    is_one_tile: tl.constexpr = plan.width <= plan.keys
    span = tl.load(spans + tl.program_id(0))
    run = _run_from(pairs, span, span * plan.span, plan)
    while run.first < run.stop:
        scale = tl.load(scales + run.row // (sizes.S * sizes.K))
        if is_one_tile:
            k, v = _keys_and_values(key, value, run, 0, plan)
        for row in range(run.first * plan.group, run.stop * plan.group, plan.rows):
            rows = _rows(pairs, run, row, plan)
            q = gather(query, rows.source, rows.exist, sizes.H, 0, plan.widths[0])
            if makes_dq:
                do = gather(d_out, rows.source, rows.exist, sizes.Hv, 0, plan.widths[1])
                own = _numbers(numbers, row, rows, plan)
            total = tl.zeros((plan.rows, plan.widths[0 if makes_dq else 1]), tl.float32)
            peak = tl.full((plan.rows,), -float("inf"), tl.float32)
            summed, applied = tl.zeros_like(peak), tl.zeros_like(peak)
            for first in range(0, plan.width, plan.keys):
                if not is_one_tile:
                    k, v = _keys_and_values(key, value, run, first, plan)
                scores = scores_of(q, k, None, arithmetic)
                values, factor, derivative = values_of(scores, scale, arithmetic)
                seen = _sees(pairs, rows, first, plan)
                values = tl.where(seen, values, -float("inf"))
                if makes_dq:
                    d_weights = product(do, tl.trans(v), None, arithmetic)
                    _weights, d_logits = gradients(values, factor, d_weights, own)
                    d_scores = _d_scores(d_logits * derivative, seen, dtype, plan)
                    total = product(d_scores, k, total, arithmetic)
                else:
                    before, peak = peak, tl.maximum(peak, tl.max(values, 1))
                    weights = tl.exp2((values - finite(peak)[:, None]) * factor)
                    if not is_one_tile:
                        shrink = tl.exp2((before - finite(peak)) * factor)
                        total *= shrink[:, None]
                        summed *= shrink
                        applied *= shrink
                    summed += tl.sum(weights, 1)
                    if sums_rounded:
                        applied += tl.sum(rounded(weights, dtype), 1)
                    total = _plus_product(total, weights, v, parts.dtype.element_ty, plan)

            part = rows.pair * plan.group + rows.head
            size: tl.constexpr = sizes.H if makes_dq else sizes.Hv
            unit = store_part(parts, part, rows.exist, total, size, plan.group)
            if makes_dq:
                tl.store(beside + part, unit, rows.exist)
            else:
                four = tl.join(tl.join(unit, summed), tl.join(peak, applied))
                where, inside = elements(beside, part, rows.exist, 4, 0, 4)
                tl.store(where, tl.reshape(four, (plan.rows, 4)), inside)
        run = _run_from(pairs, span, run.stop, plan)


@triton.jit
def jflash_by_key_dkv(
    _d_key: tl.tensor,
    _d_value: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    scales: tl.tensor,
    labels: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    words: tl.tensor,
    start: tl.tensor,
    d_out: tl.tensor,
    numbers: tl.tensor,
    spans: tl.tensor,
    d_key: tl.tensor,
    d_value: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Adds each run to dK, without the scale, and to dV. A block takes one tile of the strips."""
    pairs = Pairs(labels, order, bounds, words, tl.load(start))
    sizes: tl.constexpr = plan.sizes
    arithmetic: tl.constexpr = plan.arithmetic
    dtype: tl.constexpr = query.dtype.element_ty
    tiles: tl.constexpr = (plan.width + plan.keys - 1) // plan.keys
    span, first = tl.load(spans + tl.program_id(0) // tiles), tl.program_id(0) % tiles * plan.keys
    run = _run_from(pairs, span, span * plan.span, plan)
    while run.first < run.stop:
        scale = tl.load(scales + run.row // (sizes.S * sizes.K))
        k, v = _keys_and_values(key, value, run, first, plan)
        dk = tl.zeros((plan.keys, plan.widths[0]), tl.float32)
        dv = tl.zeros((plan.keys, plan.widths[1]), tl.float32)
        for row in range(run.first * plan.group, run.stop * plan.group, plan.rows):
            rows = _rows(pairs, run, row, plan)
            q = gather(query, rows.source, rows.exist, sizes.H, 0, plan.widths[0])
            do = gather(d_out, rows.source, rows.exist, sizes.Hv, 0, plan.widths[1])
            own = _numbers(numbers, row, rows, plan)
            scores = scores_of(k, q, None, arithmetic)
            d_weights = product(v, tl.trans(do), None, arithmetic)
            values, factor, derivative = values_of(scores, scale, arithmetic)
            seen = _sees(pairs, rows, first, plan)
            values = tl.where(seen, values, -float("inf"))
            weights, d_logits = gradients(values, factor, d_weights, own)
            dv = product(operand(weights, dtype, arithmetic), do, dv, arithmetic)
            dk = product(_d_scores(d_logits * derivative, seen, dtype, plan), q, dk, arithmetic)
        keys, exist = _keys(run, first, plan)
        add_to_rows(d_key, keys, exist, sizes.H, 0, dk)
        add_to_rows(d_value, keys, exist, sizes.Hv, 0, dv)
        run = _run_from(pairs, span, run.stop, plan)


@triton.jit
def _run_from(pairs: Pairs, span: tl.tensor, first: tl.tensor, plan: ByKeyPlan) -> _Run:
    """The run that starts at this pair. It is empty after the span's last."""
    stop = (span + 1) * plan.span
    place = span * plan.span + tl.arange(0, plan.span)
    label = tl.load(pairs.labels + first, first < stop, _NONE)
    ends = (place >= first) & ((tl.load(pairs.labels + place) != label) | (label == _NONE))
    return _Run(first, tl.min(tl.where(ends, place, stop)), label)


@triton.jit
def _keys(run: _Run, first: tl.tensor, plan: ByKeyPlan) -> tuple[tl.tensor, tl.tensor]:
    """The rows of K in a tile of a run's strip, and which lie within it and within the array."""
    index = first + tl.arange(0, plan.keys)
    left = plan.sizes.S - run.row // plan.sizes.K % plan.sizes.S
    return run.row + index * plan.sizes.K, index < tl.minimum(left, plan.width)


@triton.jit
def _keys_and_values(
    key: tl.tensor, value: tl.tensor, run: _Run, first: tl.tensor, plan: ByKeyPlan
) -> tuple[tl.tensor, tl.tensor]:
    keys, exist = _keys(run, first, plan)
    k = gather(key, keys, exist, plan.sizes.H, 0, plan.widths[0])
    return k, gather(value, keys, exist, plan.sizes.Hv, 0, plan.widths[1])


@triton.jit
def _rows(pairs: Pairs, run: _Run, first: tl.tensor, plan: ByKeyPlan) -> _PairRows:
    row = first + tl.arange(0, plan.rows)
    exist = row < run.stop * plan.group
    place, head = row // plan.group, row % plan.group
    pair = tl.load(pairs.order + place, exist, 0)
    batch = run.row // (plan.sizes.S * plan.sizes.K)
    skipped = batch.to(tl.int64) * (plan.sizes.T - plan.queries) + pairs.start
    source = skipped * plan.sizes.N + (pair // plan.strips * plan.group + head)
    return _PairRows(exist, pair, head, source, tl.load(pairs.bounds + place, exist, 0))


@triton.jit
def _numbers(numbers: tl.tensor, first: tl.tensor, rows: _PairRows, plan: ByKeyPlan) -> tl.tuple:
    """They lie in the order of the sorted pairs' rows."""
    count: tl.constexpr = plan.sizes.B * plan.queries * plan.sizes.N * plan.strips
    return load_numbers(
        numbers, first + tl.arange(0, plan.rows), rows.exist, count, plan.arithmetic
    )


@triton.jit
def _sees(pairs: Pairs, rows: _PairRows, first: tl.tensor, plan: ByKeyPlan) -> tl.tensor:
    """Which scores are visible in the tile that starts at this key of the strip."""
    side: tl.constexpr = plan.arithmetic.side
    index = tl.expand_dims(tl.arange(0, plan.keys), side)
    lo = tl.expand_dims((rows.bounds & 0xFFFF) - first, 1 - side)
    count = tl.expand_dims(rows.bounds >> 16, 1 - side)
    seen = (index - lo).to(tl.uint32, bitcast=True) < count.to(tl.uint32, bitcast=True)
    if plan.words > 0:
        found = 0
        for i in tl.static_range((plan.keys + 31) // 32):
            number = first // 32 + i
            exist = rows.exist & (number < plan.words)
            word = tl.load(pairs.words + (rows.pair * plan.words + number), exist, 0)
            found = tl.where(index // 32 == i, tl.expand_dims(word, 1 - side), found)
        seen &= (found >> (first + index) % 32) & 1 != 0
    return seen


@triton.jit
def _d_scores(x: tl.tensor, seen: tl.tensor, dtype: tl.constexpr, plan: ByKeyPlan) -> tl.tensor:
    """As an operand. An idle key's weight is 0, but its score or its dP may have overflowed."""
    return operand(tl.where(seen, x, 0.0), dtype, plan.arithmetic)


@triton.jit
def _plus_product(
    total: tl.tensor, weights: tl.tensor, v: tl.tensor, stored: tl.constexpr, plan: ByKeyPlan
) -> tl.tensor:
    """Parts in float32 need more than the tensor cores keep of a long sum."""
    weights = operand(weights, v.dtype, plan.arithmetic)
    if stored.is_int():
        total = product(weights, v, total, plan.arithmetic)
    else:
        total = tl.fma(total, 1.0, product(weights, v, None, plan.arithmetic))
    return total
