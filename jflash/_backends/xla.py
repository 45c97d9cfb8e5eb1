"""The XLA back end: the tiled algorithm as `lax` loops over the schedule. It runs anywhere.

One step takes a tile of scores for all heads of a few batch rows, which therefore share a walk.
On a CPU, those whose masks differ go one by one.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash._backends.base import Device, accumulator_dtype, finish_gradient, row_terms, sum_heads
from jflash._conditions import Rows
from jflash._problem import Gradients, Problem, Result, Sizes
from jflash._schedule import Schedule, TileShape, by_key, by_query
from jflash._static import Numeric, ceil_div, column, round_up


@dataclasses.dataclass(frozen=True)
class Xla:
    device: Device
    name = "xla"
    head_multiple = 1

    def unsupported(self, sizes: Sizes, dtype: Any) -> str | None:
        return None

    def forward(self, problem: Problem) -> Result:
        return _forward(problem, self.tile(problem))

    def backward(self, problem: Problem, result: Result, d_result: Result) -> Gradients:
        products_round = self.device.platform != "cpu"
        return _backward(problem, result, d_result, self.tile(problem), products_round)

    def tile(self, problem: Problem) -> TileShape:
        B, T, S, N, *_ = problem.sizes
        # A CPU wants a step's scores in its cache. An accelerator wants few, large steps.
        on_cpu, side, scores = self.device.platform == "cpu", 1024, 2**26
        if on_cpu:
            side, scores = 512 if min(T, S) > 2048 else 256, 2**19
        queries = _even_share(T, side)
        keys = _even_share(S, side * min(side // queries, 8))
        if on_cpu and (block := problem.visibility.block_size()):
            queries, keys = min(_fitting(block[0], side), T), min(_fitting(block[1], side), S)
        can_skip = on_cpu and (queries < T or keys < S)
        by_row, by_head = (can_skip and each for each in problem.visibility.varies())
        heads = 1 if by_head else N
        batch = 1 if by_row else _even_share(B, max(scores // (heads * queries * keys), 1))
        return TileShape(queries, keys, batch, heads)


def _fitting(block: int, most: int) -> int:
    """A tile's side that lines up with blocks. Below 64, steps cost more than skipping saves."""
    if block < 64:
        return round_up(64, block)
    return next((side for side in range(most, 63, -1) if block % side == 0), most)


def _even_share(total: int, most: int) -> int:
    """The size of each of the fewest equal parts, of at most `most`, that cover `total`."""
    return ceil_div(total, ceil_div(total, most))


class _Tiled(NamedTuple):
    """[B, length, heads, size] as [groups, tiles, batch rows, key/value heads, rows, size].

    A group is a few batch rows, with all heads or with one. The query heads that share a key/value
    head lie one after the other along `rows`.
    """

    sizes: Sizes
    tile: TileShape
    length: int

    @classmethod
    def both(cls, problem: Problem, tile: TileShape) -> tuple["_Tiled", "_Tiled"]:
        return cls(problem.sizes, tile, tile.queries), cls(problem.sizes, tile, tile.keys)

    def split(self, x: jax.Array, padding: jax.Array | None = None) -> jax.Array:
        """Also zeroes the padding, which may hold NaN."""
        N, K, batch = self.sizes.N, self.sizes.K, self.tile.batch
        if padding is not None:
            x = jnp.where(padding[..., None, None], 0, x)
        if (apart := N // self.tile.heads) > 1:
            x, K = jnp.repeat(x, N // x.shape[2], axis=2), 1
        B, length, heads, size = x.shape
        x = jnp.pad(x, ((0, -B % batch), (0, -length % self.length), (0, 0), (0, 0)))
        x = x.reshape(len(x) // batch, batch, -1, self.length, apart, heads // apart, size)
        x = x.transpose(0, 4, 2, 1, 5, 3, 6)
        return x.reshape(len(x) * apart, *x.shape[2:4], K, -1, size)

    def join(self, x: jax.Array) -> jax.Array:
        """The inverse of `split`, but with whole tiles, and with the heads that it repeated."""
        (groups, tiles, batch, *_, size), apart = x.shape, self.sizes.N // self.tile.heads
        x = x.reshape(groups // apart, apart, tiles, batch, -1, self.length, size)
        x = x.transpose(0, 3, 2, 5, 1, 4, 6)
        return x.reshape(len(x) * batch, tiles * self.length, -1, size)

    def rows(self, group: jax.Array, row: jax.Array) -> Rows:
        """The batch rows, heads and tokens of one tile."""
        batch, heads = self.tile.batch, self.tile.heads
        places = *jnp.divmod(group, self.sizes.N // heads), row
        sizes = batch, heads, self.length
        indices = (
            at * size + jnp.arange(size, dtype=jnp.int32)
            for at, size in zip(places, sizes, strict=True)
        )
        return Rows(*jnp.ix_(*indices))


def _forward(problem: Problem, tile: TileShape) -> Result:
    B, T, *_, Hv = problem.sizes
    queries, keys = _Tiled.both(problem, tile)
    q, k = queries.split(problem.query), keys.split(problem.key)
    v = keys.split(problem.value, problem.padding()[1])
    schedule = by_query(problem, tile)
    wide = accumulator_dtype(q.dtype)

    def row_of_tiles(group: jax.Array, row: jax.Array) -> Result:
        rows = queries.rows(group, row)
        query, scale = q[group, row], _scale(problem, rows)

        def step(at: jax.Array, seen: jax.Array | None, state: Any) -> Any:
            out, maximum, total = state
            logits = _hide(_product("bkth,bksh->bkts", query, k[group, at]) * scale, seen, 2)
            new_maximum = jnp.maximum(maximum, logits.max(-1, keepdims=True))
            base = jnp.where(new_maximum == -jnp.inf, 0, new_maximum)
            weights, shrink = jnp.exp(logits - base), jnp.exp(maximum - base)
            out = out * shrink + _product("bkts,bksv->bktv", weights, v[group, at])
            return out, new_maximum, total * shrink + weights.sum(-1, keepdims=True)

        total = jnp.zeros_like(query, wide, shape=(*query.shape[:-1], 1))
        start = jnp.zeros_like(query, wide, shape=(*query.shape[:-1], Hv)), total - jnp.inf, total
        out, maximum, total = _walk(schedule, rows, row, tile.keys, step, start)
        out /= jnp.where(total == 0, 1, total)
        remainder = _remainder(out, q.dtype) if problem.wants_remainder else None
        return Result(out.astype(q.dtype), maximum + jnp.log(total), remainder)

    _, tiles = _each_row(lambda *at, state: (None, row_of_tiles(*at)), q.shape[:2], None)
    result = jax.tree.map(lambda x: queries.join(x)[:B, :T], tiles)
    return result._replace(lse=result.lse[..., 0].swapaxes(1, 2))


def _remainder(x: jax.Array, dtype: Any) -> jax.Array:
    # XLA may drop a cast there and back, but it keeps `reduce_precision`.
    return (x - lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant)).astype(dtype)


def _backward(
    problem: Problem, result: Result, d_result: Result, tile: TileShape, products_round: bool
) -> Gradients:
    B, T, _, _, K, _, _ = problem.sizes
    padding, wide = problem.padding(), accumulator_dtype(problem.query.dtype)
    queries, keys = _Tiled.both(problem, tile)
    q, do = (queries.split(x, padding[0]) for x in (problem.query, d_result.out))
    k, v = (keys.split(x, padding[1]) for x in (problem.key, problem.value))
    schedule = by_key(problem, tile)

    def walk(group: jax.Array, row: jax.Array, step: Callable[..., Any], state: Any) -> Any:
        return _walk(schedule, keys.rows(group, row), row, tile.queries, step, state)

    def tiled_row_terms(row_sums: jax.Array | None = None) -> list[jax.Array]:
        terms = row_terms(result, d_result, round_up(T, tile.queries), row_sums)
        return [queries.split(x.swapaxes(1, 2)[..., None]).mT for x in terms]

    lse, delta = tiled_row_terms()

    def recompute(group: jax.Array, row: jax.Array) -> Callable[..., tuple[jax.Array, jax.Array]]:
        """Gives the weights P and their gradient dP, for the tiles along a row of keys."""
        key, value, scale = k[group, row], v[group, row], _scale(problem, keys.rows(group, row))

        def of_tile(at: jax.Array, seen: jax.Array | None) -> tuple[jax.Array, jax.Array]:
            # Keys are rows here, and dQ is transposed. A CPU multiplies that way faster.
            logits = _product("bksh,bkth->bkst", key, q[group, at]) * scale
            weights = jnp.exp(_hide(logits, seen, group_axis=3) - lse[group, at])
            return weights, _product("bksv,bktv->bkst", value, do[group, at])

        return of_tile

    def sum_along(group: jax.Array, row: jax.Array, state: jax.Array) -> Any:
        of_tile = recompute(group, row)

        def step(at: jax.Array, seen: jax.Array | None, sums: jax.Array) -> jax.Array:
            weights, d_weights = of_tile(at, seen)
            added = jnp.stack([(weights * d_weights).sum(2), weights.sum(2)], 2)
            return _add_to_tile(sums, group, at, added)

        return walk(group, row, step, state), None

    if products_round:
        # Then dP holds roundings that O and dO do not show, so delta comes from dP itself.
        zeros = jnp.zeros_like(lse).repeat(2, axis=4)
        sums = queries.join(_each_row(sum_along, k.shape[:2], zeros)[0].mT)[:B, :T]
        weighted, total = sums[..., 0], sums[..., 1]
        _, delta = tiled_row_terms((weighted / jnp.where(total == 0, 1, total)).swapaxes(1, 2))

    def row_of_tiles(group: jax.Array, row: jax.Array, state: jax.Array) -> Any:
        key, value, of_tile = k[group, row], v[group, row], recompute(group, row)
        transposed = key.mT

        def step(at: jax.Array, seen: jax.Array | None, state: Any) -> Any:
            dq, dk, dv = state
            query, d_out = q[group, at], do[group, at]
            weights, d_weights = of_tile(at, seen)
            d_scores = weights * (d_weights - delta[group, at])
            return (
                _add_to_tile(dq, group, at, _product("bkhs,bkst->bkht", transposed, d_scores)),
                dk + _product("bkst,bkth->bksh", d_scores, query),
                dv + _product("bkst,bktv->bksv", weights, d_out),
            )

        start = state, jnp.zeros_like(key, wide), jnp.zeros_like(value, wide)
        dq, dk, dv = walk(group, row, step, start)
        return dq, (dk, dv)

    dq, (dk, dv) = _each_row(row_of_tiles, k.shape[:2], jnp.zeros_like(q.mT, wide))
    dk, dv = (sum_heads(keys.join(x), K) for x in (dk, dv))
    return Gradients(
        finish_gradient(queries.join(dq.mT), problem.query, problem.scale),
        finish_gradient(dk, problem.key, problem.scale),
        finish_gradient(dv, problem.value, 1),
    )


def _add_to_tile(tiles: jax.Array, group: jax.Array, at: jax.Array, x: jax.Array) -> jax.Array:
    updated = (tiles[group, at] + x)[None, None]
    return lax.dynamic_update_slice(tiles, updated, (group, at, *[np.int32(0)] * 4))


def _each_row(visit: Callable[..., Any], shape: tuple[int, ...], state: Any) -> Any:
    """Scans `visit(group, row, state=state)` over the rows of tiles of each group."""
    groups, rows = shape

    def step(state: Any, index: jax.Array) -> Any:
        return visit(index // rows, index % rows, state=state)

    state, results = lax.scan(step, state, jnp.arange(groups * rows, dtype=jnp.int32))
    return state, jax.tree.map(lambda x: x.reshape(groups, rows, *x.shape[1:]), results)


def _walk(
    schedule: Schedule, rows: Rows, row: Any, width: int, step: Callable[..., Any], state: Any
) -> Any:
    """Calls `step(tile, seen, state)` along a walk. `seen` is None for a full tile."""
    tile = schedule.tile
    shared = Rows(rows.batch[:1] // tile.batch, rows.head[:, :1] // tile.heads, row)
    walk = jax.tree.map(lambda x: shared.pick(x, row).reshape(()), schedule.walks)

    def visit(masked: bool, j: jax.Array, state: Any) -> Any:
        at = schedule.route.tile(lambda i: shared.pick(schedule.words, row, i).reshape(()), j)
        return step(at, schedule.sees(rows, at, width) if masked else None, state)

    if schedule.has_masked_tiles:
        state = lax.fori_loop(0, walk.masked, functools.partial(visit, True), state)
    if schedule.has_full_tiles:
        state = lax.fori_loop(walk.masked, walk.count, functools.partial(visit, False), state)
    return state


def _scale(problem: Problem, rows: Rows) -> Numeric:
    scale = column(problem.scale, accumulator_dtype(problem.query.dtype))
    return scale.reshape(()) if len(scale) == 1 else scale[rows.batch]


def _hide(logits: jax.Array, seen: jax.Array | None, group_axis: int) -> jax.Array:
    """Masks [batch rows, K, rows, columns], whose `group_axis` runs over heads and then queries."""
    if seen is None:
        return logits
    batch, heads, *sides = seen.shape
    seen = jnp.moveaxis(seen.reshape(batch, min(heads, logits.shape[1]), -1, *sides), 2, group_axis)
    shape = [*logits.shape[:2], *seen.shape[2:]]
    shape[group_axis] = -1
    return jnp.where(seen, logits.reshape(shape), -jnp.inf).reshape(logits.shape)


def _product(equation: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A product that accumulates in float32 or better. The narrower dtype is the input's."""
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    wide = accumulator_dtype(dtype)

    def product(dtype: Any, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(equation, a.astype(dtype), b.astype(dtype), preferred_element_type=wide)

    if dtype.itemsize != 2:
        return product(wide, a, b)
    # For some shapes, XLA's CPU runtime has no product of 16-bit numbers into float32.
    cpu, default = (functools.partial(product, each) for each in (wide, dtype))
    return lax.platform_dependent(a, b, cpu=cpu, default=default)
