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
    safe_normaliser,
    sink_gradient,
    sum_heads,
)
from jflash._backends.xla import tiles
from jflash._backends.xla.terms import TiledTerms, TileTerms
from jflash._backends.xla.tiles import Loops, Tiled
from jflash._jax.numbers import Numeric, accumulator_dtype, round_up
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule import idle_tokens
from jflash._schedule.walks import TileShape, by_key


def backward(
    problem: Problem,
    result: Result,
    d_result: Result,
    tile: TileShape,
    differentiable: bool,
    products_round: bool,
) -> Gradients:
    # If the products round, dP holds roundings that O and dO do not show.
    walks_twice = products_round and problem.has_all_keys
    # Otherwise the scores must be the forward pass's to the last bit, or they would not match its
    # delta and its normaliser. A CPU picks the order of a product's sums by its shape.
    K = problem.sizes.K
    is_square = tile.queries * max(tile.heads // K, 1) == tile.keys
    replays = not walks_twice and (products_round or not is_square)
    sweep = _Sweep(problem, d_result, tile, differentiable, replays)
    row_sums = None
    if walks_twice:
        row_sums, normaliser = sweep.sums_of_rows()
        result = result._replace(normaliser=normaliser)
    delta = delta_of(result, d_result, sweep.length, row_sums)
    dq, dk, dv, sums = sweep.gradients(safe_normaliser(result, sweep.length), delta)
    shapes = gradient_shapes(problem)
    return {
        "query": finish_gradient(dq, shapes["query"], problem.scale),
        "key": finish_gradient(sum_heads(dk, K), shapes["key"], problem.scale),
        "value": finish_gradient(sum_heads(dv, K), shapes["value"], 1),
        **{name: x.astype(shapes[name].dtype) for name, x in sums.items()},
        **sink_gradient(problem, result, delta),
    }


class _Recomputed(NamedTuple):
    """One tile: its place, its terms, what `TileTerms.with_pull_back` gives, their factor, dP."""

    at: jax.Array
    terms: TileTerms
    values: jax.Array
    pull_back: Callable[..., Any]
    factor: Numeric
    d_weights: jax.Array


class _Sweep:
    """Recomputes the weights P and their gradient dP, tile by tile.

    Keys are rows here, and dQ is transposed. A CPU multiplies that way faster. With `replays`, the
    scores come from the forward pass's own product, transposed.
    """

    def __init__(
        self,
        problem: Problem,
        d_result: Result,
        tile: TileShape,
        differentiable: bool,
        replays: bool,
    ) -> None:
        self.problem, self.terms, self.replays = problem, TiledTerms(problem, tile, side=1), replays
        self.queries, self.keys = Tiled.both(problem, tile)
        self.length = round_up(problem.sizes.T, tile.queries)
        idle = idle_tokens.find(problem, 0), idle_tokens.find(problem, 1)
        self.q, self.do = (self.queries.split(x, idle[0]) for x in (problem.query, d_result.out))
        self.k, self.v = (self.keys.split(x, idle[1]) for x in (problem.key, problem.value))
        self.loops = Loops(by_key(problem, tile), tile.queries, self.q.shape[1], differentiable)

    def sums_of_rows(self) -> tuple[jax.Array, Normaliser]:
        """rowsum(P * dP) and P's normaliser, as [B, N, T], from this pass's own products."""
        problem, (B, T, *_) = self.problem, self.problem.sizes

        def row_of_tiles(group: jax.Array, row: jax.Array, state: Any) -> Any:
            def step(tile: _Recomputed, sums: list[jax.Array]) -> Any:
                maximum, total, weighted = (x[group, tile.at] for x in sums)
                weights, shrink, maximum = tiles.weigh(tile.values, maximum, tile.factor, axis=2)
                total = total * shrink + weights.sum(2, keepdims=True)
                weighted = weighted * shrink + (weights * tile.d_weights).sum(2, keepdims=True)
                pairs = zip(sums, (maximum, total, weighted), strict=True)
                return [_with_tile(x, group, tile.at, new) for x, new in pairs], {}

            return self._walk(group, row, step, state), None

        zeros = jnp.zeros_like(self.q[..., :1].mT, accumulator_dtype(self.q.dtype))
        start: Any = [zeros - jnp.inf, zeros, zeros], {}
        (sums, _), _ = self.loops.each_row(row_of_tiles, self.k.shape[:2], start)
        maximum, total, weighted = (self.queries.join(x.mT)[:B, :T, :, 0].mT for x in sums)
        normaliser = tiles.normaliser_of(maximum, total)
        weighted /= jnp.where(total == 0, 1, total)
        if problem.terms.sinks is not None:
            sinks = Normaliser.of_small(problem.terms.sinks[..., None].astype(total.dtype))
            normaliser, share, _ = normaliser.merged(sinks, problem.logit_factor)
            weighted *= share
        return weighted, normaliser

    def gradients(
        self, normaliser: Normaliser, delta: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array, Gradients]:
        """dQ, dK and dV, not yet scaled or rounded and in whole tiles, and the terms' gradients."""
        peak, log_sum, delta = map(self._per_query, (*normaliser, delta))
        wide = delta.dtype

        def row_of_tiles(group: jax.Array, row: jax.Array, state: Any) -> Any:
            key, value = self.k[group, row], self.v[group, row]
            transposed = key.mT

            def step(tile: _Recomputed, state: Any) -> Any:
                (dq, dk, dv), at = state, tile.at
                exponents = (tile.values - peak[group, at]) * tile.factor - log_sum[group, at]
                weights = jnp.exp(exponents)
                d_scores, sums = tile.pull_back(weights * (tile.d_weights - delta[group, at]))
                added = tiles.product("bkhs,bkst->bkht", transposed, d_scores)
                applied = tile.terms.dropped(weights)
                return (
                    _with_tile(dq, group, at, dq[group, at] + added),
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
        factor = tiles.factor_of(self.problem, rows)

        def visit(at: jax.Array, seen: jax.Array | None, carry: Any) -> Any:
            (state, sums), terms = carry, self.terms.at(self.queries.rows(group, at), rows)
            scores = self._scores(self.q[group, at], key)
            values, pull_back = terms.with_pull_back(scores, seen, sums)
            d_kept = tiles.with_values(self.problem, "bksv,bktv->bkst", value, self.do[group, at])
            d_weights = terms.dropped(d_kept)
            return step(_Recomputed(at, terms, values, pull_back, factor, d_weights), state)

        return self.loops.walk(rows, row, visit, start)

    def _scores(self, query: jax.Array, key: jax.Array) -> jax.Array:
        if not self.replays:
            return tiles.product("bksh,bkth->bkst", key, query)
        # Without the barrier, XLA would fold the transpose into the product.
        return lax.optimization_barrier(tiles.product("bkth,bksh->bkts", query, key)).mT

    def _per_query(self, x: jax.Array) -> jax.Array:
        return self.queries.split(x.swapaxes(1, 2)[..., None]).mT


def _with_tile(tiled: jax.Array, group: jax.Array, at: jax.Array, x: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice(tiled, x[None, None], (group, at, *[np.int32(0)] * 4))
