"""The forward kernel: a block takes one tile of queries through an online softmax."""

import jax
import triton
import triton.language as tl

from jflash._backends.base import Device, result_shapes
from jflash._backends.gpu import limits
from jflash._backends.triton import terms, tuning
from jflash._backends.triton.launch import for_products, launch
from jflash._backends.triton.plan import TritonPlan, make_plan
from jflash._backends.triton.tables import has_table, load_table
from jflash._backends.triton.tile import (
    Buffers,
    TileIndex,
    load,
    operand,
    product,
    rounded,
    row_offsets,
    scores_of,
    store,
)
from jflash._backends.triton.walk import bounds_of, hide, may_be_idle, take_work_tile, tile_at
from jflash._jax.numbers import round_up
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Problem, Result
from jflash._schedule import idle_tokens
from jflash._schedule.walks import by_query
from jflash._sizes import Side

_HUGE_REFERENCE = tl.constexpr(limits.HUGE_REFERENCE)


def forward(problem: Problem, device: Device) -> Result:
    B, T, _, N, *_ = problem.sizes
    config = tuning.of(problem, device).forward
    schedule = by_query(problem, config.tile(Side.QUERY))
    idle = None, idle_tokens.find(problem, Side.KEY)
    plan, buffers = make_plan(problem, schedule, Side.QUERY, (B, N), device, idle)
    # An exact product already keeps each tile's sum apart.
    sums_apart = problem.is_for_backward and plan.products != "exact"
    if sums_apart:
        width = min(plan.values.width, tuning.SUMMED_APART)
        plan = plan._replace(
            values=plan.values._replace(width=width), outs=plan.outs._replace(width=width)
        )
    tensors = [for_products(x, problem) for x in (problem.query, problem.key, problem.value)]
    filled = B, N, round_up(T, config.rows)
    shapes = result_shapes(problem).map_rows(lambda x: jax.ShapeDtypeStruct(filled, x.dtype))
    out, lse, out_correction, peak, log_sum = launch(
        jflash_forward,
        [*tensors, *buffers],
        [shapes.out, shapes.lse, shapes.out_correction, *(shapes.normaliser or [None, None])],
        plan,
        config,
        device,
        has_out_correction=problem.wants_out_correction,
        has_normaliser=problem.wants_normaliser,
        sums_apart=sums_apart,
    )
    result = Result(
        out,
        lse,
        out_correction if problem.wants_out_correction else None,
        Normaliser(peak, log_sum) if problem.wants_normaliser else None,
    )
    return result.map_rows(lambda x: x[..., :T])


@triton.jit
def jflash_forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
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
    plan: tl.constexpr,
    has_out_correction: tl.constexpr,
    has_normaliser: tl.constexpr,
    sums_apart: tl.constexpr,
) -> None:
    """A work tile is a tile of queries of one head.

    Tensor cores cut each addend off below the last bit of the running sum, so a long sum of P @ V
    falls short. That would spoil delta. With `sums_apart` each tile's product therefore starts
    from zero, and the threads add the products.
    """
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    work, walk = take_work_tile(buffers, plan)
    # Idle queries and keys may hold NaN. A mask replaces their scores, so they are read as they
    # are. A bias of -inf only adds to the scores, so with one the idle keys are read as zeros.
    q = load(query, plan.queries, buffers, work, work.row, None)
    scale = load_table("scale", buffers, work, plan)
    bounds = bounds_of(buffers, work, plan)

    reference = tl.full((plan.rows,), -float("inf"), tl.float32)  # Each row's largest logit yet.
    total = tl.zeros((plan.rows,), tl.float32)  # rowsum(P)
    applied = total  # rowsum(P), with P rounded as the product with V sees it.
    chunks: tl.constexpr = (plan.values.size + plan.values.width - 1) // plan.values.width
    weighted = (tl.zeros((plan.rows, plan.values.width), tl.float32),) * chunks
    for step in range(walk.count):
        at = TileIndex(work.batch, work.head, work.row, tile_at(walk, step, plan))
        k = load(key, plan.keys, buffers, at, at.column, True if plan.may_hide else None)
        scores = scores_of(q, k, None, plan)
        values, factor, _derivative = terms.logits(scores, scale, buffers, at, plan)
        values = hide(values, bounds, buffers, at, walk, step, plan)

        largest = tl.max(values, 1)
        raised = tl.maximum(reference, largest * _row_factor(largest * factor, factor, plan))
        base = _finite(raised)
        shrink = terms.exp(reference - base, plan)
        reference = raised
        exponents = tl.fma(values, _row_factor(reference, factor, plan)[:, None], -base[:, None])
        weights = terms.exp(exponents, plan)
        total = total * shrink + tl.sum(weights, 1)
        if has_out_correction or plan.products == "tf32":
            applied = applied * shrink + tl.sum(rounded(weights, q.dtype), 1)
        weights = terms.dropped(operand(weights, q.dtype, plan), buffers, at, plan)
        has_idle = may_be_idle(walk, step, plan)
        before = weighted
        weighted = ()
        for chunk in tl.static_range(chunks):
            v = load(value, plan.values, buffers, at, at.column, has_idle, chunk)
            if sums_apart:
                summed = tl.fma(before[chunk], shrink[:, None], product(weights, v, None, plan))
            else:
                summed = product(weights, v, before[chunk] * shrink[:, None], plan)
            weighted += (summed,)

    # The normaliser needs the reference in two parts, largest * factor + excess. `largest` is the
    # row's largest value, and `excess` what rounding its product with the factor added.
    factor = terms.logit_factor(scale, plan)
    row_factor = _row_factor(reference, factor, plan)
    largest = tl.div_rn(_finite(reference), row_factor)
    excess = tl.fma(-largest, row_factor, _finite(reference))
    gain = tl.full((plan.rows,), plan.gain, tl.float32)
    if has_table("sinks", plan.table_names):
        # One more step of the online softmax, for a logit whose value is zero. `gain` carries the
        # output's rescaling.
        sink = load_table("sinks", buffers, work, plan)
        lead = tl.where(total == 0, float("inf"), sink - (largest * factor + excess))
        shrink = terms.exp(-tl.maximum(lead, 0.0), plan)
        weight = terms.exp(tl.minimum(lead, 0.0, tl.PropagateNan.ALL), plan)
        total = total * shrink + weight
        applied = applied * shrink + weight
        gain *= shrink
        largest = tl.where(lead > 0, 0.0, largest)
        excess = tl.where(lead > 0, sink, excess)
    is_empty = total == 0
    total = tl.where(is_empty, 1.0, total)
    applied = tl.where(is_empty, 1.0, applied)

    # delta needs weighted / applied, whose weights add up to exactly 1. In 16 bits that is the
    # output plus its correction. With TF32 the output has the bits to hold it itself.
    by_total = gain / (applied if plan.products == "tf32" else total)
    for chunk in tl.static_range(chunks):
        result = weighted[chunk] * by_total[:, None]
        store(out, plan.outs, work, result, chunk)
        if has_out_correction:
            lost = weighted[chunk] * (gain / applied)[:, None] - result.to(q.dtype).to(tl.float32)
            store(out_correction, plan.outs, work, lost, chunk)
    unit: tl.constexpr = 1.0 if plan.are_unbounded else 1 / terms.LOG2_E
    rest = tl.where(is_empty, -float("inf"), excess * unit + tl.log(total))
    tl.store(lse + row_offsets(work, plan), largest * (factor * unit) + rest)
    if has_normaliser:
        tl.store(peak + row_offsets(work, plan), largest)
        tl.store(log_sum + row_offsets(work, plan), rest)


@triton.jit
def _row_factor(reference: tl.tensor, factor: tl.tensor, plan: TritonPlan) -> tl.tensor:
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
def _finite(reference: tl.tensor) -> tl.tensor:
    """0 for a row that has seen no key, as -inf - -inf would be NaN."""
    return tl.where(reference == -float("inf"), 0.0, reference)
