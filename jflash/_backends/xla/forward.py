"""The forward pass: online softmax along each tile of queries."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jflash._backends.xla import tiles
from jflash._backends.xla.sources import Cut, Gathered, must_gather
from jflash._backends.xla.terms import TiledTerms
from jflash._backends.xla.tiles import Loops
from jflash._jax.numbers import accumulator_dtype, ceil_div
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Problem, Result
from jflash._schedule.walks import TileShape
from jflash._sizes import Side

#: For each query: the sum of P * V, the largest value, the sum of P, and the drift of `_centred`.
_Sums = tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]


def forward(problem: Problem, tile: TileShape, differentiable: bool) -> Result:
    *_, S, _, _, _, Hv = problem.sizes
    # Idle tokens may hold NaN. A mask replaces their scores, so as a rule only V needs zeros. But
    # NaN in Q or K would reach derivatives, and would outlast a term that adds -inf. The backward
    # pass zeroes all of them anyway, and can share these copies.
    cleans_all = differentiable or problem.is_for_backward
    source = (Gathered if must_gather(problem) else Cut)(problem, tile, cleans_all)
    q = source.query
    loops = Loops(source.schedule, tile.keys, ceil_div(S, tile.keys), differentiable)
    terms = TiledTerms(problem, tile, Side.QUERY)
    wide = accumulator_dtype(q.dtype)

    def row_of_tiles(group: jax.Array, row: jax.Array) -> Result:
        rows = source.query_rows(group, row)
        query = q[group, row]
        factor = tiles.factor_of(problem, rows)

        def step(at: jax.Array, seen: jax.Array | None, sums: _Sums) -> _Sums:
            out, maximum, total, drift = sums
            columns, key, value = source.key_tile(group, row, at)
            here = terms.at(rows, columns)
            values = here.values(tiles.product("bkth,bksh->bkts", query, key), seen)
            weights, shrink, maximum = tiles.weigh(values, maximum, factor, axis=-1)
            if drift is not None:
                # An additive mask's tangent may overflow sums that lose all weight.
                out, total, drift = (
                    jnp.where(shrink == 0, lax.stop_gradient(x), x) for x in (out, total, drift)
                )
                weights, shrink, drift = _centred(weights, shrink, total, drift)
            added = tiles.with_values(problem, "bkts,bksv->bktv", here.dropped(weights), value)
            out, total = out * shrink, total * shrink
            if problem.batch_invariant:
                out, total = tiles.unfused(out), tiles.unfused(total)
            return out + added, maximum, total + weights.sum(-1, keepdims=True), drift

        total = jnp.zeros_like(query, wide, shape=(*query.shape[:-1], 1))
        out = jnp.zeros_like(query, wide, shape=(*query.shape[:-1], Hv))
        start = out, total - jnp.inf, total, total if differentiable else None
        out, maximum, total, drift = loops.walk(source.queries.rows(group, row), row, step, start)
        out /= jnp.where(total == 0, 1, total)
        normaliser = tiles.normaliser_of(maximum, total)
        if drift is not None:
            out = jnp.where(total == 0, 0, out)  # The cotangent of padding may be NaN.
            normaliser = normaliser._replace(log_sum=normaliser.log_sum + drift)
        if problem.terms.sinks is not None:
            sinks = rows.pick(problem.terms.sinks[..., None], 0).astype(wide)
            sinks = jnp.broadcast_to(sinks, [x.size for x in rows]).reshape(total.shape)
            normaliser, share, _ = normaliser.merged(Normaliser.of_small(sinks), factor)
            out *= share
        return Result(
            out.astype(q.dtype),
            normaliser.lse(factor),
            _out_correction(out, q.dtype) if problem.wants_out_correction else None,
            normaliser if problem.wants_normaliser else None,
            lax.stop_gradient(maximum * factor) if problem.wants_max_logits else None,
        )

    _, tiled = loops.each_row(
        lambda group, row, _: (None, row_of_tiles(group, row)), q.shape[:2], None
    )
    result = jax.tree.map(source.joined, tiled)
    return result.map_rows(lambda x: x[..., 0].swapaxes(1, 2))


def _centred(
    weights: jax.Array, shrink: jax.Array, total: jax.Array, drift: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The same values of the weights, `shrink` and `drift`, with other derivatives.

    The product with V rounds the weights' tangents, so those must not share a large part. All sums
    are therefore kept relative to exp(drift), which is 1 and changes as the row's total does.
    """
    weights *= jnp.exp(-drift)
    summed = total * shrink + weights.sum(-1, keepdims=True)
    is_empty = summed == 0
    log_sum = jnp.log(jnp.where(is_empty, 1, summed))
    shift = log_sum - lax.stop_gradient(log_sum)
    return weights * jnp.exp(-shift), shrink * jnp.exp(-shift), drift + shift


def _out_correction(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """What rounding `x` to `dtype` loses."""
    # XLA may drop a cast there and back, but it keeps `reduce_precision`.
    return (x - lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant)).astype(dtype)
