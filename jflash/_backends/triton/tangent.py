"""The forward kernel with tangents. `gpu/tangent.py` has its arithmetic."""

import jax
import numpy as np
import triton
import triton.language as tl

from jflash._backends.base import Device
from jflash._backends.gpu import limits, tables
from jflash._backends.gpu.score_mod import HEAD, Table
from jflash._backends.gpu.tangent import Moving
from jflash._backends.triton import derivative_tuning, terms, tuning
from jflash._backends.triton.forward import as_result, result_outputs
from jflash._backends.triton.forward_plan import ForwardPlan
from jflash._backends.triton.launch import call, for_products
from jflash._backends.triton.operands import held, product_tangent, store_sum
from jflash._backends.triton.plan import TritonPlan, make_plan
from jflash._backends.triton.softmax import Results, SoftmaxSums, finish, no_sums, weigh
from jflash._backends.triton.tables import load_table
from jflash._backends.triton.tile import (
    Buffers,
    TileIndex,
    operand,
    product,
    row_offsets,
    scores_of_chunks,
)
from jflash._backends.triton.walk import bounds_of, hide, may_be_idle, take_work_tile, tile_at
from jflash._jax.numbers import round_up
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule import idle_tokens
from jflash._schedule.walks import by_query
from jflash._sizes import Side

_OF_BIAS, _OF_SLOPES, _OF_SINKS = (
    tl.constexpr(tables.tangent_name(x)) for x in ("bias", "slopes", "sinks")
)


def tangent(problem: Problem, tangents: Gradients, device: Device) -> tuple[Result, Result]:
    B, T, _, N, *_ = problem.sizes
    config = derivative_tuning.of(problem, device).tangent
    more = tables.of_tangents(problem, tangents)
    if "sinks" in tangents:
        of_sinks = Table(_OF_SINKS.value, HEAD, np.dtype(np.float32))
        more[of_sinks] = tangents["sinks"][..., None].astype(np.float32)
    plan, buffers = make_plan(
        problem,
        by_query(problem, config.tile(Side.QUERY)),
        Side.QUERY,
        (B, N),
        device,
        (None, idle_tokens.find(problem, Side.KEY)),
        tuning.head_chunks(problem, config),
        more_tables=more,
    )
    arrays = problem.arrays()
    names = "query", "key", "value"
    tensors = [*(arrays[x] for x in names), *map(tangents.get, names)]
    tensors = jax.tree.map(lambda x: for_products(x, problem), tensors)
    has_matrix = "bias" in tangents and problem.terms.has_matrix_bias
    matrix = limits.loadable(tangents["bias"]) if has_matrix else None

    outputs = result_outputs(problem, round_up(T, config.rows))
    sums_apart = problem.is_for_backward and tuning.products(problem) != "exact"
    *results, out_tangent, lse_tangent = call(
        jflash_tangent,
        [*tensors, matrix, *buffers],
        [*outputs, *outputs[:2]],
        plan.work.work_tiles,
        config,
        device,
        may_fuse=plan.may_fuse,
        plan=plan,
        forward=ForwardPlan(
            problem.wants_out_correction,
            problem.wants_normaliser,
            sums_apart,
            reuses_keys=False,
            is_invariant=False,
        ),
        moving=Moving.of(tangents),
    )
    return as_result(problem, results), Result(out_tangent, lse_tangent[..., :T])


@triton.jit
def jflash_tangent(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_tangent: tl.tensor,
    key_tangent: tl.tensor,
    value_tangent: tl.tensor,
    matrix_tangent: tl.tensor,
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
    out_tangent: tl.tensor,
    lse_tangent: tl.tensor,
    plan: tl.constexpr,
    forward: tl.constexpr,
    moving: tl.constexpr,
) -> None:
    """A work tile is a tile of queries of one head. A head is one chunk."""
    buffers = Buffers(walks, masks, bits, flags, words, matrix)
    work, walk = take_work_tile(buffers, plan)
    dtype: tl.constexpr = query.dtype.element_ty
    q = held(query, plan.queries, buffers, work, work.row, None)
    q_tangent = held(query_tangent, plan.queries, buffers, work, work.row, None, moving.queries)
    scale = load_table("scale", buffers, work, plan)
    bounds = bounds_of(buffers, work, plan)

    chunks, reference, total, applied = no_sums(plan)
    weighted = chunks[0]
    moved, centre, moment = weighted, total, total
    for step in range(walk.count):
        at = TileIndex(work.batch, work.head, work.row, tile_at(walk, step, plan))
        has_idle = may_be_idle(walk, step, plan)
        k = held(key, plan.keys, buffers, at, at.column, has_idle)
        k_tangent = held(key_tangent, plan.keys, buffers, at, at.column, has_idle, moving.keys)
        scores = scores_of_chunks(q, k, plan)
        rates = product_tangent(q, q_tangent, k, k_tangent, moving.queries, moving.keys, plan)
        values, factor, derivative = terms.logits(scores, scale, buffers, at, plan)
        values = hide(values, bounds, buffers, at, walk, step, plan)
        earlier = total
        weights, shrink, reference, total, applied = weigh(
            values, factor, reference, total, applied, dtype, plan, forward
        )

        v = held(value, plan.values, buffers, at, at.column, has_idle)[0]
        weighted *= shrink[:, None]
        if moving.bias:  # The tangent of an additive mask may overflow sums that lose all weight.
            moved = tl.where(shrink[:, None] == 0, 0.0, moved)
            centre = tl.where(shrink == 0, 0.0, centre)
            moment = tl.where(shrink == 0, 0.0, moment)
        moved *= shrink[:, None]
        if moving.logits:
            rates = _with_terms(
                rates * scale * derivative,
                weights,
                scores,
                scale,
                matrix_tangent,
                buffers,
                at,
                plan,
                moving,
            )
            earlier *= shrink
            mean = (centre * earlier + tl.sum(weights * rates, 1)) / tl.where(
                total == 0, 1.0, total
            )
            shift = mean - centre
            centre = mean
            turned = weights * (rates - centre[:, None])
            moment = moment * shrink - shift * earlier + tl.sum(turned, 1)
            turned = operand(terms.dropped(turned, buffers, at, plan), dtype, plan)
            moved = product(turned, v, moved - shift[:, None] * weighted, plan)
        kept = terms.dropped(operand(weights, dtype, plan), buffers, at, plan)
        if moving.values:
            v_tangent = held(value_tangent, plan.values, buffers, at, at.column, has_idle)[0]
            moved = product(kept, v_tangent, moved, plan)
        if forward.sums_apart:  # As in the forward kernel. Triton would fold a plain sum in.
            weighted = tl.fma(weighted, 1.0, product(kept, v, None, plan))
        else:
            weighted = product(kept, v, weighted, plan)

    results = Results(out, lse, out_correction, peak, log_sum, max_logits)
    sums = SoftmaxSums((weighted,), reference, total, applied)
    shares = finish(results, sums, scale, buffers, work, 0, plan, forward)
    has_keys = total != 0  # An idle query's tangent may be NaN.
    centre = tl.where(has_keys, centre, 0.0)
    offset = tl.where(has_keys, moment, 0.0) * shares.of_keys
    of_sink = load_table(_OF_SINKS, buffers, work, plan) if moving.sinks else 0.0
    offset += (of_sink - centre) * shares.of_sink
    moved = tl.where(has_keys[:, None], moved - offset[:, None] * weighted, 0.0)
    store_sum(out_tangent, plan.outs, work, (moved,), shares.of_out[:, None])
    tl.store(lse_tangent + row_offsets(work, plan), centre + offset)


@triton.jit
def _with_terms(
    rates: tl.tensor,
    weights: tl.tensor,
    scores: tl.tensor,
    scale: tl.tensor,
    matrix_tangent: tl.tensor,
    buffers: Buffers,
    at: TileIndex,
    plan: TritonPlan,
    moving: Moving,
) -> tl.tensor:
    """The logits' tangents, from the part that the scores give. A hidden one's may be NaN."""
    if moving.bias:
        if plan.matrix is not None:
            of_bias = terms.bias_tile(matrix_tangent, plan.matrix, at, plan)
        else:
            of_bias = load_table(_OF_BIAS, buffers, at, plan) + tl.zeros_like(scores)
        rates += terms.times_derivative(of_bias, "bias", scores, scale, buffers, at, plan)
    if moving.slopes:
        of_slopes = load_table(_OF_SLOPES, buffers, at, plan) + tl.zeros_like(scores)
        rates += terms.times_derivative(of_slopes, "slopes", scores, scale, buffers, at, plan)
    if moving.bias or plan.score_mod is not None:
        rates = tl.where(weights != 0, rates, 0.0)
    return rates
