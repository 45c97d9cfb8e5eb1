"""The forward pass: online softmax along each tile of queries."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jflash._backends.base import accumulator_dtype
from jflash._backends.xla import tiles
from jflash._backends.xla.tiles import Tiled
from jflash._problem import Problem, Result
from jflash._schedule import TileShape, by_query


def forward(problem: Problem, tile: TileShape) -> Result:
    B, T, *_, Hv = problem.sizes
    queries, keys = Tiled.both(problem, tile)
    q, k = queries.split(problem.query), keys.split(problem.key)
    v = keys.split(problem.value, problem.padding()[1])
    schedule = by_query(problem, tile)
    wide = accumulator_dtype(q.dtype)

    def row_of_tiles(group: jax.Array, row: jax.Array) -> Result:
        rows = queries.rows(group, row)
        query, scale = q[group, row], tiles.scale_of(problem, rows)

        def step(at: jax.Array, seen: jax.Array | None, state: Any) -> Any:
            out, maximum, total = state
            logits = tiles.hide(
                tiles.product("bkth,bksh->bkts", query, k[group, at]) * scale, seen, 2
            )
            new_maximum = jnp.maximum(maximum, logits.max(-1, keepdims=True))
            base = jnp.where(new_maximum == -jnp.inf, 0, new_maximum)
            weights, shrink = jnp.exp(logits - base), jnp.exp(maximum - base)
            out = out * shrink + tiles.product("bkts,bksv->bktv", weights, v[group, at])
            return out, new_maximum, total * shrink + weights.sum(-1, keepdims=True)

        total = jnp.zeros_like(query, wide, shape=(*query.shape[:-1], 1))
        start = jnp.zeros_like(query, wide, shape=(*query.shape[:-1], Hv)), total - jnp.inf, total
        out, maximum, total = tiles.walk(schedule, rows, row, tile.keys, step, start)
        out /= jnp.where(total == 0, 1, total)
        remainder = _remainder(out, q.dtype) if problem.wants_remainder else None
        return Result(out.astype(q.dtype), maximum + jnp.log(total), remainder)

    _, tiled = tiles.each_row(lambda *at, state: (None, row_of_tiles(*at)), q.shape[:2], None)
    result = jax.tree.map(lambda x: queries.join(x)[:B, :T], tiled)
    return result._replace(lse=result.lse[..., 0].swapaxes(1, 2))


def _remainder(x: jax.Array, dtype: Any) -> jax.Array:
    # XLA may drop a cast there and back, but it keeps `reduce_precision`.
    return (x - lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant)).astype(dtype)
