"""The forward kernel: a block takes one tile of queries through an online softmax."""

import jax
import triton
import triton.language as tl

from jflash._backends.base import Device, result_shapes
from jflash._backends.gpu import limits
from jflash._backends.triton import plan as plans
from jflash._backends.triton import terms, tuning
from jflash._backends.triton.launch import for_products, launch
from jflash._backends.triton.tile import (
    Place,
    Tables,
    load,
    operand,
    per_row,
    product,
    rounded,
    scores_of,
    store,
)
from jflash._backends.triton.walk import bounds_of, hide, may_be_idle, take_item, word_at
from jflash._jax.numbers import round_up
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Problem, Result
from jflash._schedule import idle_tokens
from jflash._schedule.walks import by_query

_HUGE_REFERENCE = tl.constexpr(limits.HUGE_REFERENCE)


def forward(problem: Problem, device: Device) -> Result:
    (B, T, _, N, *_), config = problem.sizes, tuning.of(problem, device).forward
    schedule, idle = by_query(problem, config.tile(0)), (None, idle_tokens.find(problem, 1))
    plan, tables = plans.make(problem, schedule, 0, (B, N), device, idle)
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
    *results, peak, log_sum = launch(
        jflash_forward,
        [*tensors, *tables],
        [*shapes[:3], *(shapes.normaliser or [None, None])],
        plan,
        config,
        device,
        has_out_correction=problem.wants_out_correction,
        has_normaliser=problem.wants_normaliser,
        sums_apart=sums_apart,
    )
    normaliser = shapes.normaliser and Normaliser(peak, log_sum)
    return Result(*results)._replace(normaliser=normaliser).map_rows(lambda x: x[..., :T])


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
    """With `sums_apart`, each tile's values are summed from zero, and the threads add the sums.

    Tensor cores would lose a share that grows with the row, and delta must not.
    """
    tables = Tables(walks, masks, bits, flags, words, matrix)
    item, walk = take_item(tables, plan)
    # A mask replaces the scores of idle queries and keys, but a bias of -inf only adds to them.
    q = load(query, plan.queries, tables, item, item.row, None)
    scale, bounds = (
        terms.floats_of(plan.scale, 0, tables, item, plan),
        bounds_of(tables, item, plan),
    )

    reference = tl.full((plan.rows,), -float("inf"), tl.float32)
    total = tl.zeros((plan.rows,), tl.float32)
    applied = total  # The sum of the weights as the product with the values sees them.
    chunks: tl.constexpr = (plan.values.size + plan.values.width - 1) // plan.values.width
    weighted = (tl.zeros((plan.rows, plan.values.width), tl.float32),) * chunks
    for step in range(walk.count):
        at = Place(item.batch, item.head, item.row, word_at(walk, step, plan))
        k = load(key, plan.keys, tables, at, at.column, True if plan.has_bias else None)
        scores = scores_of(q, k, None, plan)
        values, factor, _slope = terms.logits(scores, scale, tables, at, plan)
        values = hide(values, bounds, tables, at, walk, step, plan)

        largest = tl.max(values, 1)
        raised = tl.maximum(reference, largest * _row_factor(largest * factor, factor, plan))
        base = _finite(raised)
        reference, shrink = raised, terms.exp(reference - base, plan)
        exponents = tl.fma(values, _row_factor(reference, factor, plan)[:, None], -base[:, None])
        weights = terms.exp(exponents, plan)
        total = total * shrink + tl.sum(weights, 1)
        if has_out_correction or plan.products == "tf32":
            applied = applied * shrink + tl.sum(rounded(weights, q.dtype), 1)
        weights = terms.dropped(operand(weights, q.dtype, plan), tables, at, plan)
        has_idle = may_be_idle(walk, step, plan)
        before, weighted = weighted, ()
        for chunk in tl.static_range(chunks):
            v = load(value, plan.values, tables, at, at.column, has_idle, chunk)
            if sums_apart:
                summed = tl.fma(before[chunk], shrink[:, None], product(weights, v, None, plan))
            else:
                summed = product(weights, v, before[chunk] * shrink[:, None], plan)
            weighted += (summed,)

    # The largest value, and the logit of the weight 1 less that value's. Both are nearly exact.
    factor = terms.factor_of(scale, plan)
    row_factor = _row_factor(reference, factor, plan)
    largest = tl.div_rn(_finite(reference), row_factor)
    excess = tl.fma(-largest, row_factor, _finite(reference))
    gain = tl.full((plan.rows,), plan.gain, tl.float32)
    if plan.sinks is not None:
        sink = terms.floats_of(plan.sinks, 0, tables, item, plan)
        lead = tl.where(total == 0, float("inf"), sink - (largest * factor + excess))
        shrink = terms.exp(-tl.maximum(lead, 0.0), plan)
        weight = terms.exp(tl.minimum(lead, 0.0, tl.PropagateNan.ALL), plan)
        total, applied, gain = total * shrink + weight, applied * shrink + weight, gain * shrink
        largest, excess = tl.where(lead > 0, 0.0, largest), tl.where(lead > 0, sink, excess)
    is_empty = total == 0
    total, applied = tl.where(is_empty, 1.0, total), tl.where(is_empty, 1.0, applied)

    # In float32 the output has room for what a remainder would add.
    by_total = gain / (applied if plan.products == "tf32" else total)
    for chunk in tl.static_range(chunks):
        result = weighted[chunk] * by_total[:, None]
        store(out, plan.outs, item, result, chunk)
        if has_out_correction:
            lost = weighted[chunk] * (gain / applied)[:, None] - result.to(q.dtype).to(tl.float32)
            store(out_correction, plan.outs, item, lost, chunk)
    unit: tl.constexpr = 1.0 if plan.are_unbounded else 1 / terms.LOG2_E
    rest = tl.where(is_empty, -float("inf"), excess * unit + tl.log(total))
    tl.store(lse + per_row(item, plan), largest * (factor * unit) + rest)
    if has_normaliser:
        tl.store(peak + per_row(item, plan), largest)
        tl.store(log_sum + per_row(item, plan), rest)


@triton.jit
def _row_factor(reference: tl.tensor, factor: tl.tensor, plan: plans.Plan) -> tl.tensor:
    """`factor`, or for a row with a `rules.HUGE_REFERENCE` the next power of two."""
    if plan.are_unbounded:
        factors = tl.full((plan.rows,), 1.0, tl.float32)
    else:
        bits = (factor.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        is_huge = tl.abs(reference) >= _HUGE_REFERENCE
        factors = tl.where(is_huge, bits.to(tl.float32, bitcast=True), factor)
    return factors


@triton.jit
def _finite(reference: tl.tensor) -> tl.tensor:
    return tl.where(reference == -float("inf"), 0.0, reference)
