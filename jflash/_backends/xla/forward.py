"""The forward pass: online softmax along each tile of queries."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jflash._backends.xla import tiles
from jflash._backends.xla.terms import TiledTerms
from jflash._backends.xla.tiles import Loops, Tiled
from jflash._jax.numbers import accumulator_dtype
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Problem, Result
from jflash._schedule import idle_tokens
from jflash._schedule.walks import TileShape, by_query
from jflash._sizes import Side

#: For each query: the sum of P * V, the largest value, and the sum of P.
_Sums = tuple[jax.Array, jax.Array, jax.Array]


def forward(problem: Problem, tile: TileShape, differentiable: bool) -> Result:
    B, T, *_, Hv = problem.sizes
    queries, keys = Tiled.both(problem, tile)
    idle_keys = idle_tokens.find(problem, Side.KEY)
    # Idle tokens may hold NaN. A mask replaces their scores, so as a rule only V needs zeros. But
    # NaN in Q or K would reach derivatives, and would outlast a term that adds -inf. The backward
    # pass zeroes all of them anyway, and can share these copies.
    cleans_all = differentiable or problem.is_for_backward
    q = queries.split(problem.query, idle_tokens.find(problem, Side.QUERY) if cleans_all else None)
    cleans_keys = cleans_all or problem.terms.may_hide
    k = keys.split(problem.key, idle_keys if cleans_keys else None)
    v = keys.split(problem.value, idle_keys)
    loops = Loops(by_query(problem, tile), tile.keys, k.shape[1], differentiable)
    terms = TiledTerms(problem, tile, Side.QUERY)
    wide = accumulator_dtype(q.dtype)

    def row_of_tiles(group: jax.Array, row: jax.Array) -> Result:
        rows = queries.rows(group, row)
        query = q[group, row]
        key_group = keys.key_group(group)
        factor = tiles.factor_of(problem, rows)

        def step(at: jax.Array, seen: jax.Array | None, sums: _Sums) -> _Sums:
            out, maximum, total = sums
            here = terms.at(rows, keys.rows(group, at))
            values = here.values(tiles.product("bkth,bksh->bkts", query, k[key_group, at]), seen)
            weights, shrink, maximum = tiles.weigh(values, maximum, factor, axis=-1)
            added = tiles.with_values(
                problem, "bkts,bksv->bktv", here.dropped(weights), v[key_group, at]
            )
            return out * shrink + added, maximum, total * shrink + weights.sum(-1, keepdims=True)

        total = jnp.zeros_like(query, wide, shape=(*query.shape[:-1], 1))
        out = jnp.zeros_like(query, wide, shape=(*query.shape[:-1], Hv))
        out, maximum, total = loops.walk(rows, row, step, (out, total - jnp.inf, total))
        out /= jnp.where(total == 0, 1, total)
        normaliser = tiles.normaliser_of(maximum, total)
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
        )

    _, tiled = loops.each_row(
        lambda group, row, _: (None, row_of_tiles(group, row)), q.shape[:2], None
    )
    result = jax.tree.map(lambda x: queries.join(x)[:B, :T], tiled)
    return result.map_rows(lambda x: x[..., 0].swapaxes(1, 2))


def _out_correction(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """What rounding `x` to `dtype` loses."""
    # XLA may drop a cast there and back, but it keeps `reduce_precision`.
    return (x - lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant)).astype(dtype)
