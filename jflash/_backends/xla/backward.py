"""The backward pass: along each tile of keys, with dQ added up in place.

The gradient of the logits is dS = P * (dP - delta), with dP = dO @ V.T. Each of its rows must add
up to dlse. If one misses that by e, its dQ is off by e times the keys' mean, which may be large. So
delta must match this pass's own P and dP, and there are two ways to get it:

    delta = rowsum(O * dO) - dlse.    Cheap, but right only if the products round no operand, and P
                                      is the forward pass's to the last bit. A CPU takes this way.
    delta = rowsum(P * dP) - dlse.    Right however the products round, as to TF32, but it takes a
                                      first walk over all tiles. An accelerator takes this way.

So does a pass that JAX differentiates, as the tangent of O is rounded and has no correction.
"""

from collections.abc import Callable
from typing import NamedTuple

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
from jflash._backends.xla.terms import PullBack, TiledTerms, TileTerms
from jflash._backends.xla.tiles import Loops, Tiled
from jflash._jax.numbers import Numeric, accumulator_dtype, round_up
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule import idle_tokens
from jflash._schedule.walks import TileShape, by_key
from jflash._sizes import Side


def backward(
    problem: Problem,
    result: Result,
    d_result: Result,
    tile: TileShape,
    differentiable: bool,
    products_round: bool,
) -> Gradients:
    """`products_round` says whether the device's products may round their operands."""
    K = problem.sizes.K
    # rowsum(P * dP) needs whole rows, which a step of ring attention does not have.
    walks_twice = (products_round or differentiable) and problem.has_all_keys
    # One walk needs the forward pass's scores to the last bit. A CPU orders a product's sums by its
    # shape, so there K @ Q.T has the bits of Q @ K.T only if it is square.
    is_square = tile.queries * max(tile.heads // K, 1) == tile.keys
    repeats_product = not walks_twice and (products_round or not is_square)
    walks = _BackwardWalks(problem, d_result, tile, differentiable, repeats_product)
    row_sums = None
    if walks_twice:
        row_sums, normaliser = walks.sums_of_rows()
        result = result._replace(normaliser=normaliser)
    delta = delta_of(result, d_result, walks.length, row_sums)
    dq, dk, dv, sums = walks.gradients(safe_normaliser(result, walks.length), delta)
    shapes = gradient_shapes(problem)
    tensors = {
        "query": finish_gradient(dq, shapes["query"], problem.scale),
        "key": finish_gradient(sum_heads(dk, K), shapes["key"], problem.scale),
        "value": finish_gradient(sum_heads(dv, K), shapes["value"], 1),
    }
    if differentiable:  # They are zeros already, but their cotangents may be NaN.
        for name, side in zip(tensors, (Side.QUERY, Side.KEY, Side.KEY), strict=True):
            tensors[name] = tiles.without_idle(tensors[name], walks.idle[side])
    return {
        **tensors,
        **{name: x.astype(shapes[name].dtype) for name, x in sums.items()},
        **sink_gradient(problem, result, delta),
    }


class _Recomputed(NamedTuple):
    """One tile of a walk.

    Attributes:
      at: The number of its tile of queries.
      terms: The terms on it.
      values, pull_back: From `TileTerms.with_pull_back`.
      factor: Turns `values` into logits.
      d_weights: dP.
    """

    at: jax.Array
    terms: TileTerms
    values: jax.Array
    pull_back: PullBack
    factor: Numeric
    d_weights: jax.Array


#: What a walk carries: three sums of its own, and the terms' gradients.
_Sums = tuple[jax.Array, jax.Array, jax.Array]
_Carry = tuple[_Sums, Gradients]


class _BackwardWalks:
    """Recomputes the weights P and their gradient dP, tile by tile.

    Keys are rows here, and dQ is transposed. A CPU multiplies that way faster. With
    `repeats_product`, the scores come from the forward pass's own Q @ K.T, transposed.
    """

    def __init__(
        self,
        problem: Problem,
        d_result: Result,
        tile: TileShape,
        differentiable: bool,
        repeats_product: bool,
    ) -> None:
        self.problem = problem
        self.terms = TiledTerms(problem, tile, Side.KEY)
        self.repeats_product = repeats_product
        self.queries, self.keys = Tiled.both(problem, tile)
        self.length = round_up(problem.sizes.T, tile.queries)
        self.idle = idle_queries, idle_keys = [idle_tokens.find(problem, side) for side in Side]
        self.q, self.do = (
            self.queries.split(x, idle_queries) for x in (problem.query, d_result.out)
        )
        self.k, self.v = (self.keys.split(x, idle_keys) for x in (problem.key, problem.value))
        self.rows_of_tiles = len(self.q), self.k.shape[1]
        self.loops = Loops(by_key(problem, tile), tile.queries, self.q.shape[1], differentiable)

    def sums_of_rows(self) -> tuple[jax.Array, Normaliser]:
        """rowsum(P * dP) and P's normaliser, as [B, N, T], from this pass's own products.

        It is the online softmax of the forward pass, with dP in the place of V.
        """
        problem = self.problem
        B, T, *_ = problem.sizes

        def row_of_tiles(group: jax.Array, row: jax.Array, state: _Carry) -> tuple[_Carry, None]:
            def step(tile: _Recomputed, sums: _Sums) -> _Carry:
                maximum, total, weighted = (x[group, tile.at] for x in sums)
                weights, shrink, maximum = tiles.weigh(tile.values, maximum, tile.factor, axis=2)
                total = total * shrink + weights.sum(2, keepdims=True)
                weighted = weighted * shrink + (weights * tile.d_weights).sum(2, keepdims=True)
                pairs = zip(sums, (maximum, total, weighted), strict=True)
                maximum, total, weighted = (_with_tile(x, group, tile.at, new) for x, new in pairs)
                return (maximum, total, weighted), {}

            return self._walk(group, row, step, state), None

        zeros = jnp.zeros_like(self.q[..., :1].mT, accumulator_dtype(self.q.dtype))
        start: _Carry = (zeros - jnp.inf, zeros, zeros), {}
        (sums, _), _ = self.loops.each_row(row_of_tiles, self.rows_of_tiles, start)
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

        def row_of_tiles(
            group: jax.Array, row: jax.Array, state: tuple[jax.Array, Gradients]
        ) -> tuple[tuple[jax.Array, Gradients], tuple[jax.Array, jax.Array]]:
            key, value = self._key_and_value(group, row)
            transposed = key.mT

            def step(tile: _Recomputed, state: _Sums) -> _Carry:
                dq, dk, dv = state
                at = tile.at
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

            dq, sums = state
            start = dq, jnp.zeros_like(key, wide), jnp.zeros_like(value, wide)
            (dq, dk, dv), sums = self._walk(group, row, step, (start, sums))
            return (dq, sums), (dk, dv)

        start = jnp.zeros_like(self.q.mT, wide), self.terms.no_gradients()
        (dq, sums), (dk, dv) = self.loops.each_row(row_of_tiles, self.rows_of_tiles, start)
        return self.queries.join(dq.mT), self.keys.join(dk), self.keys.join(dv), sums

    def _walk(
        self,
        group: jax.Array,
        row: jax.Array,
        step: Callable[[_Recomputed, _Sums], _Carry],
        start: _Carry,
    ) -> _Carry:
        """Calls `step` along one row of tiles. The terms' gradients reach it in `pull_back`."""
        rows = self.keys.rows(group, row)
        key, value = self._key_and_value(group, row)
        factor = tiles.factor_of(self.problem, rows)

        def visit(at: jax.Array, seen: jax.Array | None, carry: _Carry) -> _Carry:
            state, sums = carry
            terms = self.terms.at(self.queries.rows(group, at), rows)
            scores = self._scores(self.q[group, at], key)
            values, pull_back = terms.with_pull_back(scores, seen, sums)
            d_kept = tiles.with_values(self.problem, "bksv,bktv->bkst", value, self.do[group, at])
            d_weights = terms.dropped(d_kept)
            return step(_Recomputed(at, terms, values, pull_back, factor, d_weights), state)

        return self.loops.walk(rows, row, visit, start)

    def _key_and_value(self, group: jax.Array, row: jax.Array) -> tuple[jax.Array, jax.Array]:
        key_group = self.keys.key_group(group)
        return self.k[key_group, row], self.v[key_group, row]

    def _scores(self, query: jax.Array, key: jax.Array) -> jax.Array:
        if not self.repeats_product:
            return tiles.product("bksh,bkth->bkst", key, query)
        # Without the barrier, XLA would fold the transpose into the product.
        return lax.optimization_barrier(tiles.product("bkth,bksh->bkts", query, key)).mT

    def _per_query(self, x: jax.Array) -> jax.Array:
        """From [B, N, T] to tiles that broadcast along their keys."""
        return self.queries.split(x.swapaxes(1, 2)[..., None]).mT


def _with_tile(tiled: jax.Array, group: jax.Array, at: jax.Array, x: jax.Array) -> jax.Array:
    """`tiled` with `x` as its tile [group, at]."""
    return lax.dynamic_update_slice(tiled, x[None, None], (group, at, *[np.int32(0)] * 4))
