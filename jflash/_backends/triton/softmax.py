"""Inside the forward kernels: the sums of an online softmax, and the results that they give."""

from typing import NamedTuple

import triton
import triton.language as tl

from jflash._backends.gpu import limits
from jflash._backends.triton import terms
from jflash._backends.triton.forward_plan import ForwardPlan
from jflash._backends.triton.plan import TritonPlan
from jflash._backends.triton.row_tiles import RowShare, is_spoiled, store_by_query, store_rows
from jflash._backends.triton.tables import has_table, load_table
from jflash._backends.triton.tile import (
    Buffers,
    TileIndex,
    rounded,
    row_offsets,
    store,
    zero_chunks,
)

_HUGE_REFERENCE = tl.constexpr(limits.HUGE_REFERENCE)


class SoftmaxSums(NamedTuple):
    """Those of some rows, over the keys so far.

    Attributes:
      weighted: P @ V, in chunks of columns.
      reference: Each row's largest logit.
      total: rowsum(P).
      applied: rowsum(P), with P rounded as the product with V sees it. It stays 0 unless needed.
    """

    weighted: tuple[tl.tensor, ...]
    reference: tl.tensor
    total: tl.tensor
    applied: tl.tensor


class Results(NamedTuple):
    """Pointers to the arrays of a `Result`."""

    out: tl.tensor
    lse: tl.tensor
    out_correction: tl.tensor
    peak: tl.tensor
    log_sum: tl.tensor
    max_logits: tl.tensor


class Shares(NamedTuple):
    """What turns P @ V into the output, and the keys' P into true weights; and a sink's weight."""

    of_out: tl.tensor
    of_keys: tl.tensor
    of_sink: tl.tensor


@triton.jit
def no_sums(plan: TritonPlan) -> SoftmaxSums:
    weighted = zero_chunks(plan.values, plan)
    zeros = tl.zeros((plan.rows,), tl.float32)
    return SoftmaxSums(weighted, tl.full((plan.rows,), -float("inf"), tl.float32), zeros, zeros)


@triton.jit
def merged(left: SoftmaxSums, right: SoftmaxSums, plan: TritonPlan) -> SoftmaxSums:
    """The sums over the keys of both. One without keys leaves the other's bits as they are."""
    reference = tl.maximum(left.reference, right.reference)
    of_left = terms.exp(left.reference - finite(reference), plan)
    of_right = terms.exp(right.reference - finite(reference), plan)
    weighted = ()  # type: tuple[tl.tensor, ...]
    for chunk in tl.static_range(len(left.weighted)):
        added = right.weighted[chunk] * of_right[:, None]
        weighted += (tl.fma(left.weighted[chunk], of_left[:, None], added),)
    total = tl.fma(left.total, of_left, right.total * of_right)
    applied = tl.fma(left.applied, of_left, right.applied * of_right)
    return SoftmaxSums(weighted, reference, total, applied)


@triton.jit
def weigh(
    values: tl.tensor,
    factor: tl.tensor,
    reference: tl.tensor,
    total: tl.tensor,
    applied: tl.tensor,
    dtype: tl.constexpr,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax, for the logits values * factor.

    Returns:
      The weights in float32, the factor for earlier sums, and the three sums after the step.
    """
    largest = tl.max(values, 1)
    raised = tl.maximum(reference, largest * row_factor(largest * factor, factor, plan))
    base = finite(raised)
    shrink = terms.exp(reference - base, plan)
    exponents = tl.fma(values, row_factor(raised, factor, plan)[:, None], -base[:, None])
    weights = terms.exp(exponents, plan)
    total = add_row_sums(total, shrink, weights, plan, forward)
    if forward.has_out_correction or plan.products == "tf32":
        applied = add_row_sums(applied, shrink, rounded(weights, dtype), plan, forward)
    return weights, shrink, raised, total, applied


@triton.jit
def add_row_sums(
    before: tl.tensor, shrink: tl.tensor, x: tl.tensor, plan: TritonPlan, forward: ForwardPlan
) -> tl.tensor:
    """before * shrink + rowsum(x).

    `tl.sum` orders its terms by how the warps share the tile. A batch-invariant call adds pairs,
    whose order cannot matter. It begins with those that a thread holds itself.
    """
    if not forward.is_invariant:
        total = before * shrink + tl.sum(x, 1)
    else:
        for _ in tl.static_range(_halvings(plan.columns // 8)):
            x = tl.sum(tl.reshape(x, (plan.rows, 2, x.shape[1] // 2)), 1)
        x = tl.sum(tl.sum(tl.sum(tl.reshape(x, (plan.rows, 2, 2, 2)), 3), 2), 1)
        total = tl.fma(before, shrink, x)
    return total


@triton.constexpr_function
def _halvings(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@triton.jit
def finish(
    results: Results,
    sums: SoftmaxSums,
    scale: tl.tensor,
    buffers: Buffers,
    work: TileIndex,
    rows: RowShare,
    plan: TritonPlan,
    forward: ForwardPlan,
    first: tl.tensor = 0,
) -> Shares:
    """Stores the results of rows that have seen all their keys, from the `first` column on."""
    weighted, reference, total, applied = sums
    # The normaliser needs the reference in two parts, largest * factor + excess. `largest` is the
    # row's largest value, and `excess` what rounding its product with the factor added.
    factor = terms.logit_factor(scale, plan)
    own_factor = row_factor(reference, factor, plan)
    largest = tl.div_rn(finite(reference), own_factor)
    excess = tl.fma(-largest, own_factor, finite(reference))
    unit: tl.constexpr = 1.0 if plan.are_unbounded else 1 / terms.LOG2_E
    if forward.has_max_logits:
        # A plain product would be shared with lse, whose last bit would then change.
        max_logits = tl.fma(largest, factor * unit, tl.where(total == 0, -float("inf"), 0.0))
        _store_column(results.max_logits, work, rows, max_logits, plan, forward)
    gain = tl.full((plan.rows,), plan.gain, tl.float32)
    shrink, weight = 1.0, 0.0
    if has_table("sinks", plan.table_names):
        # One more step of the online softmax, for a logit whose value is zero. `gain` carries the
        # output's rescaling.
        sink = load_table("sinks", buffers, work, plan)
        if len(sink.shape) > 0:
            sink = tl.reshape(sink, (plan.rows,))
        lead = tl.where(total == 0, float("inf"), sink - (largest * factor + excess))
        shrink = terms.exp(-tl.maximum(lead, 0.0), plan)
        weight = terms.exp(tl.minimum(lead, 0.0, tl.PropagateNan.ALL), plan)
        total = total * shrink + weight
        applied = applied * shrink + weight
        gain *= shrink
        largest = tl.where(lead > 0, 0.0, largest)
        excess = tl.where(lead > 0, sink, excess)
    if forward.rows is not None and forward.rows.spoiled is not None:
        gain = tl.where(is_spoiled(buffers, work, rows, forward), float("nan"), gain)
    is_empty = total == 0
    total = tl.where(is_empty, 1.0, total)
    applied = tl.where(is_empty, 1.0, applied)

    # delta needs weighted / applied, whose weights add up to exactly 1. In 16 bits that is the
    # output plus its correction. With TF32 the output has the bits to hold it itself.
    by_total = gain / (applied if plan.products == "tf32" else total)
    for chunk in tl.static_range(len(weighted)):
        result = weighted[chunk] * by_total[:, None]
        _store_tile(results.out, work, rows, result, first, chunk, plan, forward)
        if forward.has_out_correction:
            kept = result.to(results.out.dtype.element_ty).to(tl.float32)
            lost = weighted[chunk] * (gain / applied)[:, None] - kept
            _store_tile(results.out_correction, work, rows, lost, first, chunk, plan, forward)
    rest = tl.where(is_empty, -float("inf"), excess * unit + tl.log(total))
    _store_column(results.lse, work, rows, largest * (factor * unit) + rest, plan, forward)
    if forward.has_normaliser:
        _store_column(results.peak, work, rows, largest, plan, forward)
        _store_column(results.log_sum, work, rows, rest, plan, forward)
    return Shares(by_total, shrink / total, weight / total)


@triton.jit
def _store_tile(
    start: tl.tensor,
    work: TileIndex,
    rows: RowShare,
    x: tl.tensor,
    first: tl.tensor,
    chunk: tl.constexpr,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> None:
    widths: tl.constexpr = plan.outs.widths
    if forward.rows is None:
        store(start, plan.outs, work, x, first + chunk * widths[0], widths[chunk])
    else:
        store_rows(start, plan.outs, work, rows, x, first + chunk * widths[0], forward)


@triton.jit
def _store_column(
    start: tl.tensor,
    work: TileIndex,
    rows: RowShare,
    x: tl.tensor,
    plan: TritonPlan,
    forward: ForwardPlan,
) -> None:
    if forward.rows is None:
        tl.store(start + row_offsets(work, plan), x)
    else:
        store_by_query(start, work, rows, x, plan, forward)


@triton.jit
def row_factor(reference: tl.tensor, factor: tl.tensor, plan: TritonPlan) -> tl.tensor:
    """`factor`, or the next power of two for a row that `limits.HUGE_REFERENCE` describes."""
    if plan.are_unbounded:
        factors = tl.full((plan.rows,), 1.0, tl.float32)
    else:
        # Any bit in the mantissa carries into the exponent, which alone is kept.
        bits = (factor.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        is_huge = tl.abs(reference) >= _HUGE_REFERENCE
        factors = tl.where(is_huge, bits.to(tl.float32, bitcast=True), factor)
    return factors


@triton.jit
def finite(reference: tl.tensor) -> tl.tensor:
    """0 for a row that has seen no key, as -inf - -inf would be NaN."""
    return tl.where(reference == -float("inf"), 0.0, reference)
