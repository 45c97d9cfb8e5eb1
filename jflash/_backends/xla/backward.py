"""The backward pass: along each tile of keys, with dQ added up in place."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.base import (
    delta_of,
    finish_gradient,
    safe_lse,
    sum_heads,
)
from jflash._backends.xla import tiles
from jflash._backends.xla.tiles import Tiled
from jflash._problem import Gradients, Problem, Result
from jflash._schedule import TileShape, by_key
from jflash._static import round_up


def backward(
    problem: Problem, result: Result, d_result: Result, tile: TileShape, products_round: bool
) -> Gradients:
    sweep = _Sweep(problem, result, d_result, tile)
    # If the products round, dP holds roundings that O and dO do not show.
    row_sums = sweep.row_sums() if products_round else None
    dq, dk, dv = sweep.gradients(delta_of(result, d_result, sweep.length, row_sums))
    return Gradients(
        finish_gradient(dq, problem.query, problem.scale),
        finish_gradient(sum_heads(dk, problem.sizes.K), problem.key, problem.scale),
        finish_gradient(sum_heads(dv, problem.sizes.K), problem.value, 1),
    )


class _Sweep:
    """Recomputes the weights P and their gradient dP, tile by tile.

    Keys are rows here, and dQ is transposed. A CPU multiplies that way faster.
    """

    def __init__(self, problem: Problem, result: Result, d_result: Result, tile: TileShape) -> None:
        self.problem, self.schedule = problem, by_key(problem, tile)
        self.queries, self.keys = Tiled.both(problem, tile)
        self.length, padding = round_up(problem.sizes.T, tile.queries), problem.padding()
        self.q, self.do = (self.queries.split(x, padding[0]) for x in (problem.query, d_result.out))
        self.k, self.v = (self.keys.split(x, padding[1]) for x in (problem.key, problem.value))
        self.lse = self._per_query(safe_lse(result, self.length))

    def row_sums(self) -> jax.Array:
        """rowsum(P * dP) / rowsum(P), as [B, N, T]."""

        def row_of_tiles(group: jax.Array, row: jax.Array, state: jax.Array) -> Any:
            def step(at: jax.Array, weights: jax.Array, d_weights: jax.Array, sums: Any) -> Any:
                added = jnp.stack([(weights * d_weights).sum(2), weights.sum(2)], 2)
                return _add_to_tile(sums, group, at, added)

            return self._walk(group, row, step, state), None

        sums, _ = tiles.each_row(
            row_of_tiles, self.k.shape[:2], jnp.zeros_like(self.lse).repeat(2, 4)
        )
        B, T, *_ = self.problem.sizes
        weighted, total = self.queries.join(sums.mT)[:B, :T].transpose(3, 0, 2, 1)
        return weighted / jnp.where(total == 0, 1, total)

    def gradients(self, delta: jax.Array) -> Gradients:
        """Not yet scaled or rounded, and in whole tiles."""
        delta, wide = self._per_query(delta), self.lse.dtype

        def row_of_tiles(group: jax.Array, row: jax.Array, state: jax.Array) -> Any:
            key, value = self.k[group, row], self.v[group, row]
            transposed = key.mT

            def step(at: jax.Array, weights: jax.Array, d_weights: jax.Array, state: Any) -> Any:
                (dq, dk, dv), d_scores = state, weights * (d_weights - delta[group, at])
                added = tiles.product("bkhs,bkst->bkht", transposed, d_scores)
                return (
                    _add_to_tile(dq, group, at, added),
                    dk + tiles.product("bkst,bkth->bksh", d_scores, self.q[group, at]),
                    dv + tiles.product("bkst,bktv->bksv", weights, self.do[group, at]),
                )

            start = state, jnp.zeros_like(key, wide), jnp.zeros_like(value, wide)
            dq, dk, dv = self._walk(group, row, step, start)
            return dq, (dk, dv)

        start = jnp.zeros_like(self.q.mT, wide)
        dq, (dk, dv) = tiles.each_row(row_of_tiles, self.k.shape[:2], start)
        return Gradients(self.queries.join(dq.mT), self.keys.join(dk), self.keys.join(dv))

    def _walk(self, group: jax.Array, row: jax.Array, step: Callable[..., Any], state: Any) -> Any:
        """Calls `step(tile, P, dP, state)` along one row of tiles."""
        rows, key, value = self.keys.rows(group, row), self.k[group, row], self.v[group, row]
        scale = tiles.scale_of(self.problem, rows)

        def visit(at: jax.Array, seen: jax.Array | None, state: Any) -> Any:
            logits = tiles.product("bksh,bkth->bkst", key, self.q[group, at]) * scale
            weights = jnp.exp(tiles.hide(logits, seen, group_axis=3) - self.lse[group, at])
            d_weights = tiles.product("bksv,bktv->bkst", value, self.do[group, at])
            return step(at, weights, d_weights, state)

        return tiles.walk(self.schedule, rows, row, self.queries.length, visit, state)

    def _per_query(self, x: jax.Array) -> jax.Array:
        return self.queries.split(x.swapaxes(1, 2)[..., None]).mT


def _add_to_tile(tiled: jax.Array, group: jax.Array, at: jax.Array, x: jax.Array) -> jax.Array:
    updated = (tiled[group, at] + x)[None, None]
    return lax.dynamic_update_slice(tiled, updated, (group, at, *[np.int32(0)] * 4))
