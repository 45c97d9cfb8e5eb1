"""The kernels in which a strip of keys gathers the queries that list it.

A *pair* is one strip of one list, and has a row for each of the list's heads. XLA sorts the pairs
by their strips. A block takes an equal span of that order, and within it each run of pairs that
share a strip. It holds the strip's keys and values, and loops over the run's rows. Each row leaves
a *part* of its output, or of its dQ, which XLA adds up.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jflash._backends.triton.gather_tile import (
    Arithmetic,
    add_to_rows,
    elements,
    gather,
    gradients,
    values_of,
)
from jflash._backends.triton.softmax import finite
from jflash._backends.triton.tile import operand, product, rounded, scores_of
from jflash._schedule.gather import NONE
from jflash._sizes import Sizes

_NONE = tl.constexpr(int(NONE))
#: The float32 1.5 * 2**23. Added to a small number, it leaves the nearest integer in its last bits.
_ONES_PLACE = tl.constexpr(12582912.0)
#: 32,767 times the reciprocal of this is still finite.
_LEAST_PEAK = tl.constexpr(2.0**-110)


class ByKeyPlan(NamedTuple):
    """The compile-time constant of both kernels.

    Attributes:
      sizes: The call's.
      queries: Of each batch row in a round.
      lists, group: As in `Selection`.
      strips: In a list.
      width: The keys in a strip.
      widths: The columns in a tile of keys, and of values.
      rows: In a step.
      span: The pairs of a block.
    """

    sizes: Sizes
    arithmetic: Arithmetic
    queries: int
    lists: int
    group: int
    strips: int
    width: int
    widths: tuple[int, int]
    rows: int
    span: int


class Pairs(NamedTuple):
    """Pointers to a round's pairs.

    Attributes:
      labels: Ascending, in whole spans. Modulo B * S * K, each is the row of K at which a pair's
        strip starts. Pairs that show no key have `NONE`.
      order: The pair that has each label, as its place in [B, queries, lists, strips].
      words: `Strips.words`.
      start: The round's first query.
    """

    labels: tl.tensor
    order: tl.tensor
    words: tl.tensor
    start: tl.tensor


class _Strip(NamedTuple):
    """The keys that a block holds.

    Attributes:
      rows, exist: Where they lie in K and V, and which of them lie within the batch row.
      faults: NaN for a key with a number that is not finite, and else 0. The key is then read as
        zeros, and this is added to its scores, so that only queries that see it get NaN.
    """

    rows: tl.tensor
    exist: tl.tensor
    k: tl.tensor
    v: tl.tensor
    faults: tl.tensor
    scale: tl.tensor


@triton.jit
def jflash_by_key(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    faults: tl.tensor,
    scales: tl.tensor,
    labels: tl.tensor,
    order: tl.tensor,
    words: tl.tensor,
    start: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    applied: tl.tensor,
    plan: tl.constexpr,
    sums_rounded: tl.constexpr,
) -> None:
    """Each row gets a softmax over one strip: P @ V, its peak, rowsum(P) and rowsum(round(P))."""
    pairs = Pairs(labels, order, words, tl.load(start))
    dtype: tl.constexpr = query.dtype.element_ty
    first, stop = _run_after(pairs, None, plan)
    while first < stop:
        strip = _strip(key, value, faults, scales, tl.load(labels + first), plan)
        for row in range(first * plan.group, stop * plan.group, plan.rows):
            source, part, exist, seen = _rows(pairs, row, stop, plan)
            q = gather(query, source, exist, plan.sizes.H, 0, plan.widths[0])
            values, factor, _derivative = _values(q, strip, seen, plan)
            peak = tl.max(values, 1)
            weights = tl.exp2((values - finite(peak)[:, None]) * factor)
            tl.store(peaks + part, peak, exist)
            tl.store(totals + part, tl.sum(weights, 1), exist)
            if sums_rounded:
                tl.store(applied + part, tl.sum(rounded(weights, dtype), 1), exist)
            weights = operand(weights, dtype, plan.arithmetic)
            weighted = product(weights, strip.v, None, plan.arithmetic)
            _store_part(parts, units, part, exist, weighted, plan.sizes.Hv)
        first, stop = _run_after(pairs, stop, plan)


@triton.jit
def jflash_by_key_backward(
    _d_key: tl.tensor,
    _d_value: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    faults: tl.tensor,
    scales: tl.tensor,
    labels: tl.tensor,
    order: tl.tensor,
    words: tl.tensor,
    start: tl.tensor,
    d_out: tl.tensor,
    numbers: tl.tensor,
    d_key: tl.tensor,
    d_value: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Each row gets dS @ K over one strip. Each run is added to dK and dV. All lack the scale."""
    pairs = Pairs(labels, order, words, tl.load(start))
    dtype: tl.constexpr = query.dtype.element_ty
    arithmetic: tl.constexpr = plan.arithmetic
    first, stop = _run_after(pairs, None, plan)
    while first < stop:
        strip = _strip(key, value, faults, scales, tl.load(labels + first), plan)
        # Transposed, as a strip has too few keys for the rows of two warpgroups' products.
        dk = tl.zeros((plan.widths[0], plan.width), tl.float32)
        dv = tl.zeros((plan.widths[1], plan.width), tl.float32)
        for row in range(first * plan.group, stop * plan.group, plan.rows):
            source, part, exist, seen = _rows(pairs, row, stop, plan)
            q = gather(query, source, exist, plan.sizes.H, 0, plan.widths[0])
            do = gather(d_out, source, exist, plan.sizes.Hv, 0, plan.widths[1])
            values, factor, derivative = _values(q, strip, seen, plan)
            d_weights = product(do, tl.trans(strip.v), None, arithmetic)
            weights, d_logits = gradients(
                values, factor, d_weights, numbers, source, exist, arithmetic
            )
            dv = product(tl.trans(do), operand(weights, dtype, arithmetic), dv, arithmetic)
            d_scores = operand(d_logits * derivative, dtype, arithmetic)
            dk = product(tl.trans(q), d_scores, dk, arithmetic)
            dq = product(d_scores, strip.k, None, arithmetic)
            _store_part(parts, units, part, exist, dq, plan.sizes.H)
        add_to_rows(d_key, strip.rows, strip.exist, plan.sizes.H, 0, tl.trans(dk))
        add_to_rows(d_value, strip.rows, strip.exist, plan.sizes.Hv, 0, tl.trans(dv))
        first, stop = _run_after(pairs, stop, plan)


@triton.jit
def _run_after(pairs: Pairs, done: tl.tensor, plan: ByKeyPlan) -> tuple[tl.tensor, tl.tensor]:
    """The start and the end of the block's next run, which is empty after its last."""
    begin = tl.program_id(0) * plan.span
    first = begin if done is None else done
    place = begin + tl.arange(0, plan.span)
    labels = tl.where(place >= first, tl.load(pairs.labels + place), _NONE)
    return first, first + tl.sum(((labels == tl.min(labels)) & (labels != _NONE)).to(tl.int32))


@triton.jit
def _strip(
    key: tl.tensor,
    value: tl.tensor,
    faults: tl.tensor,
    scales: tl.tensor,
    label: tl.tensor,
    plan: ByKeyPlan,
) -> _Strip:
    sizes: tl.constexpr = plan.sizes
    first = label % (sizes.B * sizes.S * sizes.K)
    token = first // sizes.K
    index = tl.arange(0, plan.width)
    rows = first + index * sizes.K
    exist = index < sizes.S - token % sizes.S
    own_faults = tl.load(faults + rows, exist, float("nan"))
    k = gather(key, rows, own_faults == 0, sizes.H, 0, plan.widths[0])
    v = gather(value, rows, own_faults == 0, sizes.Hv, 0, plan.widths[1])
    return _Strip(rows, exist, k, v, own_faults, tl.load(scales + token // sizes.S))


@triton.jit
def _rows(
    pairs: Pairs, first: tl.tensor, stop: tl.tensor, plan: ByKeyPlan
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A step's rows in Q and among the parts, which of them exist, and the keys that they see."""
    row = first + tl.arange(0, plan.rows)
    exist = row < stop * plan.group
    pair = tl.load(pairs.order + row // plan.group, exist, 0)
    head = row % plan.group
    batch = pair // (plan.queries * plan.lists * plan.strips)
    skipped = batch.to(tl.int64) * (plan.sizes.T - plan.queries) + pairs.start
    source = skipped * plan.sizes.N + (pair // plan.strips * plan.group + head)

    count: tl.constexpr = (plan.width + 31) // 32
    column = tl.arange(0, plan.width)[None, :]
    words = tl.load(pairs.words + pair * count, exist, 0)[:, None]
    for i in tl.static_range(1, count):
        later = tl.load(pairs.words + (pair * count + i), exist, 0)[:, None]
        words = tl.where(column // 32 == i, later, words)
    return source, pair * plan.group + head, exist, (words >> column % 32) & 1 != 0


@triton.jit
def _values(
    q: tl.tensor, strip: _Strip, seen: tl.tensor, plan: ByKeyPlan
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`values_of` a step's scores, with -inf for the hidden ones."""
    scores = scores_of(q, strip.k, None, plan.arithmetic)
    values, factor, derivative = values_of(scores, strip.scale, plan.arithmetic)
    return tl.where(seen, values + strip.faults[None, :], -float("inf")), factor, derivative


@triton.jit
def _store_part(
    parts: tl.tensor,
    units: tl.tensor,
    rows: tl.tensor,
    exist: tl.tensor,
    x: tl.tensor,
    size: tl.constexpr,
) -> None:
    """As float32, or as int16 that count each row's own unit.

    Their traffic bounds both passes. Floats of 16 bits would be too coarse for delta.
    """
    if parts.dtype.element_ty.is_int():
        peak = tl.maximum(tl.max(tl.abs(x), 1), _LEAST_PEAK, tl.PropagateNan.ALL)
        tl.store(units + rows, peak * (1 / 32767), exist)
        x = tl.fma(x, (32767 / peak)[:, None], _ONES_PLACE).to(tl.int32, bitcast=True).to(tl.int16)
    where, inside = elements(parts, rows, exist, size, 0, x.shape[1])
    tl.store(where, x, inside)
