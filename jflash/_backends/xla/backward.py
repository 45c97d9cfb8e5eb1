"""The backward pass: along each tile of keys, with dQ added up in place."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.base import (
    delta_of,
    finish_gradient,
    gradient_shapes,
    safe_lse,
    sink_gradient,
    sink_weights,
    sum_heads,
)
from jflash._backends.xla import tiles
from jflash._backends.xla.terms import TiledTerms, TileTerms
from jflash._backends.xla.tiles import Loops, Tiled
from jflash._problem import Gradients, Problem, Result
from jflash._schedule import TileShape, by_key
from jflash._static import round_up


def backward(
    problem: Problem,
    result: Result,
    d_result: Result,
    tile: TileShape,
    differentiable: bool,
    products_round: bool,
) -> Gradients:
    # A CPU picks the order of a product's sums by its shape. Scores that differ from the forward
    # pass's in the last bits do not match delta, unless it comes from them.
    replays = not products_round and tile.queries != tile.keys
    sweep, K = _Sweep(problem, result, d_result, tile, differentiable, replays), problem.sizes.K
    # If the products round, dP holds roundings that O and dO do not show.
    row_sums = sweep.row_sums(result) if products_round and problem.has_all_keys else None
    delta = delta_of(result, d_result, sweep.length, row_sums)
    dq, dk, dv, sums = sweep.gradients(delta)
    shapes = gradient_shapes(problem)
    return {
        "query": finish_gradient(dq, shapes["query"], problem.scale),
        "key": finish_gradient(sum_heads(dk, K), shapes["key"], problem.scale),
        "value": finish_gradient(sum_heads(dv, K), shapes["value"], 1),
        **{name: x.astype(shapes[name].dtype) for name, x in sums.items()},
        **sink_gradient(problem, result, delta),
    }


class _Recomputed(NamedTuple):
    """One tile: its place, its terms, P, dP, and `TileTerms.with_pull_back`'s function."""

    at: jax.Array
    terms: TileTerms
    weights: jax.Array
    d_weights: jax.Array
    pull_back: Callable[..., Any]


class _Sweep:
    """Recomputes the weights P and their gradient dP, tile by tile.

    Keys are rows here, and dQ is transposed. A CPU multiplies that way faster. With `replays`, the
    scores come from the forward pass's own product, transposed.
    """

    def __init__(
        self,
        problem: Problem,
        result: Result,
        d_result: Result,
        tile: TileShape,
        differentiable: bool,
        replays: bool,
    ) -> None:
        self.problem, self.terms, self.replays = problem, TiledTerms(problem, tile, side=1), replays
        self.queries, self.keys = Tiled.both(problem, tile)
        self.length, padding = round_up(problem.sizes.T, tile.queries), problem.padding()
        self.q, self.do = (self.queries.split(x, padding[0]) for x in (problem.query, d_result.out))
        self.k, self.v = (self.keys.split(x, padding[1]) for x in (problem.key, problem.value))
        self.lse = self._per_query(safe_lse(result, self.length))
        self.loops = Loops(by_key(problem, tile), tile.queries, self.q.shape[1], differentiable)

    def row_sums(self, result: Result) -> jax.Array:
        """rowsum(P * dP) / rowsum(P), as [B, N, T]. The second sum counts the sink."""

        def row_of_tiles(group: jax.Array, row: jax.Array, state: Any) -> Any:
            def step(tile: _Recomputed, sums: jax.Array) -> Any:
                added = jnp.stack([(tile.weights * tile.d_weights).sum(2), tile.weights.sum(2)], 2)
                return _add_to_tile(sums, group, tile.at, added), {}

            return self._walk(group, row, step, state), None

        start: Any = jnp.zeros_like(self.lse).repeat(2, 4), {}
        (sums, _), _ = self.loops.each_row(row_of_tiles, self.k.shape[:2], start)
        B, T, *_ = self.problem.sizes
        weighted, total = self.queries.join(sums.mT)[:B, :T].transpose(3, 0, 2, 1)
        if self.problem.terms.sinks is not None:
            total += sink_weights(self.problem, result, T)
        return weighted / jnp.where(total == 0, 1, total)

    def gradients(self, delta: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, Gradients]:
        """dQ, dK and dV, not yet scaled or rounded and in whole tiles, and the terms' gradients."""
        delta, wide = self._per_query(delta), self.lse.dtype

        def row_of_tiles(group: jax.Array, row: jax.Array, state: Any) -> Any:
            key, value = self.k[group, row], self.v[group, row]
            transposed = key.mT

            def step(tile: _Recomputed, state: Any) -> Any:
                (dq, dk, dv), at = state, tile.at
                d_scores, sums = tile.pull_back(tile.weights * (tile.d_weights - delta[group, at]))
                added = tiles.product("bkhs,bkst->bkht", transposed, d_scores)
                applied = tile.terms.dropped(tile.weights)
                return (
                    _add_to_tile(dq, group, at, added),
                    dk + tiles.product("bkst,bkth->bksh", d_scores, self.q[group, at]),
                    dv + tiles.product("bkst,bktv->bksv", applied, self.do[group, at]),
                ), sums

            start = state[0], jnp.zeros_like(key, wide), jnp.zeros_like(value, wide)
            (dq, dk, dv), sums = self._walk(group, row, step, (start, state[1]))
            return (dq, sums), (dk, dv)

        start = jnp.zeros_like(self.q.mT, wide), self.terms.no_gradients()
        (dq, sums), (dk, dv) = self.loops.each_row(row_of_tiles, self.k.shape[:2], start)
        return self.queries.join(dq.mT), self.keys.join(dk), self.keys.join(dv), sums

    def _walk(self, group: jax.Array, row: jax.Array, step: Callable[..., Any], start: Any) -> Any:
        """Calls `step(tile, state)` along one row of tiles.

        It returns a new state and the sums of the terms' gradients. `start` is such a pair.
        """
        rows, key, value = self.keys.rows(group, row), self.k[group, row], self.v[group, row]
        scale = tiles.scale_of(self.problem, rows)

        def visit(at: jax.Array, seen: jax.Array | None, carry: Any) -> Any:
            (state, sums), terms = carry, self.terms.at(self.queries.rows(group, at), rows)
            scores = self._scores(self.q[group, at], key) * scale
            logits, pull_back = terms.with_pull_back(scores, seen, sums)
            weights = jnp.exp(logits - self.lse[group, at])
            d_kept = tiles.with_values(self.problem, "bksv,bktv->bkst", value, self.do[group, at])
            d_weights = terms.dropped(d_kept)
            return step(_Recomputed(at, terms, weights, d_weights, pull_back), state)

        return self.loops.walk(rows, row, visit, start)

    def _scores(self, query: jax.Array, key: jax.Array) -> jax.Array:
        if not self.replays:
            return tiles.product("bksh,bkth->bkst", key, query)
        # Without the barrier, XLA would fold the transpose into the product.
        return lax.optimization_barrier(tiles.product("bkth,bksh->bkts", query, key)).mT

    def _per_query(self, x: jax.Array) -> jax.Array:
        return self.queries.split(x.swapaxes(1, 2)[..., None]).mT


def _add_to_tile(tiled: jax.Array, group: jax.Array, at: jax.Array, x: jax.Array) -> jax.Array:
    updated = (tiled[group, at] + x)[None, None]
    return lax.dynamic_update_slice(tiled, updated, (group, at, *[np.int32(0)] * 4))
