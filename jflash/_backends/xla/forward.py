"""The forward pass: online softmax along each tile of queries."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.base import accumulator_dtype
from jflash._backends.xla import tiles
from jflash._backends.xla.terms import TiledTerms
from jflash._backends.xla.tiles import Loops, Tiled
from jflash._problem import Problem, Result
from jflash._schedule import TileShape, by_query


def forward(problem: Problem, tile: TileShape, differentiable: bool) -> Result:
    B, T, *_, Hv = problem.sizes
    (queries, keys), padding = Tiled.both(problem, tile), problem.padding()
    # A mask replaces the scores of padding, but not their derivatives.
    q, k = (
        side.split(x, is_padding if differentiable else None)
        for side, x, is_padding in zip(
            (queries, keys), (problem.query, problem.key), padding, strict=True
        )
    )
    v = keys.split(problem.value, padding[1])
    loops = Loops(by_query(problem, tile), tile.keys, k.shape[1], differentiable)
    terms, wide = TiledTerms(problem, tile, side=0), accumulator_dtype(q.dtype)

    def row_of_tiles(group: jax.Array, row: jax.Array) -> Result:
        rows = queries.rows(group, row)
        query, scale = q[group, row], tiles.scale_of(problem, rows)

        def step(at: jax.Array, seen: jax.Array | None, state: Any) -> Any:
            (out, maximum, total), here = state, terms.at(rows, keys.rows(group, at))
            logits = here.logits(
                tiles.product("bkth,bksh->bkts", query, k[group, at]) * scale, seen
            )
            weights, shrink, maximum = _weigh(logits, maximum)
            added = tiles.with_values(
                problem, "bkts,bksv->bktv", here.dropped(weights), v[group, at]
            )
            return out * shrink + added, maximum, total * shrink + weights.sum(-1, keepdims=True)

        total = jnp.zeros_like(query, wide, shape=(*query.shape[:-1], 1))
        maximum = total - jnp.inf
        if problem.terms.sinks is not None:
            sinks = rows.pick(problem.terms.sinks[..., None], 0).astype(wide)
            sinks = jnp.broadcast_to(sinks, [x.size for x in rows]).reshape(total.shape)
            total, _, maximum = _weigh(sinks, maximum)
        start = jnp.zeros_like(query, wide, shape=(*query.shape[:-1], Hv)), maximum, total
        out, maximum, total = loops.walk(rows, row, step, start)
        total = jnp.where(total == 0, 1, total)
        out /= total
        remainder = _remainder(out, q.dtype) if problem.wants_remainder else None
        lse, rescale = maximum + jnp.log(total), None
        if problem.wants_rescale:
            rescale = lax.stop_gradient(
                jnp.where(lse == -jnp.inf, 1, jnp.exp(lse - maximum) / total)
            )
        return Result(out.astype(q.dtype), lse, remainder, rescale)

    _, tiled = loops.each_row(lambda *at: (None, row_of_tiles(*at[:2])), q.shape[:2], None)
    result = jax.tree.map(lambda x: queries.join(x)[:B, :T], tiled)
    return result.map_rows(lambda x: x[..., 0].swapaxes(1, 2))


def _weigh(logits: jax.Array, maximum: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The weights of more logits, how far the earlier ones shrink, and the new maximum."""
    new_maximum = jnp.maximum(maximum, lax.stop_gradient(logits).max(-1, keepdims=True))
    base = jnp.where(new_maximum == -jnp.inf, 0, new_maximum)
    return jnp.exp(logits - base), jnp.exp(maximum - base), new_maximum


def _remainder(x: jax.Array, dtype: Any) -> jax.Array:
    # XLA may drop a cast there and back, but it keeps `reduce_precision`.
    return (x - lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant)).astype(dtype)
