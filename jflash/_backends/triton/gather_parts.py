"""How `gather_by_key_kernels` store each row's parts, and the kernels that add those up.

A part is float32, or int16 that count a unit of its own. The parts' traffic bounds both passes, and
floats of 16 bits would be too coarse for delta.

The parts lie as [pairs, chunks, group, chunk]. A product leaves each thread two neighbours in
every eight columns, and a chunk holds those of one thread side by side. So a tile goes from the
registers to global memory in whole vectors, without passing through shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from jflash._backends.triton.cache import ONES_PLACE
from jflash._backends.triton.gather_tile import elements
from jflash._backends.triton.softmax import finite
from jflash._sizes import Sizes

#: A part's columns are stored in whole chunks of so many, or in one if its tile is narrower.
_CHUNK = tl.constexpr(32)
#: 32,767 times the reciprocal of this is still finite.
_LEAST_PEAK = tl.constexpr(2.0**-110)


class PartsPlan(NamedTuple):
    """The compile-time constant of a launch.

    Attributes:
      sizes: The call's.
      queries, group, strips: As in `ByKeyPlan`.
      size: The columns of the output, or of dQ.
      rows, at_once, columns: A block's rows, and how many parts and numbers it reads of each.
    """

    sizes: Sizes
    queries: int
    group: int
    strips: int
    size: int
    rows: int
    at_once: int
    columns: int


class _OwnRows(NamedTuple):
    """A block's rows: their places in the round's [B, queries, N], and in the call's [B, T, N]."""

    exist: tl.tensor
    batch: tl.tensor
    in_round: tl.tensor
    in_call: tl.tensor


@triton.constexpr_function
def stored_size(size: int) -> int:
    """The numbers in a part that has this many columns."""
    chunk = _CHUNK.value // 2 if size <= _CHUNK.value // 2 else _CHUNK.value
    return (size + chunk - 1) // chunk * chunk


@triton.jit
def store_part(
    parts: tl.tensor,
    part: tl.tensor,
    exist: tl.tensor,
    x: tl.tensor,
    size: tl.constexpr,
    group: tl.constexpr,
) -> tl.tensor:
    """Stores each row of `x` as the part of this number, and returns its unit."""
    rows: tl.constexpr = x.shape[0]
    chunk: tl.constexpr = min(_CHUNK, x.shape[1])
    unit = tl.full((rows,), 1.0, tl.float32)
    if parts.dtype.element_ty.is_int():
        peak = tl.maximum(tl.max(tl.abs(x), 1), _LEAST_PEAK, tl.PropagateNan.ALL)
        unit = peak * (1 / 32767)
        # The sum has the nearest integer in its last bits.
        x = tl.fma(x, (32767 / peak)[:, None], ONES_PLACE).to(tl.int32, bitcast=True).to(tl.int16)

    # The rows are (warp, upper or lower, row), and the columns (chunk, eight, thread, neighbour).
    # A store gives each warp 8 rows in turn, where a product gives it 16, so the rows move too.
    x = tl.reshape(x, (rows // 16, 2, 8, x.shape[1] // chunk, chunk // 8, 4, 2))
    x = tl.reshape(tl.permute(x, (1, 0, 2, 3, 5, 4, 6)), (rows, x.shape[3], chunk))
    part = tl.reshape(tl.where(exist, part, -1), (rows // 16, 2, 8))
    part = tl.reshape(tl.permute(part, (1, 0, 2)), (rows, 1, 1))
    column = tl.arange(0, x.shape[1])[None, :, None] * chunk + tl.arange(0, chunk)[None, None, :]
    where, inside = _addresses(parts, part, part >= 0, column, size, group)
    tl.store(where, x, inside, eviction_policy="evict_first")
    return unit


@triton.jit
def jflash_merge_parts(
    _out: tl.tensor,
    _correction: tl.tensor,
    parts: tl.tensor,
    beside: tl.tensor,
    is_used: tl.tensor,
    factors: tl.tensor,
    sinks: tl.tensor,
    start: tl.tensor,
    out: tl.tensor,
    correction: tl.tensor,
    peaks: tl.tensor,
    log_sums: tl.tensor,
    max_logits: tl.tensor,
    plan: tl.constexpr,
    has_sinks: tl.constexpr,
    has_correction: tl.constexpr,
    has_max_logits: tl.constexpr,
    is_tf32: tl.constexpr,
) -> None:
    """Writes a round's rows of the output, and their `Normaliser`.

    `factors` is `Problem.logit_factor`, [B], and `sinks` is [B, N].
    """
    rows = _own_rows(start, plan)
    factor = tl.load(factors + rows.batch, rows.exist, 1.0)
    weighted = tl.zeros((plan.rows, plan.columns), tl.float32)
    peak = tl.full((plan.rows,), -float("inf"), tl.float32)
    total, applied = tl.zeros_like(peak), tl.zeros_like(peak)
    for first in range(0, plan.strips, plan.at_once):
        part, counts = _parts_of(rows, is_used, first, plan)
        stored = _load_parts(parts, part, counts, plan)
        four = tl.load(beside + part[:, :, None] * 4 + tl.arange(0, 4), counts[:, :, None], 0.0)
        even, odd = tl.split(tl.reshape(four, (plan.rows, plan.at_once, 2, 2)))
        units, totals = tl.split(even)
        own_peaks, own_applied = tl.split(odd)
        before = peak
        peak = tl.maximum(peak, tl.max(tl.where(counts, own_peaks, -float("inf")), 1))
        shrink = tl.where(total == 0, 0.0, tl.exp((before - finite(peak)) * factor))
        shares = tl.where(
            counts, tl.exp((own_peaks - finite(peak)[:, None]) * factor[:, None]), 0.0
        )
        total = total * shrink + tl.sum(totals * shares, 1)
        applied = applied * shrink + tl.sum(own_applied * shares, 1)
        weighted = weighted * shrink[:, None] + tl.sum(stored * (units * shares)[:, :, None], 1)

    # The rest is as in `softmax.finish`.
    if has_max_logits:
        tl.store(max_logits + rows.in_round, peak * factor, rows.exist)
    peak, excess = finite(peak), tl.zeros_like(peak)
    if has_sinks:
        head = rows.in_round % plan.sizes.N
        sink = tl.load(sinks + rows.batch * plan.sizes.N + head, rows.exist, 0.0)
        lead = tl.where(total == 0, float("inf"), sink - peak * factor)
        shrink = tl.exp(-tl.maximum(lead, 0.0))
        weight = tl.exp(tl.minimum(lead, 0.0, tl.PropagateNan.ALL))
        total, applied = total * shrink + weight, applied * shrink + weight
        weighted *= shrink[:, None]
        peak, excess = tl.where(lead > 0, 0.0, peak), tl.where(lead > 0, sink, 0.0)
    tl.store(peaks + rows.in_round, peak, rows.exist)
    tl.store(log_sums + rows.in_round, excess + tl.log(total), rows.exist)

    by_total = 1 / tl.where(total == 0, 1.0, applied if is_tf32 else total)
    result = (weighted * by_total[:, None]).to(out.dtype.element_ty)
    _store_rows(out, rows, result, plan)
    if has_correction:
        by_applied = 1 / tl.where(total == 0, 1.0, applied)
        _store_rows(correction, rows, weighted * by_applied[:, None] - result.to(tl.float32), plan)


@triton.jit
def jflash_add_parts(
    _d_query: tl.tensor,
    parts: tl.tensor,
    units: tl.tensor,
    is_used: tl.tensor,
    scales: tl.tensor,
    start: tl.tensor,
    d_query: tl.tensor,
    plan: tl.constexpr,
) -> None:
    """Writes a round's rows of dQ."""
    rows = _own_rows(start, plan)
    total = tl.zeros((plan.rows, plan.columns), tl.float32)
    for first in range(0, plan.strips, plan.at_once):
        part, counts = _parts_of(rows, is_used, first, plan)
        unit = tl.load(units + part, counts, 0.0)
        total += tl.sum(_load_parts(parts, part, counts, plan) * unit[:, :, None], 1)
    scale = tl.load(scales + rows.batch, rows.exist, 0.0)
    _store_rows(d_query, rows, total * scale[:, None], plan)


@triton.jit
def _own_rows(start: tl.tensor, plan: PartsPlan) -> _OwnRows:
    sizes: tl.constexpr = plan.sizes
    row = tl.program_id(0) * plan.rows + tl.arange(0, plan.rows)
    batch = row // (plan.queries * sizes.N)
    skipped = batch.to(tl.int64) * (sizes.T - plan.queries) + tl.load(start)
    return _OwnRows(batch < sizes.B, batch, row, skipped * sizes.N + row)


@triton.jit
def _parts_of(
    rows: _OwnRows, is_used: tl.tensor, first: tl.tensor, plan: PartsPlan
) -> tuple[tl.tensor, tl.tensor]:
    """The numbers of a tile's parts, [rows, strips], and which count. The others hold anything.

    With the axes in this order, Triton gives one thread all strips of its columns.
    """
    strip = first + tl.arange(0, plan.at_once)[None]
    pair = (rows.in_round // plan.group * plan.strips)[:, None] + strip
    counts = tl.load(is_used + pair, rows.exist[:, None] & (strip < plan.strips), 0) != 0
    return pair * plan.group + (rows.in_round % plan.group)[:, None], counts


@triton.jit
def _load_parts(parts: tl.tensor, part: tl.tensor, counts: tl.tensor, plan: PartsPlan) -> tl.tensor:
    """With the columns as they are stored."""
    column = tl.arange(0, plan.columns)[None, None]
    where, inside = _addresses(
        parts, part[:, :, None], counts[:, :, None], column, plan.size, plan.group
    )
    return tl.load(where, inside, 0).to(tl.float32)


@triton.jit
def _addresses(
    parts: tl.tensor,
    part: tl.tensor,
    exist: tl.tensor,
    column: tl.tensor,
    size: tl.constexpr,
    group: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Those of some stored columns of some parts, and which exist."""
    stored: tl.constexpr = stored_size(size)
    head = part % group
    first = (part - head).to(tl.int64) * stored + head * min(_CHUNK, stored)
    within = column // _CHUNK * (group * _CHUNK) + column % _CHUNK
    return parts + (first + within), exist & (column < stored)


@triton.jit
def _store_rows(target: tl.tensor, rows: _OwnRows, x: tl.tensor, plan: PartsPlan) -> None:
    """`x` has its columns as `store_part` leaves them: (chunk, thread, eight, neighbour)."""
    chunk: tl.constexpr = min(_CHUNK, plan.columns)
    x = tl.reshape(
        x.to(target.dtype.element_ty), (plan.rows, plan.columns // chunk, 4, chunk // 8, 2)
    )
    x = tl.reshape(tl.permute(x, (0, 1, 3, 2, 4)), (plan.rows, plan.columns))
    where, inside = elements(target, rows.in_call, rows.exist, plan.size, 0, plan.columns)
    tl.store(where, x, inside)
