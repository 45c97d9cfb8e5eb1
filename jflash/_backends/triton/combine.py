"""Split-KV: where the splits leave their sums, and the kernel that merges and finishes those."""

from typing import NamedTuple

import jax
import numpy as np
import triton
import triton.language as tl

from jflash._backends.base import Device
from jflash._backends.gpu.backend import shapes_of
from jflash._backends.triton.forward_plan import Planned
from jflash._backends.triton.launch import call
from jflash._backends.triton.plan import TritonPlan
from jflash._backends.triton.row_tiles import RowShare, place_of, row_tile
from jflash._backends.triton.softmax import Results, SoftmaxSums, finish, merged, no_sums
from jflash._backends.triton.tables import load_table
from jflash._backends.triton.tile import Buffers, TileIndex
from jflash._backends.triton.tuning import TritonConfig
from jflash._jax.numbers import ceil_div

#: A row's `reference`, `total` and `applied`.
_STATISTICS = tl.constexpr(3)
#: A block merges up to a quarter of a tile's rows. It loads up to this many splits before it merges
#: them, and up to this many numbers.
_SPLITS_AT_ONCE = 16
_NUMBERS_AT_ONCE = 2**14


class Partials(NamedTuple):
    """Pointers to the splits' `SoftmaxSums`, with a row for each row of each slot."""

    weighted: tl.tensor
    statistics: tl.tensor


def partial_shapes(planned: Planned) -> list[jax.ShapeDtypeStruct | None]:
    """Those of the `Partials`."""
    if (splits := planned.forward.splits) is None:
        return [None, None]
    rows = splits.limits.copies * splits.limits.partial_rows
    sizes = planned.plan.values.size, _STATISTICS.value
    return [jax.ShapeDtypeStruct((rows, size), np.float32) for size in sizes]


def combine(
    results: list[jax.Array], partials: list[jax.Array], planned: Planned, used: int, device: Device
) -> list[jax.Array]:
    """Fills in the results of the walks that were split. `used` is `TileRows.used`."""
    plan, forward = planned.plan, planned.forward
    assert forward.splits is not None
    limits = forward.splits.limits
    rows = plan.rows // 4
    shares = ceil_div(used, rows)
    at_once = min(_NUMBERS_AT_ONCE // (rows * plan.values.size), _SPLITS_AT_ONCE)
    return call(
        jflash_combine,
        [*results, *partials, *planned.buffers],
        [shapes_of(x) if x.size else None for x in results],
        limits.split_rows * limits.copies * shares,
        TritonConfig(rows, plan.values.widths[0], warps=4, stages=1),
        device,
        in_place=len(results),
        may_fuse=not forward.is_invariant,
        plan=plan._replace(rows=rows),
        forward=forward,
        shares=shares,
        at_once=at_once,
    )


@triton.jit
def jflash_combine(
    _out: tl.tensor,
    _lse: tl.tensor,
    _out_correction: tl.tensor,
    _peak: tl.tensor,
    _log_sum: tl.tensor,
    _max_logits: tl.tensor,
    weighted: tl.tensor,
    statistics: tl.tensor,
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
    plan: tl.constexpr,
    forward: tl.constexpr,
    shares: tl.constexpr,
    at_once: tl.constexpr,
) -> None:
    """A block merges a walk's splits from the left, for one of the `shares` of its tile's rows."""
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    limits: tl.constexpr = forward.splits.limits
    share = tl.program_id(0) % shares
    copy = tl.program_id(0) // shares % limits.copies
    entry = (
        masks + forward.splits.split_rows.start + tl.program_id(0) // (shares * limits.copies) * 3
    )
    row, slot, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if count == 0:
        return
    batch, head, row = place_of(row, copy, plan, forward)
    tile = row_tile(buffers, batch, row, forward)
    used = tile.count * forward.rows.heads
    if share * plan.rows >= used:
        return
    rows = RowShare(share * plan.rows + tl.arange(0, plan.rows), tile.first, used)
    slot += copy * limits.partial_rows

    sums = no_sums(plan)
    for first in range(0, count, at_once):
        loaded = ()  # type: tuple[SoftmaxSums, ...]
        for i in tl.static_range(at_once):
            exists = (rows.index < used) & (first + i < count)
            places = slot + (first + i) * used + rows.index
            loaded += (_load(Partials(weighted, statistics), places, exists, plan),)
        for i in tl.static_range(at_once):
            sums = merged(sums, SoftmaxSums(*loaded[i]), plan)  # A tuple's parts lose their names.

    row = row * (plan.queries.rows // plan.rows) + share
    work = TileIndex(batch, head, row, row)
    results = Results(out, lse, out_correction, peak, log_sum, max_logits)
    finish(
        results, sums, load_table("scale", buffers, work, plan), buffers, work, rows, plan, forward
    )


@triton.jit
def store_partial(
    partials: Partials, sums: SoftmaxSums, slot: tl.tensor, rows: RowShare, plan: TritonPlan
) -> None:
    places = slot + rows.index
    exists = rows.index < rows.used
    for chunk in tl.static_range(len(sums.weighted)):
        where, inside = _elements(partials, places, exists, chunk, plan)
        tl.store(where, sums.weighted[chunk], inside)
    statistics = partials.statistics + places * _STATISTICS
    tl.store(statistics, sums.reference, exists)
    tl.store(statistics + 1, sums.total, exists)
    if plan.products == "tf32":
        tl.store(statistics + 2, sums.applied, exists)


@triton.jit
def _load(
    partials: Partials, places: tl.tensor, exists: tl.tensor, plan: TritonPlan
) -> SoftmaxSums:
    """A row that does not exist has no keys."""
    weighted = ()  # type: tuple[tl.tensor, ...]
    for chunk in tl.static_range(len(plan.values.widths)):
        where, inside = _elements(partials, places, exists, chunk, plan)
        weighted += (tl.load(where, inside, 0.0),)
    statistics = partials.statistics + places * _STATISTICS
    reference = tl.load(statistics, exists, -float("inf"))
    total = tl.load(statistics + 1, exists, 0.0)
    applied = tl.load(statistics + 2, exists, 0.0) if plan.products == "tf32" else total
    return SoftmaxSums(weighted, reference, total, applied)


@triton.jit
def _elements(
    partials: Partials, places: tl.tensor, exists: tl.tensor, chunk: tl.constexpr, plan: TritonPlan
) -> tuple[tl.tensor, tl.tensor]:
    column = chunk * plan.values.widths[0] + tl.arange(0, plan.values.widths[chunk])[None, :]
    where = partials.weighted + (places.to(tl.int64)[:, None] * plan.values.size + column)
    return where, exists[:, None] & (column < plan.values.size)
