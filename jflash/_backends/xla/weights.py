"""The softmax's weights for chosen queries, as one tile that spans all keys."""

import dataclasses

import jax
import jax.numpy as jnp

from jflash._backends.xla import tiles
from jflash._backends.xla.terms import TiledTerms
from jflash._jax.numbers import accumulator_dtype
from jflash._jax.sharding import fold
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Problem
from jflash._problem.spoiling import with_nan
from jflash._schedule import idle_tokens
from jflash._schedule.conditions import Rows
from jflash._schedule.strips import ChosenStrip, ScoreMatrix, chosen
from jflash._schedule.walks import TileShape
from jflash._sizes import Side


def weights(problem: Problem, rows: jax.Array) -> jax.Array:
    """[..., N, R, S] for `rows` [..., R], with any batch axes. A row outside the queries is NaN."""
    B, T, S, N, *_ = problem.sizes
    batch = problem.batch_shape
    shape = *batch, N, rows.shape[-1], S
    is_outside = ((rows < 0) | (rows >= T))[..., None, :, None]
    if 0 in (*shape, T):
        found = jnp.zeros_like(problem.query, accumulator_dtype(problem.query.dtype), shape)
        return jnp.where(is_outside, jnp.nan, found)

    rows = rows.clip(0, T - 1)
    bias = problem.terms.bias
    if bias is not None:
        bias = fold(chosen(bias, rows, bias.ndim - 2), batch)
    problem, rows = problem.folded(), fold(rows, batch)
    with jax.default_matmul_precision(problem.precision.name.lower()):
        found = _softmax(problem, rows, bias).reshape(B, *shape[-3:])
    if (spoiled := problem.spoiled) is not None:
        found = with_nan(found, chosen(spoiled.queries, rows, 1)[:, None])
    return jnp.where(is_outside, jnp.nan, found.reshape(shape))


def _softmax(problem: Problem, rows: jax.Array, bias: jax.Array | None) -> jax.Array:
    """[B, K, the rows of a group's heads, S]. `bias` has only these rows."""
    B, _, S, N, K, H, _ = problem.sizes
    keys = Rows(*jnp.indices((B, N, S), jnp.int32, sparse=True))
    queries = keys._replace(row=rows[:, None])
    query, key = (
        tiles.without_idle(x, idle_tokens.find(problem, side))
        for side, x in zip(Side, (problem.query, problem.key), strict=True)
    )
    R = rows.shape[1]
    query = jnp.broadcast_to(chosen(query, rows, 1), (B, R, N, H))
    query = query.swapaxes(1, 2).reshape(B, K, N // K * R, H)
    scores = tiles.product("bkth,bskh->bkts", query, key)
    if (stretch := problem.terms.stretch) is not None:
        scores *= stretch[:, None, None, None]
        plain = dataclasses.replace(problem.terms, stretch=None)
        problem = dataclasses.replace(problem, terms=plain)

    terms = TiledTerms(problem, TileShape(1, S), Side.QUERY, is_scattered=True).at(queries, keys)
    seen = jnp.broadcast_to(_seen(problem, rows), terms.shape)
    values = terms.values(scores, seen, None if bias is None else {"bias": bias})
    factor = tiles.factor_of(problem, queries)
    found, _, maximum = tiles.weigh(values, jnp.asarray(-jnp.inf, values.dtype), factor, axis=-1)
    total = found.sum(-1, keepdims=True)
    found /= jnp.where(total == 0, 1, total)
    if problem.terms.sinks is not None:
        sinks = problem.terms.sinks[..., None].astype(total.dtype)
        sink = Normaliser.of_small(jnp.broadcast_to(sinks, terms.shape[:3]).reshape(total.shape))
        found *= tiles.normaliser_of(maximum, total).merged(sink, factor)[1]
    # The cotangent of a hidden weight may be NaN.
    return terms.dropped(jnp.where(values == -jnp.inf, 0, found))


def _seen(problem: Problem, rows: jax.Array) -> jax.Array:
    matrix = ScoreMatrix.of(problem)
    strip = ChosenStrip(matrix, Side.KEY, rows, rows.shape[1])
    is_real = strip.indices(Side.KEY) < strip.along(matrix.tokens[Side.QUERY].extent, Side.QUERY)
    return problem.visibility.mask.sees(strip) & is_real
