"""The forward kernel: a block takes one tile of queries through an online softmax."""

import jax
import triton
import triton.language as tl

from jflash._backends.base import Device, result_shapes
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
    store,
)
from jflash._backends.triton.walk import bounds_of, hide, take_item, word_at
from jflash._problem import Problem, Result
from jflash._schedule import by_query
from jflash._static import round_up


def forward(problem: Problem, device: Device) -> Result:
    (B, T, _, N, *_), config = problem.sizes, tuning.of(problem, device).forward
    plan, tables = plans.make(problem, by_query(problem, config.tile(0)), 0, (B, N), device)
    tensors = [for_products(x, problem) for x in (problem.query, problem.key, problem.value)]
    filled = B, N, round_up(T, config.rows)
    shapes = result_shapes(problem).map_rows(lambda x: jax.ShapeDtypeStruct(filled, x.dtype))
    results = launch(
        jflash_forward,
        [*tensors, *tables],
        list(shapes),
        plan,
        config,
        device,
        has_remainder=problem.wants_remainder,
        has_rescale=problem.wants_rescale,
    )
    return Result(*results).map_rows(lambda x: x[..., :T])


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
    remainder: tl.tensor,
    rescale: tl.tensor,
    plan: tl.constexpr,
    has_remainder: tl.constexpr,
    has_rescale: tl.constexpr,
) -> None:
    tables = Tables(walks, masks, bits, flags, words, matrix)
    item, walk = take_item(tables, plan)
    # Padding among queries and keys gives scores that the mask replaces. Values need care.
    q = load(query, plan.queries, tables, item, item.row, None)
    scale, bounds = (
        terms.floats_of(plan.scale, 0, tables, item, plan),
        bounds_of(tables, item, plan),
    )

    maximum = tl.full((plan.rows,), -float("inf"), tl.float32)
    total = tl.zeros((plan.rows,), tl.float32)
    applied = total  # The sum of the weights as the product with the values sees them.
    weighted = tl.zeros((plan.rows, plan.values.width), tl.float32)
    for step in range(walk.count):
        at = Place(item.batch, item.head, item.row, word_at(walk, step, plan))
        k = load(key, plan.keys, tables, at, at.column, None)
        scores = product(q, tl.trans(k), None, plan)
        values, factor, _slope = terms.logits(scores, scale, tables, at, plan)
        values = hide(values, bounds, tables, at, walk, step, plan)

        maximum, base, shrink = _raised(maximum, tl.max(values, 1) * factor, plan)
        weights = terms.exp(values * factor - base[:, None], plan)
        total = total * shrink + tl.sum(weights, 1)
        if has_remainder or plan.products == "tf32":
            applied = applied * shrink + tl.sum(rounded(weights, q.dtype), 1)
        weights = operand(weights, q.dtype, plan)
        v = load(value, plan.values, tables, at, at.column, step < walk.masked)
        weighted = product(
            terms.dropped(weights, tables, at, plan), v, weighted * shrink[:, None], plan
        )

    gain = tl.full((plan.rows,), plan.gain, tl.float32)
    if plan.sinks is not None:
        sink = terms.floats_of(plan.sinks, 0, tables, item, plan)
        maximum, base, shrink = _raised(maximum, sink, plan)
        weight = terms.exp(sink - base, plan)
        total, applied, gain = total * shrink + weight, applied * shrink + weight, gain * shrink
    is_empty = total == 0
    total, applied = tl.where(is_empty, 1.0, total), tl.where(is_empty, 1.0, applied)

    # In float32 the output has room for what a remainder would add.
    result = weighted * (gain / (applied if plan.products == "tf32" else total))[:, None]
    store(out, plan.outs, item, result)
    if has_remainder:
        unrounded = weighted * (gain / applied)[:, None]
        store(remainder, plan.outs, item, unrounded - result.to(q.dtype).to(tl.float32))
    if plan.are_unbounded:
        logarithm = maximum + tl.log(total)
    else:
        logarithm = (maximum + tl.log2(total)) * (1 / terms.LOG2_E)
    tl.store(lse + per_row(item, plan), logarithm)
    if has_rescale:
        error = terms.exp(logarithm - maximum, plan) / total
        tl.store(rescale + per_row(item, plan), tl.where(is_empty, 1.0, error))


@triton.jit
def _raised(
    maximum: tl.tensor, logit: tl.tensor, plan: plans.Plan
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new maximum, what to take from logits, and how far the earlier weights shrink."""
    raised = tl.maximum(maximum, logit)
    base = tl.where(raised == -float("inf"), 0.0, raised)
    return raised, base, terms.exp(maximum - base, plan)
